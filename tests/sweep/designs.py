"""The registry's design, which takes some seconds to find."""

import functools

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Overrides
from paxml_moe.sweep import design, families, pairs
from paxml_moe.sweep.checks import Checks
from paxml_moe.sweep.runs import RunChecks
from paxml_moe.sweep.subject import Subject
from tests.sweep import traces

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


def check_experiment(experiment, tier='quick', overrides=None, goldens=None, update_goldens=False):
  """The sweep of one experiment, in this process. It needs eight devices."""
  subject = Subject(experiment, overrides or Overrides())
  yield from Checks(subject, goldens, update_goldens).of_tier(tier)
  if tier == 'full':
    name = experiment_registry.full_name(experiment)
    with traces.required():
      results = pairs.check(
        [name], lambda tasks: [task.function(subject, *task.args) for task in tasks]
      )
    yield from results


def failures_in_the_full_tier(experiment, overrides=None):
  """Of one more family beside the registry's, which have proved the pairs of features."""
  subject = Subject(experiment, overrides or Overrides())
  results = [*Checks(subject).of_tier('full'), *Checks(subject).of_family()]
  together = design.cover([*families.distinct(every_experiment()), families.family_of(subject, '')])
  checks = RunChecks(subject)
  with traces.required():
    outcomes = {run: checks.check(run.features) for run in together if not run.family}
  assert len(outcomes) > 3
  failed = [
    (run, outcome) for run, outcome in outcomes.items() if outcome.ineffective or not outcome.passed
  ]
  return [result for result in results if not result.passed] + failed
