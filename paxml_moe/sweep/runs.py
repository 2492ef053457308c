"""Trains with a set of features, and compares the result with a single-device reference."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import fiddle as fdl
import numpy as np
from fiddle import selectors

from paxml_moe.config import tree
from paxml_moe.data.batch import Batch, ModelLimits
from paxml_moe.layers.attention.dot_product import DotProductAttention
from paxml_moe.layers.attention.sparse import SparseAttention
from paxml_moe.layers.embedding import Head
from paxml_moe.sweep import compare, design
from paxml_moe.sweep.design import Family
from paxml_moe.sweep.features.declaration import FEATURES, in_order
from paxml_moe.sweep.results import attempt
from paxml_moe.sweep.subject import REFERENCE, Subject
from paxml_moe.sweep.trial import Trial

TILES = 'tiles'
ATTENTIONS = (DotProductAttention, SparseAttention)
# The attention block size. It divides neither a sequence nor a device's shard of one, so the
# padding of the last block is tested too.
TILE = 6
_STEPS = 2  # Two steps, so that the second loss tests the first optimizer update.
# GSPO clips whole sequences, so rounding that carries one across a bound changes the gradient by as
# much as a third. Runs that force routes, as all in low precision do, therefore clip nothing.
_UNCLIPPED = {'CLIP_LOW': 1, 'CLIP_HIGH': 1000}


class RunOutcome(NamedTuple):
  """The outcome of one run.

  Attributes:
    passed: Whether the run gave its reference's result.
    ineffective: The features that showed no effect, each with the evidence that was looked for.
  """

  features: tuple[str, ...]
  passed: bool
  detail: str
  ineffective: dict[str, str]


def settings(names: Collection[str]) -> dict[str, Any]:
  """The knobs in which a run with these features differs from its reference."""
  knobs = dict(REFERENCE)
  for name in names:
    knobs |= FEATURES[name].same_result
  axes = filter(None, (FEATURES[name].axis for name in names))
  return knobs | {'ICI_MESH_SHAPE': dict.fromkeys(axes, 2)}


class RunChecks:
  """Runs and checks sets of features on one experiment. References are cached between runs."""

  def __init__(self, subject: Subject) -> None:
    self._reference_with = functools.cache(functools.partial(_train_reference, subject))

  def check(self, names: Collection[str]) -> RunOutcome:
    ordered = in_order(names)
    ineffective: dict[str, str] = {}

    def agrees() -> str:
      run, expected = self.make(ordered)
      ineffective.update(self.without_effect(ordered, run))
      return assert_agrees(ordered, run, expected)

    passed, detail = attempt(agrees)
    return RunOutcome(ordered, bool(passed), detail, ineffective)

  def make(self, names: Collection[str]) -> tuple[Trial, Trial]:
    """Trains with these features and small tiles. Returns that run, and its reference."""
    subject, expected = self._reference_with(design.reference_of(names))
    variant = subject.variant(settings(names), _shrink_tiles)
    return Trial(variant, expected.weights[0], expected.batches), expected

  def without_effect(self, names: Collection[str], run: Trial) -> dict[str, str]:
    """The run's features that show no effect, each with the evidence that was looked for."""
    return {
      name: FEATURES[name].wanted_evidence
      for name in names
      if not (FEATURES[name].has_acted(run) if FEATURES[name].acted else self.reaches(name, names))
    }

  def reaches(self, name: str, names: Collection[str]) -> bool:
    """Whether each knob that the feature `name` sets changes the config of a run with `names`."""
    subject, _ = self._reference_with(design.reference_of(names))
    on, off = settings(names), settings([other for other in names if other != name])
    own = {knob: value for knob, value in on.items() if value != off.get(knob)}
    # Build variants of the feature's settings that each omit one knob, or one item of a list knob.
    partial = []
    for knob, value in own.items():
      partial.append(off | {other: own[other] for other in own if other != knob})
      if isinstance(value, list):
        partial += [on | {knob: [kept for kept in value if kept != item]} for item in value]
    whole, *others = (tree.flatten(subject.job(knobs).config) for knobs in (on, *partial))
    return whole not in others


def smallest_failing(subject: Subject, family: Family, names: Collection[str]) -> tuple[str, ...]:
  """A small subset of a failing run's features that still fails, found by delta debugging."""
  checks = RunChecks(subject)
  fails = functools.cache(lambda run: not checks.check(run).passed)
  run, size = frozenset(names), len(names)
  while size:
    order = in_order(run)[::-1]
    for start in range(0, len(order), size):
      smaller = design.without(family, run, order[start : start + size])
      run = smaller if smaller != run and fails(smaller) else run
    size = min(size, len(run) + 1) // 2 if size > 1 else 0
  return in_order(run)


def _train_reference(subject: Subject, names: Collection[str]) -> tuple[Subject, Trial]:
  """The subject with these features' `other_result`, and its run on one device in default tiles."""
  for name in in_order(names):
    subject = subject.with_knobs(FEATURES[name].other_result)
  forces_routes = any(FEATURES[name].forces_routes for name in names)
  if forces_routes and 'gspo' in names:
    subject = subject.with_knobs(_UNCLIPPED)
  plain, random = subject.plain, np.random.default_rng(0)
  # Zero-initialized weights, such as LoRA's B, get random values. Otherwise the weights that feed
  # them would have no gradient to compare.
  weights = {
    path: weight if weight.any() else random.normal(0, 0.02, weight.shape).astype(weight.dtype)
    for path, weight in subject.first_weights.items()
  }
  batches = plain.batches[:_STEPS]
  if forces_routes:
    batches = [with_random_routes(batch, plain.program.limits, random) for batch in batches]
  compare.connected(trial := Trial(plain, weights, batches))
  return subject, trial


def with_random_routes(batch: Batch, limits: ModelLimits, random: np.random.Generator) -> Batch:
  """The batch, with random experts forced on each token. A dense model's batch is unchanged."""
  if (shape := limits.routes) is None:
    return batch
  ranks = random.random((*batch.input_ids.shape, len(shape.moe_layers), shape.num_experts))
  ids = ranks.argsort()[..., : shape.top_k].astype(np.int32)
  is_real = batch.segment_ids[..., None, None] > 0
  return batch._replace(forced_routed_experts=np.where(is_real, ids, -1))


def assert_agrees(names: Collection[str], run: Trial, expected: Trial) -> str:
  """Compares a run with its reference, as closely as its features' precision allows."""
  if (bits := design.bits(names)) == design.EXACT_BITS:
    return compare.trials(run, expected)
  return compare.rounded_trials(run, expected, bits)


def _shrink_tiles(config: fdl.Config[Any]) -> None:
  for kind in ATTENTIONS:
    selectors.select(config, kind, check_nonempty=False).set(block_size=TILE)
  selectors.select(config, Head, check_nonempty=False).set(max_logits=1)
