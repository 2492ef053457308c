"""RoPE's fields, in both of the spellings that configs have."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paxml_moe.errors import UserError, prefixed
from paxml_moe.experiments import rope_settings
from paxml_moe.hf.settings import Settings

_ORIGINAL_LENGTH = 'original_max_position_embeddings'


class RopeFields(NamedTuple):
  theta: float
  scaling: dict[str, Any] | None  # As ROPE_SCALING.
  share: float  # The share of a head's channels that are rotated.

  def whole_heads(self) -> tuple[float, dict[str, Any] | None]:
    """Theta and scaling, for a family that has no partial RoPE."""
    if self.share != 1:
      raise UserError(f'partial_rotary_factor={self.share} is not implemented, only 1.')
    return self.theta, self.scaling


def read(config: Settings) -> RopeFields:
  """Reads `rope_parameters`, or else the older `rope_theta` and `rope_scaling`."""
  old, new = (config.get(name, dict | None) for name in ('rope_scaling', 'rope_parameters'))
  beside = {name: config.get(name) for name in ('rope_theta', 'partial_rotary_factor')}
  parameters = beside | (old or new or {})
  if length := config.get(_ORIGINAL_LENGTH, int | None):
    parameters[_ORIGINAL_LENGTH] = length
  return parse('rope_scaling' if old else 'rope_parameters', parameters, config)


def parse(field: str, parameters: Mapping[str, Any], config: Settings) -> RopeFields:
  """Reads one dict of the kind that `rope_parameters` holds."""
  settings = Settings(parameters, {})
  longest = config.size('max_position_embeddings')
  with prefixed(f'{field}:'):
    old_kind = settings.get('type', str | None)
    kind = settings.get('rope_type', str | None) or old_kind or 'default'
    theta = settings.get('rope_theta', float)
    share = 1.0 if kind == 'proportional' else settings.get('partial_rotary_factor', float | None)
    length = settings.size(_ORIGINAL_LENGTH, longest)
    for name in ('mrope_section', 'mrope_interleaved'):
      settings.get(name)  # Text has the same position on every axis, however they share channels.
    scaling = {name: value for name, value in settings.unread.items() if value is not None}
    if kind in ('llama3', 'yarn'):
      scaling[_ORIGINAL_LENGTH] = length
    if kind == 'yarn':
      scaling.setdefault('factor', longest / length)
    rope_settings.rope(theta, {'rope_type': kind, **scaling})
  scaled = None if kind == 'default' else {'rope_type': kind, **scaling}
  return RopeFields(theta, scaled, 1.0 if share is None else share)
