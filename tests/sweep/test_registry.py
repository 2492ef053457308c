"""The sweep's own checks, for every registered experiment.

In the quick tier, one of each family takes the plain path of a GPU in place of the CPU's kernels.
"""

import contextlib
import itertools

import pytest

from paxml_moe.kernels import backend
from paxml_moe.sweep.tiers import check_experiment
from tests.families.test_gpu_path import FAMILIES, GPU_PATH
from tests.sweep.designs import BUILT_IN

TIERS = ['quick', pytest.param('compile', marks=pytest.mark.slow)]


@pytest.mark.parametrize('tier', TIERS)
@pytest.mark.parametrize('experiment', BUILT_IN.values(), ids=BUILT_IN)
def test_experiment(experiment, tier):
  checks = check_experiment(experiment, tier)
  results = list(itertools.islice(checks, 2))  # Those at full size.
  on_gpu_path = tier == 'quick' and experiment in FAMILIES.values()
  with backend.use(GPU_PATH) if on_gpu_path else contextlib.nullcontext():
    results += checks
  failures = [f'{result.check}: {result.detail}' for result in results if result.failed]
  assert results and not failures, '\n'.join(failures)
  if not_run := [result for result in results if result.passed is None]:
    pytest.skip(not_run[0].detail)
