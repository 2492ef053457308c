"""Reads published fp8, fp4 and int4 tensors: as float32 values, or as their codes and scales."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf.quantization_config import QuantizationConfig
from paxml_moe.hf.tensor_files import Coding, Tensor
from paxml_moe.kernels.block_formats import FP8, MXFP4, NIBBLES, NVFP4, BlockFormat, Codes
from paxml_moe.model.weight_names import Shape

_DEFAULT_FP8_BLOCK = (128, 128)
# The calibration of quantized activations, and of a quantized cache of keys and values.
_RUN_TIME_SCALES = re.compile(
  r'.*[._]((input|output|activation)_(global_scale|scale|zero_point)'
  r'|(q|k|v|kv|prob)_scale|[kv]_proj\.[kv]_bias)'
)


class Quantization(QuantizationConfig):
  """Finds a model's quantized tensors among the stored ones."""

  def __init__(
    self, config: Mapping[str, Any] | None = None, model: Mapping[str, Any] | None = None
  ) -> None:
    super().__init__(config, model)

  def dequantized(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replaces the parts of each quantized tensor, such as its codes and scales, by the tensor."""
    plain, unpacked = dict(stored), {}
    if self.unapplied:
      plain = {name: plain[name] for name in plain if not _RUN_TIME_SCALES.fullmatch(name)}
    for name, tensor in list(plain.items()):
      if tensor.shape and (parts := self._parts(name, stored)):
        unpacked[parts.name] = parts.as_tensor()
        for part in parts.names:
          plain.pop(part, None)
    if twice := unpacked.keys() & plain:
      raise UserError(f'The model has the tensor {min(twice)} both plain and quantized.')
    return plain | unpacked

  def _parts(self, name: str, stored: Mapping[str, Tensor]) -> '_Parts | None':
    """The quantized tensor whose codes are stored under this name, if there is one."""
    shape, dtype = stored[name].shape, stored[name].dtype
    stem = name.removesuffix('_packed')
    beside = [f'{name.removesuffix("weight")}scale'] if name.endswith('.weight') else []
    options = [*beside, f'{stem}_scale_inv', f'{stem}_scale']
    scales = next((one for one in options if one in stored), options[-1 if stem != name else -2])
    found = _Parts(stored, stem, name, scales, MXFP4)
    if dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2) and not name.endswith('_scale'):
      rows, columns = self._fp8_block(shape, scales, stored)
      format = dataclasses.replace(FP8, codes=dtype.name, block=columns)
      return dataclasses.replace(found, format=format, block_rows=rows)
    if dtype == np.uint8 and name.endswith('_blocks') and len(shape) > 2:
      stem = name.removesuffix('_blocks')
      return _Parts(stored, stem, name, f'{stem}_scales', MXFP4, is_transposed=True)
    if dtype in (np.int8, np.uint8) and scales in stored:
      if stored[scales].dtype == ml_dtypes.float8_e4m3fn:
        # compressed-tensors stores the reciprocal of ModelOpt's scale for the whole tensor.
        factor = f'{stem}_scale_2' if stem == name else f'{stem}_global_scale'
        return dataclasses.replace(found, format=NVFP4, factor=factor, is_divisor=stem != name)
      if stored[scales].dtype in (np.uint8, ml_dtypes.float8_e8m0fnu):
        return found
      return dataclasses.replace(found, format=BlockFormat('fp4', 'fp4', 'float32', MXFP4.block))
    if dtype == np.int32 and stem != name:
      int4 = self.int4
      if int4 and scales in stored:
        int4 = dataclasses.replace(int4, scales=stored[scales].dtype.name)
      return dataclasses.replace(found, format=int4, stated_shape=f'{stem}_shape')
    return None

  def _fp8_block(self, shape: Shape, scales: str, stored: Mapping[str, Tensor]) -> Shape:
    """The rows and columns that share a scale, where 0 is all of them."""
    blocks = [self.fp8_block] if self.fp8_block else [(0, 0), _DEFAULT_FP8_BLOCK]
    if scales.endswith('_scale'):
      blocks = [*blocks[:1], (0, 0), (1, 0)]
    given = stored[scales].shape if scales in stored else None
    fitting = (one for one in blocks if given is not None and _fits(given, shape, one))
    return next(fitting, self.fp8_block or blocks[-1])


@dataclasses.dataclass(frozen=True)
class _Parts:
  """The stored tensors that make up a quantized one [..., rows, columns].

  Attributes:
    name: The name of the whole.
    codes: The name of its codes. Those of 4 bits are packed along the columns, low bits first.
    scales: The name of its blocks' scales.
    format: The format, whose blocks run along the columns. None if it is unknown.
    block_rows: How many rows share a scale. 0 is all of them.
    factor: The name of a further scale for the whole tensor.
    is_divisor: Whether that scale divides.
    stated_shape: The name of a tensor that holds the shape.
    is_transposed: Whether the whole is [..., columns, rows]. Each block then has its own axis.
  """

  stored: Mapping[str, Tensor]
  name: str
  codes: str
  scales: str
  format: BlockFormat | None
  block_rows: int = 1
  factor: str | None = None
  is_divisor: bool = False
  stated_shape: str | None = None
  is_transposed: bool = False

  @property
  def names(self) -> list[str]:
    return [name for name in (self.codes, self.scales, self.factor, self.stated_shape) if name]

  @property
  def shape(self) -> Shape:
    codes = self.stored[self.codes]
    leading = codes.shape[: -1 - self.is_transposed]
    per_byte = 1 if self.format and self.format.codes not in NIBBLES else 2
    return *leading, math.prod(codes.shape[len(leading) :]) * codes.dtype.itemsize * per_byte

  def as_tensor(self) -> Tensor:
    """Faults are raised only on reading, since a tensor that is never loaded does no harm."""
    shape = self.shape
    shape = (*shape[:-2], *shape[:-3:-1]) if self.is_transposed else shape
    coding = Coding(self.format, self.is_transposed, self._read) if self.format else None
    by_rows: Callable[..., np.ndarray] | None = self._values if len(shape) > 2 else None
    return Tensor(shape, np.dtype('float32'), self._values, self.name, None, by_rows, coding)

  def _values(self, rows: range | None = None) -> np.ndarray:
    block = math.gcd(self.format.block if self.format else 0, self.shape[-1])
    codes, scales, factors = self._read(rows, block)
    assert self.format
    if self.format.codes in NIBBLES:
      byte = np.arange(256)
      values = NIBBLES[self.format.codes][np.stack([byte & 15, byte >> 4], -1)][codes]
    else:
      values = codes.view(self.stored[self.codes].dtype).astype(np.float32)
    scales = scales.view(np.dtype(self.format.scales)).astype(np.float32)
    values = values.reshape(*scales.shape, block)
    values *= (scales if factors is None else scales * factors)[..., None]
    values = values.reshape(*codes.shape[:-1], -1)
    return values.swapaxes(-1, -2) if self.is_transposed else values

  def _read(self, rows: range | None, block: int) -> Codes:
    """Some of the first axis of a stack of matrices, or all, with a scale for each such block."""
    if absent := [part for part in self.names if part not in self.stored]:
      raise UserError(f'The quantized tensor {self.name} lacks {absent[0]}.')
    with prefixed(f'Cannot unpack {" and ".join(self.names)}:'):
      format, shape = self._checked_format(), self.shape
    codes = self.stored[self.codes].rows(rows)
    leading = codes.shape[: len(shape) - 1]
    scales = self._spread(self.scales, rows, leading, (self.block_rows, format.block))
    scales = scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales
    scales = scales.astype(format.scales, copy=False)
    if block != format.block:
      scales = scales[..., np.arange(0, shape[-1], block) // (format.block or shape[-1])]
    factors: Any = None
    if self.factor:
      factors = self._spread(self.factor, rows, leading, (0, 0)).astype(np.float32)
      factors = 1 / factors if self.is_divisor else factors
    bits = scales.view(f'uint{8 * scales.itemsize}')
    return Codes(codes.reshape(*leading, -1).view(np.uint8), bits, factors)

  def _spread(self, name: str, rows: range | None, leading: Shape, block: Shape) -> np.ndarray:
    """The scales `name` of such blocks, with a row for each row of the codes."""
    tensor, grid = self.stored[name], _grid(self.shape, block)
    if math.prod(tensor.shape) == 1:
      return np.broadcast_to(tensor.fetch().reshape(()), (*leading, 1))
    scales = tensor.rows(rows).reshape(*leading[:-1], *grid[-2:])
    if block[0] == 1:
      return scales
    return scales[..., np.arange(leading[-1]) // (block[0] or leading[-1]), :]

  def _checked_format(self) -> BlockFormat:
    if self.format is None:
      raise UserError('the config has no quantization_config that says how many bits they have.')
    if len(shape := self.shape) < 2:
      raise UserError('it is not a matrix.')
    if self.stated_shape and (stated := self.stored[self.stated_shape].fetch().tolist()) != [
      *shape
    ]:
      raise UserError(f'4-bit codes make {list(shape)}, not the stated {stated}.')
    for name, block in (self.scales, (self.block_rows, self.format.block)), (self.factor, (0, 0)):
      if name and not _fits(given := self.stored[name].shape, shape, block):
        sizes = [step or size for step, size in zip(block, shape[-2:], strict=True)]
        raise UserError(
          f'the scales have shape {list(given)}, but blocks of {sizes} in {list(shape)} need '
          f'{list(_grid(shape, block))}.'
        )
    return self.format


def _grid(shape: Shape, block: Shape) -> Shape:
  """How many blocks there are along each axis. The last may be smaller than the others."""
  steps = zip(shape[-2:], block, strict=False)
  return *shape[:-2], *(-(-size // step) if step else 1 for size, step in steps)


def _fits(scales: Shape, shape: Shape, block: Shape) -> bool:
  """Scales for whole rows or matrices may lack their last axes, and one may serve all matrices."""
  grid = _grid(shape, block)
  if block == (0, 0) and math.prod(scales) == 1:
    return True
  return grid == (scales if block[1] else scales + (1,) * (len(grid) - len(scales)))
