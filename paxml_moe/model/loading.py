"""Loads a checkpoint or a Hugging Face model by matching per-layer names and shapes."""

import fnmatch
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import jax
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError
from paxml_moe.model.assembling import Assembler
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import random_weights
from paxml_moe.model.model import Weights
from paxml_moe.model.weight_names import Folding, Shape
from paxml_moe.utils.formatting import first_few
from paxml_moe.weights import WeightSpec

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

  def fill(self, assemblers: Mapping[str, Assembler], names: Collection[str]) -> None:
    """Puts into each assembler those of its layers whose names are among `names`."""


def load(
  source: NamedArrays,
  targets: Mapping[str, jax.ShapeDtypeStruct],
  folding: Folding,
  fresh: Callable[[list[str]], Arrays],
  specs: Mapping[str, WeightSpec] | None = None,
) -> tuple[Arrays, list[str]]:
  """Returns the targets' arrays, and the names that the source lacks or has in another shape.

  The values for those names come from `fresh`, which initializes the targets with the given keys.
  A target whose entry in `specs` is quantized describes the weight's bytes.
  """
  assemblers = {key: Assembler(targets[key], (specs or {}).get(key)) for key in targets}
  shapes = {key: assembler.shape for key, assembler in assemblers.items()}
  wanted = folding.shapes_by_name(shapes)
  missing = _lacking(wanted, source.shapes)
  found = wanted.keys() - missing
  names = {key: {*folding.names(key, shape)} for key, shape in shapes.items()}
  incomplete = [key for key in targets if not found >= names[key]]
  arrays = fresh(incomplete) if incomplete else {}
  assemblers = {key: assemblers[key] for key in targets if found & names[key]}
  for key in arrays.keys() & assemblers.keys():
    assemblers[key].initial = arrays.pop(key)
  source.fill(assemblers, found)
  arrays |= {key: assembler.finish() for key, assembler in assemblers.items()}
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

  def fresh(paths: list[str]) -> Weights:
    return random_weights(blueprint, {path: shardings[path] for path in paths}, seed)

  targets = {
    path: jax.ShapeDtypeStruct(spec.stacked_shape, spec.dtype, sharding=shardings[path])
    for path, spec in blueprint.as_held().weights.items()
  }
  return load(source, targets, blueprint.folding, fresh, blueprint.weights)[0]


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
