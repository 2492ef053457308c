"""Groups experiments that run the same code into families, and finds the features of each."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import fiddle as fdl

from paxml_moe.config import tree
from paxml_moe.config.job import Job
from paxml_moe.sweep.design import Family
from paxml_moe.sweep.features.declaration import FEATURES
from paxml_moe.sweep.subject import REFERENCE, Subject


def family_of(subject: Subject, name: str) -> Family:
  job = subject.job(REFERENCE)
  features: dict[str, str | None] = dict.fromkeys(applicable(job))
  for enabler in [name for name in features if FEATURES[name].other_result]:
    lacking = (FEATURES[name] for name in FEATURES.keys() - features.keys())
    if any(feature.knobs.keys() - subject.knobs.keys() for feature in lacking):
      enabled = _job_with(enabler, subject)
      features = dict.fromkeys(applicable(enabled) if enabled else [], enabler) | features
  features = {name: by for name, by in features.items() if by or _reads_every_knob(name, subject)}
  settings = list(_parts(job.config.task.model))
  parts = sorted({tree.label(job.config.task), *settings, *features})
  kinds = [hashlib.sha256(repr(parts).encode()).hexdigest()]
  if not any(map(inspect.isfunction, vars(subject.experiment).values())):
    kinds.append(repr(subject.experiment.__bases__))
  return Family(name, kinds, len(settings), features)


def applicable(job: Job) -> list[str]:
  return [name for name, feature in FEATURES.items() if feature.applies_to(job)]


def _reads_every_knob(name: str, subject: Subject) -> bool:
  """Whether the experiment reads all the knobs of a feature. A custom layer may read only some."""
  knobs = FEATURES[name].other_result
  job = _job_with(name, subject) if len(knobs) > 1 else None
  return not job or knobs.keys() <= job.knobs_in_use


def _job_with(name: str, subject: Subject) -> Job | None:
  try:
    return subject.with_knobs(FEATURES[name].other_result).job(REFERENCE)
  except Exception:  # The error is reported later, by the training runs that use this feature.
    return None


def distinct(families: Iterable[Family]) -> list[Family]:
  """One experiment for each family: the smallest, or the first of equal size."""
  kept: list[Family] = []
  for family in sorted(families, key=lambda family: family.size):
    if not any({*family.kinds} & {*other.kinds} for other in kept):
      kept.append(family)
  return kept


def _parts(node: Any) -> Iterator[str]:
  """Each setting in a config tree as text. Nonzero numbers all read alike: they pick no code."""
  for step, child in tree.children(node):
    if isinstance(node, fdl.Buildable):
      value = 'a number' if type(child) in (int, float) and child else tree.label(child)
      yield f'{tree.label(node)}{step}={value}'
    yield from _parts(child)
