"""Turns MUP_BASE_DIMS into the base model that muP compares an experiment's model with."""

import logging
from typing import Any

import fiddle as fdl

from paxml_moe.base_layer import template_tree
from paxml_moe.config import knobs
from paxml_moe.errors import UserError, prefixed
from paxml_moe.model.mup import MuP

_log = logging.getLogger(__name__)
_WIDTHS = ('HIDDEN_DIMS', 'EXPERT_DIMS', 'NUM_HEADS')


def with_mup(experiment: Any, model: fdl.Config[Any]) -> fdl.Config[Any]:
  """The experiment's `model` under muP."""
  if experiment.LORA_RANK or experiment.LORA_FROM:
    raise UserError('MUP_BASE_DIMS scales weights that LoRA keeps frozen. Choose one.')
  given = experiment.MUP_BASE_DIMS
  widths = given if isinstance(given, dict) else {'MODEL_DIMS': given}
  with prefixed('MUP_BASE_DIMS:'):
    cls = knobs.with_values(type(experiment), widths | {'MUP_BASE_DIMS': None}, 'MUP_BASE_DIMS')
  base: Any = cls(experiment._count_devices)
  base.conventions, base.model_only = experiment.conventions, experiment.model_only
  if base.INIT_STD != experiment.INIT_STD:
    raise UserError("Under MUP_BASE_DIMS, INIT_STD is the base model's. It may not follow a width.")
  mup = fdl.Config(MuP, base_dims=base.MODEL_DIMS)
  if isinstance(given, dict):
    with prefixed('The base model of MUP_BASE_DIMS:'):
      mup.base_tpl = base.model()
    if unread := sorted(widths.keys() - base._knobs_read):
      raise UserError(f'MUP_BASE_DIMS names {unread[0]}, which has no effect on the model.')
    _scale_attention(model, mup.base_tpl)
  elif given != experiment.MODEL_DIMS:
    _warn_of_fixed_widths(experiment)
  return fdl.copy_with(model, mup=mup)


def _scale_attention(model: fdl.Config[Any], base: fdl.Config[Any]) -> None:
  """Makes attention's logits fall as 1 / head width, since training aligns queries with keys."""
  ours, theirs = _attention_layers(model), _attention_layers(base)
  if len(ours) != len(theirs):
    raise UserError('MUP_BASE_DIMS may change only widths, but it changes the layers.')
  for (layer, dims), (base_layer, base_dims) in zip(ours, theirs, strict=True):
    if dims != base_dims:
      scale = base_layer.core_tpl.scale or base_dims**-0.5
      layer.core_tpl.scale = scale * base_dims / dims


def _attention_layers(model: fdl.Config[Any]) -> list[tuple[Any, int]]:
  """Each template that has an attention core, with the width of its query heads."""
  found = []
  for tpl in template_tree.walk(model):
    fields = fdl.ordered_arguments(tpl) if isinstance(tpl, fdl.Buildable) else {}
    if 'core_tpl' in fields:
      parts = ('head_dims', 'unrotated_dims', 'rotated_dims')
      found.append((tpl, sum(fields.get(name, 0) for name in parts)))
  return found


def _warn_of_fixed_widths(experiment: Any) -> None:
  """Warns of the widths that an override of MODEL_DIMS has left as they were."""
  parents = type(experiment).__mro__

  def depth(name: str) -> int:
    return next(index for index, parent in enumerate(parents) if name in vars(parent))

  fixed = [
    name
    for name in _WIDTHS
    if name in experiment._knobs_read
    and depth(name) > depth('MODEL_DIMS')
    and not isinstance(getattr(type(experiment), name), property)
  ]
  if fixed:
    _log.warning(
      'MUP_BASE_DIMS=%d takes every width to grow with MODEL_DIMS, which was changed without %s. '
      'If some widths are those of the base model, name the ones that differ instead, as in '
      '--fdl.MUP_BASE_DIMS="{MODEL_DIMS: %d}".',
      *(experiment.MUP_BASE_DIMS, ' and '.join(fixed), experiment.MUP_BASE_DIMS),
    )
