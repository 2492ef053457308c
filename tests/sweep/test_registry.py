"""The sweep's own checks, for every registered experiment.

In the quick tier, one of each family takes the plain path of a GPU in place of the CPU's kernels.
"""

import contextlib
import itertools

import pytest

from paxml_moe.config.job import Overrides
from paxml_moe.kernels import backend
from paxml_moe.sweep.checks import Checks
from paxml_moe.sweep.subject import Subject
from tests.experiments.gpu_fallback import FAMILIES, GPU_PATH
from tests.sweep.designs import BUILT_IN, check_experiment

# For the other families, test_gpu_path.py checks the first step against the goldens.
IN_MAKE_TEST = {BUILT_IN['Quickstart'], BUILT_IN['PolicyGradient']}
IN_MAKE_TEST |= {FAMILIES[name] for name in ('llama', 'mixtral', 'deepseek_v3', 'qwen3_next')}


@pytest.mark.parametrize(
  'name', [name for name, one in BUILT_IN.items() if one not in IN_MAKE_TEST]
)
def test_the_config_of_each_other_experiment_is_the_golden_one(name):
  checks = Checks(Subject(BUILT_IN[name], Overrides()))
  result = checks.run(checks.config)
  assert result.passed, result.detail


@pytest.mark.parametrize(
  ('experiment', 'tier'),
  [
    pytest.param(
      one,
      tier,
      id=f'{name}-{tier}',
      marks=() if tier == 'quick' and one in IN_MAKE_TEST else pytest.mark.slow,
    )
    for name, one in BUILT_IN.items()
    for tier in ('quick', 'compile')
  ],
)
def test_experiment(experiment, tier):
  """Without `causality` and `decoding`, which tests/inference/test_checks.py makes for each."""
  checks = check_experiment(experiment, tier)
  results = list(itertools.islice(checks, 2))  # Those at full size.
  on_gpu_path = tier == 'quick' and experiment in FAMILIES.values()
  with backend.use(GPU_PATH) if on_gpu_path else contextlib.nullcontext():
    results += itertools.islice(checks, 2) if tier == 'quick' else checks
  failures = [f'{result.check}: {result.detail}' for result in results if result.failed]
  assert results and not failures, '\n'.join(failures)
  if not_run := [result for result in results if result.passed is None]:
    pytest.skip(not_run[0].detail)
