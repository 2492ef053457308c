"""Loads a checkpoint or a Hugging Face model by matching per-layer names and shapes."""

import dataclasses
import fnmatch
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError
from paxml_moe.model import quantizing
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import random_weights
from paxml_moe.model.model import Weights
from paxml_moe.model.weight_names import Folding, Shape
from paxml_moe.sharding import ops
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger(__name__)

Arrays = dict[str, jax.Array]


class NamedArrays(Protocol):
  """Stored arrays that can be read by per-layer name, such as those in a checkpoint.

  Attributes:
    where: The location of the arrays, for error messages.
    shapes: The shape of each stored array, by name.
    labels: What error messages call an array, stored or missing, if not 'the weight NAME'.
  """

  where: str
  shapes: dict[str, Shape]
  labels: dict[str, str]

  def read(self, targets: Mapping[str, jax.ShapeDtypeStruct], names: Collection[str]) -> Arrays:
    """Reads the targets. Layers whose names are not in `names` may hold arbitrary values."""


def load(
  source: NamedArrays,
  targets: Mapping[str, jax.ShapeDtypeStruct],
  folding: Folding,
  fresh: Callable[[list[str]], Arrays],
) -> tuple[Arrays, list[str]]:
  """Returns the targets' arrays, and the names that the source lacks or has in another shape.

  The values for those names come from `fresh`, which initializes the targets with the given keys.
  """
  wanted = folding.shapes_by_name({key: target.shape for key, target in targets.items()})
  missing = _lacking(wanted, source.shapes)
  found = wanted.keys() - missing
  names = {key: folding.names(key, target.shape) for key, target in targets.items()}
  arrays = source.read({key: targets[key] for key in targets if found & {*names[key]}}, found)
  incomplete = [key for key in targets if not found >= {*names[key]}]
  for key, new in (fresh(incomplete) if incomplete else {}).items():
    if key in arrays:
      layers = [(arrays[key] if name in found else new, at) for at, name in enumerate(names[key])]
      new = stack_layers(layers, targets[key])
    arrays[key] = new
  return {key: arrays[key] for key in targets}, missing


def load_weights(
  source: NamedArrays,
  blueprint: Blueprint,
  shardings: Mapping[str, NamedSharding],
  allow_missing: Sequence[str] = (),
  allow_unused: Sequence[str] = (),
  seed: int = 0,
) -> Weights:
  """Loads all of a model's weights, after checking every name and shape.

  The globs `allow_missing` cover the names that the source need not have, which start from the
  seed. `allow_unused` covers those that the model need not have. A changed shape needs both.
  """
  wanted = blueprint.folding.shapes_by_name(blueprint.shapes)
  missing, unused = _lacking(wanted, source.shapes), _lacking(source.shapes, wanted)
  _check(source, wanted, _not_allowed(missing, allow_missing), _not_allowed(unused, allow_unused))
  for knob, patterns, names, outcome in (
    ('INIT_ALLOW_MISSING', allow_missing, missing, 'Initialized at random'),
    ('INIT_ALLOW_UNUSED', allow_unused, unused, 'Left out'),
  ):
    if names:
      _log.info('%s, as %s allows: %s.', outcome, knob, first_few(names))
    for idle in (pattern for pattern in patterns if not fnmatch.filter(names, pattern)):
      _log.warning('%r in %s has no effect: no such weight needs it.', idle, knob)

  plain = {path: dataclasses.replace(s, quantized=None) for path, s in blueprint.weights.items()}
  layouts = {
    path: quantizing.plain_sharding(s, shardings[path]) for path, s in blueprint.weights.items()
  }

  def fresh(paths: list[str]) -> Weights:
    unquantized = dataclasses.replace(blueprint, weights=plain)
    return random_weights(unquantized, {path: layouts[path] for path in paths}, seed)

  def read(paths: Sequence[str]) -> Weights:
    targets = {
      path: jax.ShapeDtypeStruct(
        plain[path].stacked_shape, plain[path].dtype, sharding=layouts[path]
      )
      for path in paths
    }
    return load(source, targets, blueprint.folding, fresh)[0]

  weights = read([path for path, spec in blueprint.weights.items() if not spec.quantized])
  for path, spec in blueprint.weights.items():
    if spec.quantized:
      weights[path] = quantizing.quantize(read([path])[path], spec, shardings[path])
  return {path: weights[path] for path in blueprint.weights}


def stack_layers(layers: Sequence[tuple[jax.Array, int]], like: jax.ShapeDtypeStruct) -> jax.Array:
  """Stacks `array[index]` for each (array, index) on the devices, with `like`'s sharding."""
  sources: dict[int, Any] = {id(array): array for array, _ in layers}
  picks = [(list(sources).index(id(array)), index) for array, index in layers]

  def stack(*arrays: jax.Array) -> jax.Array:
    arrays = ops.fetch(arrays)
    return jnp.stack([arrays[source][index] for source, index in picks]).astype(like.dtype)

  return ops.compute_onto(stack, like.sharding, *sources.values())


def _lacking(shapes: Mapping[str, Shape], others: Mapping[str, Shape]) -> list[str]:
  return [name for name, shape in shapes.items() if others.get(name) != shape]


def _not_allowed(names: list[str], patterns: Sequence[str]) -> list[str]:
  return [name for name in names if not any(fnmatch.fnmatchcase(name, glob) for glob in patterns)]


def _check(
  source: NamedArrays, wanted: Mapping[str, Shape], missing: list[str], unused: list[str]
) -> None:
  """Raises if any name is missing or unused."""
  problem = f'The weights in {source.where} do not fit this model:'
  refused = dict.fromkeys(missing + unused)
  if misfits := [name for name in refused if name in wanted and name in source.shapes]:
    changes = [f'{name}: {source.shapes[name]} -> {wanted[name]}' for name in misfits]
    raise UserError(
      f'{problem} {first_few(changes, "; ")}. To initialize them at random, name them in '
      'INIT_ALLOW_MISSING and in INIT_ALLOW_UNUSED.'
    )
  for names, fault, remedy in (
    (missing, 'it lacks', 'To initialize them at random, give INIT_ALLOW_MISSING'),
    (unused, 'the model has no place for', 'To leave them out, give INIT_ALLOW_UNUSED'),
  ):
    if names:
      what = source.labels.get(names[0], f'the weight {names[0]}')
      what += f' (and {len(names) - 1} more)' if names[1:] else ''
      raise UserError(
        f'{problem} {fault} {what}. {remedy} names or globs that cover {first_few(names)}.'
      )
