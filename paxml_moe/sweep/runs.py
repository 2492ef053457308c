"""Makes the design's runs, and compares each with one device."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import fiddle as fdl
import numpy as np
from fiddle import selectors

from paxml_moe.data.batch import Batch, ModelLimits
from paxml_moe.layers.attention.dot_product import DotProductAttention
from paxml_moe.layers.attention.sparse import SparseAttention
from paxml_moe.layers.embedding import Head
from paxml_moe.sweep import compare, design
from paxml_moe.sweep.evidence import Evidence
from paxml_moe.sweep.features.declaration import FEATURES, in_order, layers_in
from paxml_moe.sweep.results import attempt
from paxml_moe.sweep.subject import REFERENCE, Subject, Trial

TILES = 'tiles'
_ATTENTIONS = (DotProductAttention, SparseAttention)
_TILE = 6  # It divides neither a row nor a device's piece of one, so the last tile is padded.
_STEPS = 2  # The second shows what the first one's update did.
_SLICE = 128  # The fewest rows in a slice of the vocabulary.


class Outcome(NamedTuple):
  """Of one run.

  Attributes:
    passed: Whether it gave the reference's result.
    idle: The checks for which the run showed no evidence, each with what was looked for.
  """

  passed: bool
  detail: str
  idle: dict[str, str]


def settings(names: Collection[str]) -> dict[str, Any]:
  """The knobs in which a run with these features differs from its reference."""
  knobs = dict(REFERENCE)
  for name in names:
    knobs |= FEATURES[name].same_result
  axes = filter(None, (FEATURES[name].axis for name in names))
  return knobs | {'ICI_MESH_SHAPE': dict.fromkeys(axes, 2)}


class RunChecks:
  """For one experiment. Runs that can share a reference do."""

  def __init__(self, subject: Subject) -> None:
    self._subject = subject
    self._references: dict[design.Names, _Reference] = {}

  def check(self, names: Collection[str]) -> Outcome:
    idle: dict[str, str] = {}
    passed, detail = attempt(functools.partial(self._compare, in_order(names), idle))
    return Outcome(bool(passed), detail, idle)

  def smallest_failing(self, family: design.Family, names: Collection[str]) -> tuple[str, ...]:
    """Drops features from a run that fails, many at first, for as long as it still fails."""
    fails = functools.cache(lambda run: not self.check(run).passed)
    run, size = frozenset(names), len(names)
    while size:
      order = in_order(run)[::-1]
      for start in range(0, len(order), size):
        smaller = design.without(family, run, order[start : start + size])
        run = smaller if smaller != run and fails(smaller) else run
      size = min(size, len(run) + 1) // 2 if size > 1 else 0
    return in_order(run)

  def make(self, names: Collection[str]) -> tuple[Evidence, Trial]:
    """A run with these features and small tiles, and its reference's trial."""
    if (key := design.reference_of(names)) not in self._references:
      self._references[key] = _Reference(self._subject, in_order(key))
    reference, expected = self._references[key].subject, self._references[key].trial
    variant = reference.variant(settings(names), _shrink_tiles)
    return Evidence(variant, variant.train(expected.weights[0], expected.batches)), expected

  def _compare(self, names: Sequence[str], idle: dict[str, str]) -> str:
    run, expected = self.make(names)
    idle |= {name: FEATURES[name].sign for name in names if not has_acted(name, run)}
    if not crosses_tiles(run):
      idle[TILES] = 'Attention loops over tiles, and the loss over slices of the vocabulary.'
    return assert_agrees(names, run, expected)


class _Reference:
  """One device, with only the features that change the result. It takes no loop over tiles."""

  def __init__(self, subject: Subject, names: Sequence[str]) -> None:
    for name in names:
      subject = subject.with_knobs(FEATURES[name].other_result)
    self.subject = subject
    self._forces_routes = any(FEATURES[name].forces_routes for name in names)

  @functools.cached_property
  def trial(self) -> Trial:
    plain, random = self.subject.plain, np.random.default_rng(0)
    # A weight that starts at zero, as an adapter's B does, would hide the gradients behind it.
    weights = {
      path: weight if weight.any() else random.normal(0, 0.02, weight.shape).astype(weight.dtype)
      for path, weight in self.subject.first_weights.items()
    }
    batches = plain.batches[:_STEPS]
    if self._forces_routes:
      batches = [with_random_routes(batch, plain.program.limits, random) for batch in batches]
    trial = plain.train(weights, batches)
    compare.connected(plain.program.blueprint, trial)
    return trial


def with_random_routes(batch: Batch, limits: ModelLimits, random: np.random.Generator) -> Batch:
  """A dense model's batch stays as it is."""
  if (shape := limits.routes) is None:
    return batch
  ranks = random.random((*batch.input_ids.shape, len(shape.moe_layers), shape.num_experts))
  ids = ranks.argsort()[..., : shape.top_k].astype(np.int32)
  is_real = batch.segment_ids[..., None, None] > 0
  return batch._replace(forced_routed_experts=np.where(is_real, ids, -1))


def assert_agrees(names: Collection[str], run: Evidence, expected: Trial) -> str:
  """Compares a run with its reference, as closely as its features' precision allows."""
  if (bits := design.bits(names)) == design.EXACT_BITS:
    return compare.trials(run.trial, expected)
  return compare.rounded_trials(run.trial, expected, run.unpiped, bits)


def has_acted(name: str, run: Evidence) -> bool:
  try:
    return bool(FEATURES[name].acted(run))
  except KeyError:  # The step does not report the metric.
    return False


def _shrink_tiles(config: fdl.Config[Any]) -> None:
  for kind in _ATTENTIONS:
    selectors.select(config, kind, check_nonempty=False).set(block_size=_TILE)
  selectors.select(config, Head, check_nonempty=False).set(max_logits=1)


def crosses_tiles(run: Evidence) -> bool:
  """Layers of the user's own have no tiles that the sweep could make smaller."""
  products = (one for one in run.operations('dot_general') if '/core' in one.scope)
  has_tiles = any(_TILE in product.results[0].shape for product in products)
  tables = (x for loop in run.operations('scan') for x in loop.inputs if x.ndim == 3)
  has_slices = any(table.shape[0] > 1 and table.shape[1] == _SLICE for table in tables)
  has_slices |= any('cross_entropy' in loop.scope for loop in run.operations('scan'))
  attentions = [one for kind in _ATTENTIONS for one in layers_in(run.job, kind)]
  is_sliced = layers_in(run.job, Head) and run.program.blueprint.vocab_size > 2 * _SLICE
  return (has_tiles or not attentions) and (has_slices or not is_sliced)
