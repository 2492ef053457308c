"""Plans a small set of training runs in which every allowed pair of features occurs.

This is pairwise testing, with a greedy covering design. Each model family also runs with each
feature that applies to it. A low-precision run has a wider tolerance, so it covers only the
features and pairs that need that precision.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from paxml_moe.sweep.features.declaration import FEATURES, in_order

_MAX_AXES = 3  # The most mesh axes in one run: each has size 2, and there are eight devices.
# The time to build and run a model, in units of the time to compile a step with no features.
_FIXED_COST = 1.0
# The default objective needs no planned run, because the `losses` check already trains with it.
_BASELINE = 'next_token'
_FORCED_ROUTES, _SORTED = 'replay', 'ring'
# Features that make comparing a low-precision run with its reference less sensitive: they leave
# some weights without a gradient, or add routers whose choice of experts cannot be forced.
_WEAKENING = frozenset(['lora', 'quantized_base', 'frozen', 'mtp'])
EXACT_BITS = 32

Names = frozenset[str]


class Family(NamedTuple):
  """An experiment that represents all those which share one of its `kinds`.

  Attributes:
    name: The experiment's name.
    kinds: A hash of its model's classes and switches. Also its base classes, if it only sets knobs.
    size: The number of settings in its mini model, as a proxy for compile time.
    features: The features that apply to it. Each maps to None, or to another feature without which
      it does not apply, as `ring` applies to a dense model only with `upcycling`.
  """

  name: str
  kinds: Sequence[str]
  size: int
  features: Mapping[str, str | None]


class PlannedRun(NamedTuple):
  family: str
  features: tuple[str, ...]


def cover(families: Sequence[Family]) -> list[PlannedRun]:
  """The runs that cover every pair. They depend only on the families and the features."""
  design = _Design()
  for level in (EXACT_BITS, 16, 8):
    design.cover_own_features(families, level)
    pairs = (frozenset(pair) for pair in itertools.combinations(FEATURES, 2))
    for pair in sorted(pairs, key=lambda pair: sum(map(_difficulty, pair)), reverse=True):
      if bits(pair) == level and pair not in design.pairs:
        design.place(pair, families)
    # Placing pairs may have added a `_WEAKENING` feature to a model family's only low-precision
    # run. Such a run does not count as a test of the low-precision features, so cover them again.
    design.cover_own_features(families, level)
  return [PlannedRun(name, in_order(run)) for name, runs in design.runs.items() for run in runs]


def own_features(family: Family) -> list[str]:
  """The features that this family has to run with, whatever other families cover."""
  own = (name for name, enabler in family.features.items() if enabler is None)
  return [name for name in own if name != _BASELINE and any(completions(family, [name]))]


def completions(family: Family, names: Iterable[str]) -> Iterator[Names]:
  """Each superset of `names` that meets all their `needs`. None if they are incompatible."""
  names = frozenset(names)
  if names <= family.features.keys() and _are_compatible(names):
    needs = (group for name in in_order(names) for group in _needs(family, name))
    if lacking := next(filter(names.isdisjoint, needs), None):
      for name in lacking:
        yield from completions(family, names | {name})
    else:
      yield names


def without(family: Family, names: Iterable[str], dropped: Iterable[str]) -> Names:
  """`names` without the dropped features, and without the features that needed those."""
  left = frozenset(names).difference(dropped)
  orphans = [name for name in left if any(left.isdisjoint(group) for group in _needs(family, name))]
  return without(family, left, orphans) if orphans else left


def bits(names: Iterable[str]) -> int:
  """The width in bits of the narrowest dtype in a run with these features."""
  return min((FEATURES[name].bits for name in names if FEATURES[name].rounds), default=EXACT_BITS)


def reference_of(names: Iterable[str]) -> Names:
  """The features that a run's single-device reference must have too.

  A low-precision run also gets forced routes. With free routing, rounding would send some tokens to
  other experts, which changes the gradients up to ten times as much as the rounding itself.
  """
  names = frozenset(names)
  shared = frozenset(
    name for name in names if FEATURES[name].other_result or FEATURES[name].forces_routes
  )
  return shared if bits(names) == EXACT_BITS else shared | {_FORCED_ROUTES}


class _Design:
  def __init__(self) -> None:
    self.runs: dict[str, list[Names]] = collections.defaultdict(list)
    self.pairs: set[Names] = set()

  def cover_own_features(self, families: Sequence[Family], level: int) -> None:
    """Gives each family a run with each of its features whose precision is `level` bits.

    A low-precision feature gets a run that compares every weight's gradient, and that uses a
    dispatch which sorts tokens by expert, if the family has one.
    """
    for family in families:
      for name in sorted(own_features(family), key=_difficulty, reverse=True):
        if bits([name]) != level:
          continue
        goal, barred = frozenset([name]), frozenset[str]()
        if level < EXACT_BITS:
          barred = _WEAKENING
          if _SORTED in own_features(family) and any(completions(family, [name, _SORTED])):
            goal |= {_SORTED}
        runs = (run for run in self.runs[family.name] if bits(run) == level and not run & barred)
        if not any(goal <= run for run in runs):
          self.place(goal, [family], barred)

  def place(self, goal: Names, families: Sequence[Family], barred: Names = frozenset()) -> None:
    """Adds the `goal` features to the run, new or existing, where they add least compile time.

    Runs with a `barred` feature are not considered. It does nothing if no run can take them.
    """
    options = [
      (self._cost(family, old, new), index, family, old, new)
      for index, family in enumerate(families)
      for old, start in self._starts(family, bits(goal))
      for new in completions(family, start | goal)
      if not new & barred
    ]
    if options:
      *_, family, old, new = min(options, key=lambda option: option[:2])
      self.runs[family.name] = [*(run for run in self.runs[family.name] if run != old), new]
      pairs = map(frozenset, itertools.combinations(new, 2))
      self.pairs |= {pair for pair in pairs if bits(pair) == bits(new)}

  def _starts(self, family: Family, level: int) -> Iterator[tuple[Names | None, Names]]:
    """A run to add to, or None for a new one, with the features that it starts from."""
    runs = self.runs[family.name]
    yield from ((run, run) for run in runs if bits(run) == level)
    yield None, frozenset()
    if level < EXACT_BITS:  # A run that reuses an earlier run's reference saves a compilation.
      yield from ((None, reference_of(run) & run) for run in runs if bits(run) < EXACT_BITS)

  def _cost(self, family: Family, old: Names | None, new: Names) -> float:
    """The compile time that is added by replacing the run `old` with `new`."""
    before = self.runs[family.name]
    after = [*(run for run in before if run != old), new]
    return family.size * (_compile_time(after) - _compile_time(before))


def _compile_time(runs: Sequence[Names]) -> float:
  """The relative time to compile these runs and their references. Features' costs multiply."""
  steps = [*runs, *sorted(set(map(reference_of, runs)), key=sorted)]
  return sum(map(_cost_of_step, steps))


@functools.cache
def _cost_of_step(names: Names) -> float:
  return _FIXED_COST + math.prod(FEATURES[name].cost for name in sorted(names))


def _needs(family: Family, name: str) -> list[Sequence[str]]:
  enabler = family.features[name]
  return [*FEATURES[name].needs, *([[enabler]] if enabler else [])]


def _are_compatible(names: Names) -> bool:
  axes = sum(FEATURES[name].takes_an_axis for name in names)
  return axes <= _MAX_AXES and not any(itertools.starmap(_clash, itertools.combinations(names, 2)))


def _difficulty(name: str) -> int:
  """How hard a feature is to combine with others. The hardest are placed first."""
  clashes = sum(_clash(name, other) for other in FEATURES if other != name)
  return 2 * clashes + FEATURES[name].takes_an_axis


@functools.cache
def _clash(name: str, other: str) -> bool:
  first, second = FEATURES[name], FEATURES[other]
  shared = first.knobs.keys() & second.knobs.keys()
  is_refused = other in first.excludes or name in second.excludes
  return is_refused or any(first.knobs[knob] != second.knobs[knob] for knob in shared)
