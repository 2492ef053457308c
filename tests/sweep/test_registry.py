"""The sweep's own checks, for every registered experiment."""

import pytest

from paxml_moe import experiment_registry, experiments
from paxml_moe.sweep.tiers import check_experiment

experiments.register_all()
BUILT_IN = [entry.experiment for entry in experiment_registry.select('paxml_moe.*')]
TIERS = ['quick', *(pytest.param(tier, marks=pytest.mark.slow) for tier in ('full', 'compile'))]


@pytest.mark.parametrize('tier', TIERS)
@pytest.mark.parametrize('experiment', BUILT_IN, ids=lambda experiment: experiment.__name__)
def test_experiment(experiment, tier):
  results = list(check_experiment(experiment, tier))
  failures = [f'{result.check}: {result.detail}' for result in results if result.failed]
  assert results and not failures, '\n'.join(failures)
  if not_run := [result for result in results if result.passed is None]:
    pytest.skip(not_run[0].detail)
