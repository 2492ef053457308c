"""`--mode=selfcheck`."""

from typing import Any

from paxml_moe.errors import RunError
from paxml_moe.kernels import backend, paths, precision, selfcheck
from paxml_moe.launcher.launch import Launch
from paxml_moe.system.tables import format_table


def run(launch: Launch) -> Any:
  devices = launch.devices
  target = backend.current()
  print(f'{len(devices)} x {devices[0].device_kind}. Back end: {target.name}.', flush=True)
  with precision.true_float32(target), paths.observe_uses() as uses:
    results = [result for suite in selfcheck.suites for result in suite()]
  print(*dict.fromkeys(f'  {use.path(target)}.' for use in uses), sep='\n')
  print(format_table([('check', '', 'relative error', 'ms'), *map(_row, results)]))
  if failures := sum(not result['passed'] for result in results):
    raise RunError(f'{failures} of {len(results)} checks failed.', results)
  return results


def _row(result: dict[str, Any]) -> tuple[str, ...]:
  if result['seconds'] is None:
    return result['name'], 'FAIL', '', result['detail'].partition('\n')[0]
  verdict = 'ok' if result['passed'] else 'FAIL'
  return result['name'], verdict, f'{result["max_error"]:.1e}', f'{1e3 * result["seconds"]:.2f}'
