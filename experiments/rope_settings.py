"""Turns RoPE settings, as published configs spell them, into a template."""

from collections.abc import Mapping
from typing import Any

import fiddle as fdl

from paxml_moe.errors import UserError, check_choice, prefixed
from paxml_moe.layers.attention.rope import (
  BandedScaling,
  Rope,
  RopeScaling,
  YarnScaling,
  yarn_magnitude,
)


def rope(theta: float, scaling: Mapping[str, Any] | None) -> fdl.Config[Rope]:
  """A RoPE template. `scaling` is a `rope_scaling` dict, in which an unused key is an error."""
  config = fdl.Config(Rope, theta=theta)
  settings = {key: value for key, value in (scaling or {}).items() if value is not None}
  kind = settings.pop('rope_type', settings.pop('type', 'default'))
  check_choice('RoPE scaling type', kind, ('default', 'linear', 'llama3', 'yarn', 'proportional'))
  for name, value in settings.items():
    if not isinstance(value, int | float) or value < 0 or (name == 'factor' and not value):
      raise UserError(f'The {name} of RoPE scaling must be a positive number, not {value!r}.')
  with prefixed(f'RoPE scaling of type {kind} needs the setting', KeyError):
    if kind == 'linear':
      config.scaling = fdl.Config(RopeScaling, factor=settings.pop('factor'))
    elif kind == 'llama3':
      config.scaling = fdl.Config(
        BandedScaling,
        factor=settings.pop('factor'),
        original_length=settings.pop('original_max_position_embeddings'),
        low_turns=settings.pop('low_freq_factor'),
        high_turns=settings.pop('high_freq_factor'),
      )
    elif kind == 'yarn':
      config.scaling, config.magnitude = _yarn(settings)
    elif kind == 'proportional':
      config.moving_share = settings.pop('partial_rotary_factor', 1.0)
      if 'factor' in settings:
        config.scaling = fdl.Config(RopeScaling, factor=settings.pop('factor'))
  if settings:
    raise UserError(f'RoPE scaling of type {kind} has no setting {", ".join(settings)}.')
  return config


def _yarn(settings: dict[str, Any]) -> tuple[fdl.Config[YarnScaling], float]:
  factor = settings.pop('factor')
  scaling = fdl.Config(
    YarnScaling,
    factor=factor,
    original_length=settings.pop('original_max_position_embeddings'),
    low_turns=settings.pop('beta_slow', 0) or 1.0,
    high_turns=settings.pop('beta_fast', 0) or 32.0,
    round_bounds=settings.pop('truncate', True),
  )
  rotated, all_dims = settings.pop('mscale', 0), settings.pop('mscale_all_dim', 0)
  if rotated and all_dims:
    magnitude = yarn_magnitude(factor, rotated) / yarn_magnitude(factor, all_dims)
  else:
    magnitude = yarn_magnitude(factor)
  return scaling, settings.pop('attention_factor', magnitude)
