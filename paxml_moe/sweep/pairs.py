"""The full tier's pairwise runs: executes them, and finds which features cause a failure."""

import collections
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from paxml_moe.sweep import design, families
from paxml_moe.sweep.checks import Checks
from paxml_moe.sweep.design import Family, PlannedRun
from paxml_moe.sweep.features.declaration import FEATURES
from paxml_moe.sweep.results import CheckResult
from paxml_moe.sweep.runs import TILES, RunChecks, RunOutcome, smallest_failing
from paxml_moe.sweep.subject import Subject

_log = logging.getLogger(__name__)
_REFERENCE = 'one_device'


class Task(NamedTuple):
  """A function call on one experiment, which any worker process can make.

  Attributes:
    experiment: The experiment's full name in the registry.
    function: Takes the `Subject` and `args`. Its result must be serializable as JSON.
    summarize: Describes the result for the log. With None, the task is not logged.
  """

  experiment: str
  function: Callable[..., Any]
  args: tuple[Any, ...] = ()
  summarize: Callable[[Any], str] | None = None


class Crash(NamedTuple):
  """Returned in place of the result of a task that raised, or whose process died."""

  detail: str


Execute = Callable[[Sequence[Task]], list[Any]]


def check(experiments: Sequence[str], execute: Execute) -> list[CheckResult]:
  """One result for each family and each check."""
  results, found = [], []
  probes = execute([Task(name, families.family_of, (name,)) for name in experiments])
  for name, probe in zip(experiments, probes, strict=True):
    if isinstance(probe, Crash):
      results.append(CheckResult(short_name(name), _REFERENCE, False, probe.detail))
    else:
      found.append(Family(*probe))
  found = families.distinct(found)
  runs = design.cover(found)
  _log.info('%d runs cover every pair of features. Families: %d.', len(runs), len(found))

  forward = execute([Task(family.name, _check_family) for family in found])
  for family, rows in zip(found, forward, strict=True):
    results += as_results(family.name, rows)
  outcomes = _make_runs(runs, execute)
  for family in found:
    results += _blame(family, outcomes[family.name], execute)
  return _worst_of_each(results)


def as_results(experiment: str, rows: Crash | list[Any]) -> list[CheckResult]:
  """Converts what a task returned, either tuples or a crash, into results."""
  if isinstance(rows, Crash):
    return [CheckResult(short_name(experiment), 'process', False, rows.detail)]
  return [CheckResult(*row) for row in rows]


def _make_runs(runs: Sequence[PlannedRun], execute: Execute) -> dict[str, list[RunOutcome]]:
  """The outcomes by family. Runs with the same reference form one task, which computes it once."""
  groups = collections.defaultdict(list)
  for family, names in runs:
    groups[family, design.reference_of(names)].append(names)
  tasks = [
    Task(family, _check_runs, tuple(group), _summarize_runs)
    for (family, _), group in groups.items()
  ]
  outcomes: dict[str, list[RunOutcome]] = collections.defaultdict(list)
  for task, rows in zip(tasks, execute(tasks), strict=True):
    if isinstance(rows, Crash):
      rows = [(names, False, rows.detail, {}) for names in task.args]
    outcomes[task.experiment] += map(RunOutcome._make, rows)
  return outcomes


def _blame(family: Family, outcomes: list[RunOutcome], execute: Execute) -> Iterator[CheckResult]:
  """Turns runs into results per feature. A failed run is first reduced to a minimal failing set."""
  name, causes = short_name(family.name), list[Sequence[str]]()
  for run in sorted(outcomes, key=lambda run: len(run.features)):
    checks, together = [_REFERENCE, TILES, *run.features], ', '.join(run.features)
    for check, evidence in run.ineffective.items():
      detail = f'It had no effect in a run of {together}. Expected: {evidence}'
      yield CheckResult(name, check, False, detail)
    if run.passed:
      yield from (CheckResult(name, check, True, run.detail) for check in checks)
      continue
    cause = next((known for known in causes if {*known} <= {*run.features}), None)
    if cause is None:
      (smallest,) = execute([Task(family.name, smallest_failing, (family, run.features))])
      causes.append(cause := run.features if isinstance(smallest, Crash) else smallest)
    # A feature is not blamed if the failing run has it only because another feature needs it.
    culprits = [
      feature
      for feature in cause
      if len(design.without(family, cause, [feature])) == len(cause) - 1
    ]
    detail = f'The smallest failing run has {", ".join(cause) or "small tiles"}. With {together}:'
    for check in culprits or [TILES]:
      yield CheckResult(name, check, False, f'{detail}\n{run.detail}')
    unchecked = 'It was only in runs that failed because of other features.'
    yield from (CheckResult(name, check, None, unchecked) for check in checks)


def _worst_of_each(results: Sequence[CheckResult]) -> list[CheckResult]:
  """One result for each experiment and check: a failure if there is any, or else a pass."""
  kept: dict[tuple[str, str], CheckResult] = {}
  for result in sorted(results, key=lambda result: (False, True, None).index(result.passed)):
    kept.setdefault((result.experiment, result.check), result)
  order = [_REFERENCE, *FEATURES, *(result.check for result in results)]
  return sorted(kept.values(), key=lambda result: order.index(result.check))


def _check_family(subject: Subject) -> list[CheckResult]:
  return Checks(subject).of_family()


def _check_runs(subject: Subject, *runs: tuple[str, ...]) -> list[RunOutcome]:
  return list(map(RunChecks(subject).check, runs))


def _summarize_runs(outcomes: list[RunOutcome]) -> str:
  return '; '.join(
    f'{"ok" if run.passed and not run.ineffective else "FAILED"} with {", ".join(run.features)}'
    for run in outcomes
  )


def short_name(name: str) -> str:
  return name.rpartition('.')[2]
