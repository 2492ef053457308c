"""The registry's design, which takes some seconds to find."""

import functools

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Overrides
from paxml_moe.sweep import design, families, pairs
from paxml_moe.sweep.runs import RunChecks
from paxml_moe.sweep.subject import Subject
from paxml_moe.sweep.tiers import check_alone

experiments.register_all()
BUILT_IN = {
  entry.experiment.__name__: entry.experiment for entry in experiment_registry.select('paxml_moe.*')
}


@functools.cache
def every_experiment():
  return [families.family_of(Subject(one, Overrides()), name) for name, one in BUILT_IN.items()]


@functools.cache
def runs():
  return design.cover(families.distinct(every_experiment()))


def failures_in_the_full_tier(experiment, overrides=None):
  """Of one more family beside the registry's, which have proved the pairs of features."""
  subject = Subject(experiment, overrides or Overrides())
  results = [
    *check_alone(subject, 'full'),
    *pairs.as_results('', pairs.check_forward_passes(subject)),
  ]
  together = design.cover([*families.distinct(every_experiment()), families.family_of(subject, '')])
  checks = RunChecks(subject)
  outcomes = {run: checks.check(run.features) for run in together if not run.family}
  assert len(outcomes) > 3
  failed = [
    (run, outcome) for run, outcome in outcomes.items() if outcome.idle or not outcome.passed
  ]
  return [result for result in results if not result.passed] + failed
