"""Loads a checkpoint or a Hugging Face model by matching per-layer names and shapes."""

import fnmatch
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import random_weights
from paxml_moe.model.model import Weights
from paxml_moe.model.weight_names import Folding, Shape
from paxml_moe.sharding import ops

_log = logging.getLogger(__name__)
_MOST_LISTED = 8

Arrays = dict[str, jax.Array]


class Target(NamedTuple):
  """An array to load. It has one name, or if it is stacked, a name for each layer in it."""

  array: jax.ShapeDtypeStruct
  names: list[str]
  is_stacked: bool

  @classmethod
  def of(cls, key: str, array: jax.ShapeDtypeStruct, folding: Folding) -> 'Target':
    names = folding.names(key, array.shape)
    return cls(array, names or [key], names is not None)

  @property
  def shape(self) -> Shape:
    """The shape of each named value."""
    return self.array.shape[self.is_stacked :]


class NamedArrays(Protocol):
  """Stored arrays that can be read by per-layer name, such as those in a checkpoint.

  Attributes:
    where: The location of the arrays, for error messages.
    shapes: The shape of each stored array, by name.
  """

  where: str
  shapes: Mapping[str, Shape]

  def describe(self, name: str) -> str:
    """How error messages refer to the array with this name, which may be missing."""

  def read(self, targets: Mapping[str, Target], names: Collection[str]) -> Arrays:
    """Reads the targets. Layers whose names are not in `names` may hold arbitrary values."""


def load(
  source: NamedArrays,
  targets: Mapping[str, Target],
  fresh: Callable[[list[str]], Arrays],
  allow_missing: Sequence[str] = (),
  allow_unused: Sequence[str] = (),
) -> tuple[Arrays, list[str], list[str]]:
  """Loads the targets. An array whose shape differs counts as both missing and unused.

  Args:
    source: The stored arrays. Nothing is read until all names and shapes have been checked.
    targets: The arrays to load, by key.
    fresh: Initializes the targets with the given keys, as a new run would.
    allow_missing: Globs over the names that the source need not have.
    allow_unused: Globs over the source's names that the targets need not have.

  Returns:
    The arrays, the names that the source lacked, and the source's names that were not loaded.
  """
  wanted = {name: target.shape for target in targets.values() for name in target.names}
  found = {name for name, shape in wanted.items() if source.shapes.get(name) == shape}
  missing, unused = (
    [name for name in side if name not in found] for side in (wanted, source.shapes)
  )
  _check(source, wanted, _not_allowed(missing, allow_missing), _not_allowed(unused, allow_unused))

  arrays = source.read({key: item for key, item in targets.items() if found & {*item.names}}, found)
  incomplete = [key for key, item in targets.items() if not found >= {*item.names}]
  for key, new in (fresh(incomplete) if incomplete else {}).items():
    if key in arrays:
      names = enumerate(targets[key].names)
      layers = [(arrays[key] if name in found else new, index) for index, name in names]
      new = stack_layers(layers, targets[key].array)
    arrays[key] = new
  return {key: arrays[key] for key in targets}, missing, unused


def load_weights(
  source: NamedArrays,
  blueprint: Blueprint,
  shardings: Mapping[str, NamedSharding],
  allow_missing: Sequence[str] = (),
  allow_unused: Sequence[str] = (),
  seed: int = 0,
) -> Weights:
  """Loads all of a model's weights. Any that are allowed to be missing start from the seed."""
  targets = {}
  for path, spec in blueprint.weights.items():
    array = jax.ShapeDtypeStruct(spec.stacked_shape, spec.dtype, sharding=shardings[path])
    targets[path] = Target.of(path, array, blueprint.folding)

  def fresh(paths: list[str]) -> Weights:
    return random_weights(blueprint, {path: shardings[path] for path in paths}, seed)

  weights, missing, unused = load(source, targets, fresh, allow_missing, allow_unused)
  for knob, patterns, names, outcome in (
    ('INIT_ALLOW_MISSING', allow_missing, missing, 'Initialized at random'),
    ('INIT_ALLOW_UNUSED', allow_unused, unused, 'Left out'),
  ):
    if names:
      _log.info('%s, as %s allows: %s.', outcome, knob, listed(names))
    for idle in (pattern for pattern in patterns if not fnmatch.filter(names, pattern)):
      _log.warning('%r in %s has no effect: no such weight needs it.', idle, knob)
  return weights


def stack_layers(layers: Sequence[tuple[jax.Array, int]], like: jax.ShapeDtypeStruct) -> jax.Array:
  """Stacks `array[index]` for each (array, index) on the devices, with `like`'s sharding."""
  sources: dict[int, Any] = {id(array): array for array, _ in layers}
  picks = [(list(sources).index(id(array)), index) for array, index in layers]

  def stack(*arrays: jax.Array) -> jax.Array:
    arrays = ops.fetch(arrays)
    return jnp.stack([arrays[source][index] for source, index in picks]).astype(like.dtype)

  return ops.compute_onto(stack, like.sharding, *sources.values())


def listed(names: Sequence[str], separator: str = ', ') -> str:
  more = [f'and {len(names) - _MOST_LISTED} more'] if len(names) > _MOST_LISTED else []
  return separator.join([*names[:_MOST_LISTED], *more])


def _not_allowed(names: list[str], patterns: Sequence[str]) -> list[str]:
  return [name for name in names if not any(fnmatch.fnmatchcase(name, glob) for glob in patterns)]


def _check(
  source: NamedArrays, wanted: Mapping[str, Shape], missing: list[str], unused: list[str]
) -> None:
  def first(names: list[str]) -> str:
    return source.describe(names[0]) + (f' (and {len(names) - 1} more)' if names[1:] else '')

  def allow(knob: str, names: list[str]) -> str:
    return f'give {knob} names or globs that cover {listed(names)}'

  refused = list(dict.fromkeys(missing + unused))
  if misfits := [name for name in refused if name in wanted and name in source.shapes]:
    changes = [f'{name}: {source.shapes[name]} -> {wanted[name]}' for name in misfits]
    problem = f'{listed(changes, "; ")}. To initialize them at random, name them in '
    problem += 'INIT_ALLOW_MISSING and in INIT_ALLOW_UNUSED.'
  elif missing:
    problem = f'it lacks {first(missing)}. To initialize them at random, '
    problem += f'{allow("INIT_ALLOW_MISSING", missing)}.'
  elif unused:
    problem = f'the model has no place for {first(unused)}. To leave them out, '
    problem += f'{allow("INIT_ALLOW_UNUSED", unused)}.'
  else:
    return
  raise UserError(f'The weights in {source.where} do not fit this model: {problem}')
