"""Parses a config.json's `quantization_config`: the formats, and the modules that they are for."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf.settings import Settings
from paxml_moe.kernels.block_formats import FP8, INT4, MXFP4, NVFP4, BlockFormat

_COMPRESSED_FORMATS = (
  *('pack-quantized', 'float-quantized', 'naive-quantized'),
  *('nvfp4-pack-quantized', 'mxfp4-pack-quantized', 'mixed-precision'),
)
# ModelOpt's algorithms: the weights' format, and whether the activations are quantized too.
_MODELOPT = {
  'FP8': (FP8, True),
  'FP8_PER_CHANNEL_PER_TOKEN': (FP8, True),
  'NVFP4': (NVFP4, True),
  'W4A16_NVFP4': (NVFP4, False),
}
_ROUTED_EXPERTS = r'.*\.experts\..*'
_Matcher = Callable[[str], Any]


class QuantizationConfig:
  """What the config says. The tensors' own names, dtypes and shapes decide how they are read.

  Attributes:
    method: The `quant_method`. None if the model is not quantized.
    fp8_block: The rows and columns that share an fp8 scale, if the config gives them.
    int4: The format of packed integers, if the config has any.
    unapplied: What the model's publisher quantizes at run time, such as 'activations'.
  """

  def __init__(self, config: Mapping[str, Any] | None, model: Mapping[str, Any] | None) -> None:
    """`model` has the other fields of config.json."""
    self.fp8_block: tuple[int, ...] | None = None
    self.int4: BlockFormat | None = None
    self.unapplied: set[str] = set()
    self._model = model or {}
    self._rules: list[tuple[_Matcher, BlockFormat | None]] = []  # The first that matches applies.
    given = dict(config or {})
    if isinstance(given.get('quantization'), dict):  # As in ModelOpt's hf_quant_config.json.
      given |= given['quantization']
    unnamed = 'modelopt' if 'quant_algo' in given else 'unnamed' if given else None
    settings = Settings(given, {'quant_method': unnamed})
    readers = {
      'fp8': self._read_fp8,
      'mxfp4': self._read_mxfp4,
      'compressed-tensors': self._read_compressed,
      'modelopt': self._read_modelopt,
    }
    with prefixed('quantization_config:'):
      settings.require('quant_method', *readers)
      self.method: str | None = settings.get('quant_method')
      if self.method:
        readers[self.method](settings)
    if given.get('kv_cache_scheme') or given.get('kv_cache_quant_algo'):
      self.unapplied.add('cached keys and values')

  def format_for(self, names: Iterable[str]) -> BlockFormat | None:
    """The likely format of a hidden layer's matrix, whose module may have any of these names."""
    return next((format for fits, format in self._rules if any(map(fits, names))), None)

  def _read_fp8(self, settings: Settings) -> None:
    settings.require('activation_scheme', 'dynamic', 'static')
    self.unapplied.add('activations')
    self._set_fp8_block('weight_block_size', settings)
    self._leave_out(settings, _transformers_matcher, 'modules_to_not_convert', 'ignored_layers')
    if self._model.get('expert_dtype') == 'fp4':
      self._rules.append((re.compile(_ROUTED_EXPERTS).match, MXFP4))
    self._rules.append((bool, _with_block(FP8, self.fp8_block and self.fp8_block[1])))

  def _read_mxfp4(self, settings: Settings) -> None:
    self._leave_out(settings, _transformers_matcher, 'modules_to_not_convert')
    self._rules.append((re.compile(_ROUTED_EXPERTS).match, MXFP4))

  def _read_compressed(self, settings: Settings) -> None:
    settings.require('format', *_COMPRESSED_FORMATS)
    settings.require('transform_config', {})
    self._leave_out(settings, _compressed_matcher, 'ignore')
    targets = []
    for given in settings.get('config_groups', dict[str, dict]).values():
      group = Settings(given, {'targets': ['Linear']})
      group.require('format', *_COMPRESSED_FORMATS)
      if group.get('input_activations') or group.get('output_activations'):
        self.unapplied.add('activations')
      weights = group.get('weights', dict | None)
      format = weights and self._compressed_format(
        Settings(weights, {'num_bits': 8, 'type': 'int'})
      )
      targets += [(target, format) for target in group.get('targets', list[str]) if format]
    # As in compressed-tensors, a module's name wins over a pattern, and that over a class.
    for target, format in sorted(targets, key=lambda one: (one[0] == 'Linear', 're:' in one[0])):
      self._rules.append((bool if target == 'Linear' else _compressed_matcher(target), format))

  def _compressed_format(self, weights: Settings) -> BlockFormat:
    weights.require('type', 'int', 'float')
    weights.require('symmetric', True)
    weights.require('actorder', False, 'weight', 'static')
    weights.require('num_bits', *((4,) if weights.get('type') == 'int' else (4, 8)))
    if weights.get('num_bits') == 8:
      weights.require('strategy', 'tensor', 'channel', 'block')
      block = self._set_fp8_block('block_structure', weights)
      return _with_block(FP8, block and block[1])
    size = max(weights.get('group_size', int | None) or 0, 0)
    if weights.get('type') == 'float':
      weights.require('strategy', 'tensor_group', 'group')
      weights.require('group_size', NVFP4.block, MXFP4.block)
      return MXFP4 if size == MXFP4.block else NVFP4
    weights.require('strategy', 'group', 'channel')
    if self.int4 and self.int4.block != size:
      raise UserError('config_groups must have one group_size for integers, not several.')
    # The scales have the model's dtype, unless the config says otherwise.
    dtypes = weights.get('scale_dtype'), *map(self._model.get, ('dtype', 'torch_dtype'))
    scales = str(next(filter(None, dtypes), None)).removeprefix('torch.')
    scales = scales if scales in ('float16', 'float32') else INT4.scales
    self.int4 = dataclasses.replace(INT4, scales=scales, block=size)
    return self.int4

  def _read_modelopt(self, settings: Settings) -> None:
    settings.require('quant_algo', *_MODELOPT, 'MIXED_PRECISION')
    self._leave_out(settings, _glob_matcher, 'ignore', 'exclude_modules')
    is_mixed = settings.get('quant_algo') == 'MIXED_PRECISION'
    layers = (
      settings.get('quantized_layers', dict[str, dict]) if is_mixed else {'*': settings.given}
    )
    by_name: dict[BlockFormat, set[str]] = {}  # There may be an entry for every expert.
    for name, given in layers.items():
      (layer := Settings(given, {})).require('quant_algo', *_MODELOPT)
      if algorithm := layer.get('quant_algo'):
        format, has_activations = _MODELOPT[algorithm]
        self.unapplied |= {'activations'} if has_activations else set()
        by_name.setdefault(format, set()).add(name)
    for format, names in by_name.items():
      self._rules.append((functools.partial(_is_under, names) if is_mixed else bool, format))

  def _leave_out(
    self, settings: Settings, matcher: Callable[[str], _Matcher], *fields: str
  ) -> None:
    patterns = [
      pattern for name in fields for pattern in settings.get(name, list[str] | None) or ()
    ]
    self._rules += [(matcher(pattern), None) for pattern in patterns]

  def _set_fp8_block(self, field: str, settings: Settings) -> list[int] | None:
    if (shape := settings.get(field, list[int] | None)) is not None:
      if len(shape) != 2 or min(shape) < 1:
        raise UserError(f'{field} must be two sizes, not {shape}.')
      if self.fp8_block not in (None, tuple(shape)):
        raise UserError(f'config_groups must have one {field}, not several.')
      self.fp8_block = tuple(shape)
    return shape


def _with_block(format: BlockFormat, block: Any) -> BlockFormat:
  return dataclasses.replace(format, block=block or 0)


def _transformers_matcher(pattern: str) -> _Matcher:
  """The module's last names, or its first ones, in which `*` is a wildcard."""
  start = '.*'.join(re.escape(text).replace(r'\.', '.') for text in re.split(r'\.?\*', pattern))
  starts = re.compile(rf'{start}((?<=\.)|\.|$)').match
  return lambda name: name.endswith(pattern) or starts(name)


def _compressed_matcher(pattern: str) -> _Matcher:
  if not pattern.startswith('re:'):
    return pattern.__eq__
  with prefixed(f'{pattern!r} is not a regular expression:', re.error):
    return re.compile(pattern.removeprefix('re:')).match


def _glob_matcher(pattern: str) -> _Matcher:
  return re.compile(f'{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + ".*")}').match


def _is_under(modules: set[str], name: str) -> bool:
  names = name.split('.')
  return any('.'.join(names[: end + 1]) in modules for end in range(len(names)))
