"""Reads and writes RoPE config fields: `rope_parameters`, or `rope_theta` and `rope_scaling`."""

from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import UserError, prefixed
from paxml_moe.experiments import rope_settings
from paxml_moe.hf.settings import Settings

_ORIGINAL_LENGTH, _SHARE = 'original_max_position_embeddings', 'partial_rotary_factor'
_MULTIMODAL = ('mrope_section', 'mrope_interleaved')


def given_parameters(config: Settings) -> tuple[str, dict[str, Any]]:
  """The name and value of the older field `rope_scaling` if set, or else of `rope_parameters`."""
  old, new = (config.get(name, dict | None) for name in ('rope_scaling', 'rope_parameters'))
  return ('rope_scaling', old) if old else ('rope_parameters', new or {})


def read(config: Settings, partial: bool) -> dict[str, Any]:
  """Reads the RoPE of a model that has only one. Some of its settings may be top-level fields."""
  field, given = given_parameters(config)
  given = {name: config.get(name) for name in ('rope_theta', _SHARE)} | given
  if length := config.get(_ORIGINAL_LENGTH, int | None):
    given[_ORIGINAL_LENGTH] = length
  return parse(field, given, config, partial=partial)


def parse(
  field: str, parameters: Mapping[str, Any], config: Settings, prefix: str = '', *, partial: bool
) -> dict[str, Any]:
  """Converts the RoPE dict in `field` to the knobs `{prefix}ROPE_THETA` and `{prefix}ROPE_SCALING`.

  With `partial`, it may rotate only a share of a head's channels, which is returned as ROPE_SHARE.
  """
  settings = Settings(parameters, {})
  longest = config.size('max_position_embeddings')
  with prefixed(f'{field}:'):
    old_kind = settings.get('type', str | None)
    kind = settings.get('rope_type', str | None) or old_kind or 'default'
    theta = settings.get('rope_theta', float)
    share = 1.0 if kind == 'proportional' else settings.get(_SHARE, float | None)
    length = settings.size(_ORIGINAL_LENGTH, longest)
    for name in _MULTIMODAL:
      settings.get(name)  # For text, multimodal RoPE is ordinary RoPE, so its fields are ignored.
    scaling = {name: value for name, value in settings.unread.items() if value is not None}
    if kind in ('llama3', 'yarn'):
      scaling[_ORIGINAL_LENGTH] = length
    if kind == 'yarn':
      scaling.setdefault('factor', longest / length)
    rope_settings.rope(theta, {'rope_type': kind, **scaling})
  scaled = None if kind == 'default' else {'rope_type': kind, **scaling}
  values = {f'{prefix}ROPE_THETA': theta, f'{prefix}ROPE_SCALING': scaled}
  if not partial and share not in (None, 1):
    raise UserError(f'{_SHARE}={share} is not implemented, only 1.')
  return values | {'ROPE_SHARE': 1.0 if share is None else share} if partial else values


def write(scaling: Mapping[str, Any] | None) -> dict[str, Any] | None:
  """ROPE_SCALING as `rope_scaling`, with the defaults that serving engines do not fill in."""
  if scaling is None:
    return None
  fields = {name: value for name, value in scaling.items() if value is not None}
  fields.setdefault('rope_type', fields.pop('type', 'default'))
  if fields['rope_type'] == 'yarn':
    return {'beta_fast': 32.0, 'beta_slow': 1.0} | fields
  return fields


def write_parameters(experiment: Any, prefix: str = '') -> dict[str, Any]:
  """A `rope_parameters` dict for the knobs `{prefix}ROPE_THETA` and `{prefix}ROPE_SCALING`."""
  scaling = write(getattr(experiment, f'{prefix}ROPE_SCALING')) or {'rope_type': 'default'}
  return scaling | {'rope_theta': getattr(experiment, f'{prefix}ROPE_THETA')}


def other_spellings(fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
  """Restates the RoPE settings in `fields` with the keys that the base config `source` uses."""
  scaling, share = fields['rope_scaling'] or {'rope_type': 'default'}, fields.get(_SHARE, 1.0)
  derived = {'type': scaling['rope_type'], 'rope_theta': fields['rope_theta'], _SHARE: share}

  def like(theirs: Mapping[str, Any]) -> dict[str, Any]:
    values = derived | {name: theirs.get(name) for name in _MULTIMODAL}
    sections = theirs.get('mrope_section')
    if sections and 2 * sum(sections) != int(fields.get('head_dim', 0) * share):
      # Drop `mrope_section`: its entries must sum to half the number of channels that RoPE rotates.
      values = derived
    return {name: values[name] for name in theirs if name in values} | scaling

  old, new = source.get('rope_scaling'), source.get('rope_parameters')
  spellings = {_SHARE: share, _ORIGINAL_LENGTH: scaling.get(_ORIGINAL_LENGTH)}
  if old:
    spellings['rope_scaling'] = like(old)
  if new:
    spellings['rope_parameters'] = like(new) | {'rope_theta': fields['rope_theta']}
  return spellings
