"""`--mode=selfcheck`."""

import logging
from typing import Any

from paxml_moe.errors import RunError
from paxml_moe.hardware import chips
from paxml_moe.kernels import backend, verify
from paxml_moe.launcher.launch import Launch
from paxml_moe.program.collectives.verify import verify_every_kind

_log = logging.getLogger(__name__)


def run(launch: Launch) -> Any:
  if launch.flags.exp is not None:
    _log.warning('--exp has no effect on selfcheck. Training checks the kernels of its own model.')
  devices = launch.devices
  target, first = backend.current(), devices[0]
  flags = chips.default_xla_flags(first.platform, first.device_kind, len(devices))
  print(f'{len(devices)} x {first.device_kind}. Back end: {target.name}.', flush=True)
  results = []
  for suite in verify.suites:
    for name, case in suite():
      print(result := verify.check(name, case, target, flags), flush=True)
      results.append(result._asdict() | {'passed': result.fault is None})
  if failures := sum(not result['passed'] for result in results):
    raise RunError(f'{failures} of {len(results)} checks failed.', results)
  launch.partial_result = results
  for collective, timing in verify_every_kind(devices):
    seconds, rate = (timing.seconds, timing.bytes_per_second) if timing else (None, None)
    passed = verify.Result(str(collective), 0.0, seconds, None)._asdict() | {'passed': True}
    results.append(passed | {'bytes_per_second': rate})
  return results
