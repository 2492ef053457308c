"""A covering design: few runs, in which every allowed pair of features meets.

Every family meets every feature too. The fewer bits a run has, the wider its tolerance, so it
counts only for the features and pairs that need so few.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from paxml_moe.sweep.features.declaration import FEATURES, in_order

_MAX_AXES = 3  # Each has two of the eight devices.
_FIXED_COST = 1.0  # Building a model and running it take about as long as compiling a plain step.
_BASELINE = 'next_token'  # The check `losses` has it for every family.
_FORCED_ROUTES, _SORTED = 'replay', 'ring'
# They leave weights with no gradient to compare, or add routers that take no forced routes.
_WEAKENING = frozenset(['lora', 'frozen', 'mtp'])
EXACT_BITS = 32

Names = frozenset[str]


class Family(NamedTuple):
  """An experiment, as the design sees it. It stands for others that share one of its `kinds`.

  Attributes:
    name: The experiment's.
    kinds: Its base class, if it only sets knobs, and a digest of its model's classes and switches.
    size: The number of settings in its mini model, which its compile time follows.
    features: Those that apply, each with the feature that has to bring its knobs, if any.
  """

  name: str
  kinds: Sequence[str]
  size: int
  features: Mapping[str, str | None]


class Run(NamedTuple):
  family: str
  features: tuple[str, ...]


def cover(families: Sequence[Family]) -> list[Run]:
  """The same families and features always give the same runs."""
  design = _Design()
  for level in (EXACT_BITS, 16, 8):
    design.meet_own_features(families, level)
    pairs = (frozenset(pair) for pair in itertools.combinations(FEATURES, 2))
    for pair in sorted(pairs, key=lambda pair: sum(map(_rivals, pair)), reverse=True):
      if bits(pair) == level and pair not in design.pairs:
        design.place(pair, families)
    design.meet_own_features(families, level)  # A pair may have weakened such a run.
  return [Run(name, in_order(run)) for name, runs in design.runs.items() for run in runs]


def own_features(family: Family) -> list[str]:
  """Those that the design gives to this family itself."""
  own = (name for name, bringer in family.features.items() if bringer is None)
  return [name for name in own if name != _BASELINE and any(completions(family, [name]))]


def completions(family: Family, names: Iterable[str]) -> Iterator[Names]:
  """Each way to add what these features need. There is none if they cannot go together."""
  names = frozenset(names)
  if names <= family.features.keys() and _agree(names):
    if lacking := next(_unmet_needs(family, names), None):
      for name in lacking:
        yield from completions(family, names | {name})
    else:
      yield names


def without(family: Family, names: Iterable[str], dropped: Iterable[str]) -> Names:
  """Less the dropped features, and less those that needed them."""
  left = frozenset(names).difference(dropped)
  orphans = [name for name in left if any(left.isdisjoint(one) for one in _needs(family, name))]
  return without(family, left, orphans) if orphans else left


def bits(names: Iterable[str]) -> int:
  """The width of the narrowest format in a run with these features."""
  return min((FEATURES[name].bits for name in names if FEATURES[name].rounds), default=EXACT_BITS)


def reference_of(names: Iterable[str]) -> Names:
  """The features that the run's reference has too.

  A run that rounds also gets forced routes. With its own, rounding would send some tokens to other
  experts, which changes the gradients up to ten times as much as the rounding itself.
  """
  names = frozenset(names)
  shared = frozenset(name for name in names if FEATURES[name].changes_reference)
  return shared if bits(names) == EXACT_BITS else shared | {_FORCED_ROUTES}


class _Design:
  def __init__(self) -> None:
    self.runs: dict[str, list[Names]] = collections.defaultdict(list)
    self.pairs: set[Names] = set()

  def meet_own_features(self, families: Sequence[Family], level: int) -> None:
    """One that rounds gets a run that compares every weight's gradient, on a sorted dispatch."""
    for family in families:
      for name in sorted(own_features(family), key=_rivals, reverse=True):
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
    """Puts these features into one run, at the least cost in compilations, if any can have them."""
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
      self.pairs |= _proved(new)

  def _starts(self, family: Family, level: int) -> Iterator[tuple[Names | None, Names]]:
    """A run to add to, or None for a new one, with the features that it starts from."""
    runs = self.runs[family.name]
    yield from ((run, run) for run in runs if bits(run) == level)
    yield None, frozenset()
    if level < EXACT_BITS:  # It can share another run's reference.
      yield from ((None, reference_of(run) & run) for run in runs if bits(run) < EXACT_BITS)

  def _cost(self, family: Family, old: Names | None, new: Names) -> float:
    """What the change adds in compile time."""
    before = self.runs[family.name]
    after = [*(run for run in before if run != old), new]
    return family.size * (_compile_time(after) - _compile_time(before))


def _compile_time(runs: Sequence[Names]) -> float:
  """Of the runs and their references, in plain steps. Features multiply a step's code."""
  steps = [*runs, *sorted(set(map(reference_of, runs)), key=sorted)]
  return sum(map(_cost_of_step, steps))


@functools.cache
def _cost_of_step(names: Names) -> float:
  return _FIXED_COST + math.prod(FEATURES[name].cost for name in sorted(names))


def _proved(run: Names) -> set[Names]:
  pairs = map(frozenset, itertools.combinations(run, 2))
  return {pair for pair in pairs if bits(pair) == bits(run)}


def _needs(family: Family, name: str) -> list[Sequence[str]]:
  bringer = family.features[name]
  return [*FEATURES[name].needs, *([[bringer]] if bringer else [])]


def _unmet_needs(family: Family, names: Names) -> Iterator[Sequence[str]]:
  return (one for name in in_order(names) for one in _needs(family, name) if names.isdisjoint(one))


def _agree(names: Names) -> bool:
  axes = sum(FEATURES[one].takes_an_axis for one in names)
  return axes <= _MAX_AXES and not any(itertools.starmap(_clash, itertools.combinations(names, 2)))


def _rivals(name: str) -> int:
  """Features that are hard to place go first."""
  clashes = sum(_clash(name, other) for other in FEATURES if other != name)
  return 2 * clashes + FEATURES[name].takes_an_axis


@functools.cache
def _clash(one: str, other: str) -> bool:
  first, second = FEATURES[one], FEATURES[other]
  shared = first.knobs.keys() & second.knobs.keys()
  is_refused = other in first.excludes or one in second.excludes
  return is_refused or any(first.knobs[knob] != second.knobs[knob] for knob in shared)
