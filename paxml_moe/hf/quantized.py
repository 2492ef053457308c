"""Dequantizes published fp8, fp4 and int4 tensors to float32."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf.settings import Settings
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.model.weight_names import Shape

_FP4_BLOCK = 32


class Quantization:
  """Finds and dequantizes a model's quantized tensors, as its `quantization_config` describes."""

  def __init__(self, config: Mapping[str, Any] | None = None) -> None:
    settings = Settings(config or {}, {'quant_method': 'unnamed' if config else None})
    with prefixed('quantization_config:'):
      settings.require('quant_method', 'fp8', 'mxfp4', 'compressed-tensors')
      settings.require('activation_scheme', 'dynamic')
      # The rows and columns that share an fp8 scale.
      self._block_shape = shape = settings.get('weight_block_size', list[int] | None)
      if shape is not None and (len(shape) != 2 or min(shape) < 1):
        raise UserError(f'weight_block_size must be two sizes, not {shape}.')
      self._is_int4 = settings.get('quant_method') == 'compressed-tensors'
      self._group_size = _int4_group_size(settings) if self._is_int4 else None

  def dequantized(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replaces the parts of each quantized tensor, such as its codes and scales, by the tensor."""
    plain, unpacked = dict(stored), {}

    def replace(name: str, shape: Shape, unpack: Callable[..., np.ndarray], *parts: str) -> None:
      def fetch() -> np.ndarray:
        if absent := [part for part in parts if part not in stored]:
          raise UserError(f'The quantized tensor {name} lacks {absent[0]}.')
        with prefixed(f'Cannot unpack {" and ".join(parts)}:'):
          return unpack(*(stored[part].fetch() for part in parts))

      unpacked[name] = Tensor(shape, np.dtype(np.float32), fetch, name)
      for part in parts:
        plain.pop(part, None)

    for name, (shape, dtype, *_) in stored.items():
      if not shape:
        continue
      beside = f'{name.removesuffix("weight")}scale'
      scales = beside if name.endswith('.weight') and beside in stored else f'{name}_scale_inv'
      if dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
        replace(name, shape, self._from_fp8, name, scales)
      elif dtype in (np.int8, np.uint8) and scales in stored:
        replace(name, (*shape[:-1], 2 * shape[-1]), _from_fp4, name, scales)
      elif dtype == np.uint8 and name.endswith('_blocks') and len(shape) > 2:
        stem, (*stacked, outputs, blocks, pairs) = name.removesuffix('_blocks'), shape
        replace(stem, (*stacked, 2 * blocks * pairs, outputs), _from_mxfp4, name, f'{stem}_scales')
      elif dtype == np.int32 and name.endswith('_packed'):
        stem, shape = name.removesuffix('_packed'), (*shape[:-1], 8 * shape[-1])
        replace(stem, shape, self._from_int4, name, f'{stem}_scale', f'{stem}_shape')
    if twice := unpacked.keys() & plain:
      raise UserError(f'The model has the tensor {min(twice)} both plain and quantized.')
    return plain | unpacked

  def _from_fp8(self, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    values = codes.astype(np.float32)
    if self._block_shape is None and scales.size == 1:
      return values * _as_float(scales).reshape(())
    return _scaled(values, scales, self._block_shape or (128, 128))

  def _from_int4(self, codes: np.ndarray, scales: np.ndarray, shape: np.ndarray) -> np.ndarray:
    if not self._is_int4:
      raise UserError('the config has no quantization_config that says how many bits they have.')
    values = _nibbles(codes, np.arange(-8, 8))
    if values.shape != tuple(shape):
      raise UserError(f'4-bit codes make {list(values.shape)}, not the stated {shape.tolist()}.')
    return _scaled(values, scales, (1, self._group_size or values.shape[-1]))


def _from_fp4(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
  meanings = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn)
  return _scaled(_nibbles(codes, meanings), scales, (1, _FP4_BLOCK))


def _from_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
  """Dequantizes MXFP4 bytes [..., outputs, blocks, 16] to float32 [..., inputs, outputs]."""
  return _from_fp4(blocks.reshape(*blocks.shape[:-2], -1), scales).swapaxes(-1, -2)


def _nibbles(codes: np.ndarray, meanings: np.ndarray) -> np.ndarray:
  """Unpacks 4-bit codes along the last axis, low bits first, and looks them up in `meanings`."""
  byte = np.arange(256)
  pairs = meanings.astype(np.float32)[np.stack([byte & 15, byte >> 4], -1)]
  return pairs[codes.view(np.uint8)].reshape(*codes.shape[:-1], -1)


def _as_float(scales: np.ndarray) -> np.ndarray:
  """Converts scales to float32. uint8 scales are E8M0 exponents."""
  is_exponent = scales.dtype == np.uint8
  return (scales.view(ml_dtypes.float8_e8m0fnu) if is_exponent else scales).astype(np.float32)


def _scaled(values: np.ndarray, scales: np.ndarray, block: Shape) -> np.ndarray:
  """Multiplies each block of values [..., rows, columns] by its scale, in place.

  The last block along an axis may be smaller than the others.
  """
  shape = values.shape
  blocks = (*[1] * (len(shape) - 2), *block)[-len(shape) :]
  expected = tuple(-(-size // step) for size, step in zip(shape, blocks, strict=True))
  if scales.shape != expected:
    raise UserError(
      f'the scales have shape {list(scales.shape)}, but blocks of {list(blocks[-2:])} in '
      f'{list(shape)} need {list(expected)}.'
    )
  # Scale one matrix at a time, to bound memory when a tensor holds all the experts.
  for index in np.ndindex(shape[:-2]):
    values[index] *= functools.reduce(
      lambda x, axis: x.take(np.arange(shape[axis]) // blocks[axis], axis),
      range(-min(len(shape), 2), 0),
      _as_float(scales[index]),
    )
  return values


def _int4_group_size(settings: Settings) -> int | None:
  """How many input channels share an int4 scale. None is all of them."""
  settings.require('format', 'pack-quantized')
  settings.require('transform_config', {})
  sizes = set()
  for group in settings.get('config_groups', dict[str, dict]).values():
    for name in ('input_activations', 'output_activations'):
      Settings(group, {}).require(name, None)
    weights = Settings(Settings(group, {}).get('weights', dict), {'num_bits': 8})
    weights.require('num_bits', 4)
    weights.require('type', 'int')
    weights.require('symmetric', True)
    weights.require('strategy', 'group', 'channel')
    weights.require('actorder', False, 'weight', 'static')
    size = weights.get('group_size', int | None)
    sizes.add(size if size and size > 0 else None)
  if len(sizes) != 1:
    raise UserError(f'config_groups must have one group_size, not {len(sizes)}.')
  return sizes.pop()
