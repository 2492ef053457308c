"""The sweep's `losses` check, and one of bfloat16, on a real device instead of simulated ones.

python -m benchmarks.gpu.device_sweep --json=FILE [--goldens=FOLDER] EXPERIMENT ...
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import threading

from paxml_moe.hardware import host

# isort: split
import numpy as np

from benchmarks.gpu.files import save
from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Overrides
from paxml_moe.sweep import compare
from paxml_moe.sweep.checks import Checks
from paxml_moe.sweep.results import CheckResult, attempt
from paxml_moe.sweep.runs import with_random_routes
from paxml_moe.sweep.subject import Subject
from paxml_moe.sweep.trial import Trial, Variant

_CHECKS = ('losses', 'rounding')
_CORES_PER_WORKER = 2  # Nearly all of a worker's time goes to compiling.
_ONE_DEVICE = {'ICI_MESH_SHAPE': {}, 'DCN_MESH_SHAPE': None, 'ZERO1': False}


class OneDeviceSubject(Subject):
  """Uses the experiment's own dispatch, on one device, as the reference.

  The `losses` check compares that run with the golden file, so the dense dispatch is not compiled.
  """

  @functools.cached_property
  def plain(self) -> Variant:
    return self.variant(_ONE_DEVICE)

  @functools.cached_property
  def as_configured(self) -> Trial:
    return self.reference


class DeviceChecks(Checks):
  def rounding(self) -> str:
    subject, random = self._subject, np.random.default_rng(0)
    exact, rounded = subject.plain, subject.variant(_ONE_DEVICE | {'FPROP_DTYPE': 'bfloat16'})
    batches = [with_random_routes(batch, exact.program.limits, random) for batch in exact.batches]
    got, expected = (Trial(one, subject.first_weights, batches) for one in (rounded, exact))
    return compare.rounded_trials(got, expected, bits=16)


@functools.cache
def _checks_of(name: str, goldens: str | None) -> DeviceChecks:
  experiments.register_all()
  experiment = experiment_registry.get(name)
  return DeviceChecks(OneDeviceSubject(experiment, Overrides()), goldens)


def run_check(name: str, check: str, goldens: str | None = None) -> CheckResult:
  return CheckResult(name, check, *attempt(lambda: getattr(_checks_of(name, goldens), check)()))


def sweep(names: list[str], goldens: str | None, file: pathlib.Path) -> list[CheckResult]:
  """Each experiment gets a process, so that a crash fails only its own checks."""
  results = {
    (n, check): CheckResult(n, check, None, 'Not run.') for n in names for check in _CHECKS
  }
  lock, context = threading.Lock(), multiprocessing.get_context('spawn')

  def record(result: CheckResult) -> None:
    with lock:
      results[result.experiment, result.check] = result
      save(file, [result._asdict() for result in results.values()])
      mark = {True: 'ok', False: 'FAIL', None: 'not run'}[result.passed]
      print(f'{result.experiment}, {result.check}: {mark}. {result.detail}', flush=True)

  def check_experiment(name: str) -> None:
    with concurrent.futures.ProcessPoolExecutor(1, context, host.exit_with_parent) as worker:
      for check in _CHECKS:
        try:
          record(worker.submit(run_check, name, check, goldens).result())
        except concurrent.futures.BrokenExecutor:
          record(CheckResult(name, check, False, 'The process that was checking it died.'))
          return

  save(file, [result._asdict() for result in results.values()])
  workers = max(len(os.sched_getaffinity(0)) // _CORES_PER_WORKER, 1)
  with concurrent.futures.ThreadPoolExecutor(workers) as threads:
    list(threads.map(check_experiment, names))
  return list(results.values())


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('experiments', nargs='+')
  parser.add_argument('--json', type=pathlib.Path, required=True)
  parser.add_argument('--goldens')
  flags = parser.parse_args()
  # The workers share the GPU, so each takes memory only as it needs it.
  os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'
  if os.environ.get('JAX_PLATFORMS') == 'cpu':  # On a GPU, the flags must be those of training.
    host.favor_compile_time()
  results = sweep(flags.experiments, flags.goldens, flags.json)
  if failed := [f'{result.experiment} ({result.check})' for result in results if result.failed]:
    raise SystemExit(f'{len(failed)} of {len(results)} checks failed: {", ".join(failed)}.')


if __name__ == '__main__':
  main()
