"""LORA_FROM for a job folder: what another LoRA run has trained, fitted to this run's adapters."""

import ast
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.model import loading
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import random_weights
from paxml_moe.model.model import Weights
from paxml_moe.sharding import ops
from paxml_moe.utils.formatting import first_few

_MTP = 'mtp_'


def load(
  checkpoint: Checkpoint, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]
) -> Weights:
  """All adapters, and those multi-token-prediction layers that both runs have.

  A token's trained row goes to the same token. The rows of further tokens start unchanged.
  """
  _check_alpha(checkpoint, blueprint)
  stored = SavedArrays(checkpoint, 'weights', blueprint).shapes
  ours = {one.b: one.rows for one in blueprint.adapters.values() if one.rows}
  theirs = {path: _trained_ids(checkpoint, path) for path in ours if path in stored}
  if lost := sorted(
    {token for path in theirs for token in theirs[path] if token not in ours[path]}
  ):
    raise UserError(
      f'{checkpoint.path} has trained the rows of the tokens {first_few([*map(str, lost)])}, which '
      'LORA_TOKENS lacks. Add them, or leave LORA_TOKENS unset.'
    )
  fresh = {path: shardings[path] for path in ours.keys() - theirs.keys()}
  specs = {path: blueprint.weights[path] for path in blueprint.adapter_paths if path not in fresh}
  for path, ids in theirs.items():
    specs[path] = dataclasses.replace(specs[path], shape=(len(ids), *specs[path].shape[1:]))
  for path, spec in blueprint.weights.items():
    if path.startswith(blueprint.mtp_prefixes) and stored.keys() >= {*blueprint.layer_names(path)}:
      specs[path] = spec
  wanted = dataclasses.replace(blueprint, weights=specs)
  saved = SavedArrays(checkpoint, 'weights', wanted)
  # The checkpoint may hold its base too, and prediction layers that this model lacks.
  needed, base = (
    wanted.folding.shapes_by_name(wanted.shapes),
    blueprint.without(blueprint.adapter_paths),
  )
  spare = {*base.names, *(name for name in saved.shapes if name.startswith(_MTP))} - needed.keys()
  saved.shapes = {name: shape for name, shape in saved.shapes.items() if name not in spare}
  _check_shapes(checkpoint, saved.shapes, needed)
  weights = loading.load_weights(saved, wanted, shardings) | random_weights(blueprint, fresh, 0)
  for path, ids in theirs.items():
    move = functools.partial(_moved_rows, ids, ours[path])
    weights[path] = ops.compute_onto(move, shardings[path], weights[path])
  return weights


def _trained_ids(checkpoint: Checkpoint, path: str) -> tuple[int, ...]:
  """The tokens of the rows in an array such as 'head.lora.delta'."""
  field = f'.{path.partition(".")[0]}_tpl.lora_tpl.ids'
  (text,) = (text for name, text in checkpoint.record.model.items() if name.endswith(field))
  return tuple(ast.literal_eval(text))


def _moved_rows(theirs: Sequence[int], ours: Sequence[int], rows: jax.Array) -> jax.Array:
  """Rows [len(theirs), D] in the order of `ours`, with zeros for the other tokens."""
  places = {token: place for place, token in enumerate(theirs)}
  return jnp.pad(rows, ((0, 1), (0, 0)))[np.array([places.get(token, len(rows)) for token in ours])]


def _check_alpha(checkpoint: Checkpoint, blueprint: Blueprint) -> None:
  settings = checkpoint.record.model.items()
  theirs = {float(text) for path, text in settings if path.endswith('.lora_tpl.alpha')}
  factored = (one for one in blueprint.adapters.values() if one.a)
  for ours in {one.scale * blueprint.weights[one.a].shape[-1] for one in factored if one.a}:
    if theirs and not any(math.isclose(ours, alpha) for alpha in theirs):
      raise UserError(f'The adapters of {checkpoint.path} need LORA_ALPHA={min(theirs):g}.')


def _check_shapes(
  checkpoint: Checkpoint, theirs: Mapping[str, object], ours: Mapping[str, object]
) -> None:
  if not (misfits := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]):
    return
  settings = checkpoint.record.settings
  if 'LORA_TARGETS' not in settings:
    raise UserError(f'{checkpoint.path} holds no adapters. To start from it, set INIT_FROM.')
  trained = ', '.join(
    f'{knob}={settings[knob]}'
    for knob in ('LORA_RANK', 'LORA_TARGETS', 'LORA_TOKENS')
    if knob in settings
  )
  raise UserError(
    f"The adapters of {checkpoint.path} differ from this run's in {first_few(misfits)}. They were "
    f'trained with {trained}. For a higher rank or more targets, export them with --adapter, and '
    'set LORA_FROM to that folder.'
  )
