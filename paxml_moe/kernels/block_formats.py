"""The 4-bit and 8-bit formats in which frozen matrices are held.

A matrix [..., I, O] becomes one array of bytes [..., rows, O], so that it is stacked, sharded and
saved like any other weight. Each column holds, from the top: the codes of its I values, a scale for
each block of them, any scale for the whole column, and padding.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# The 4-bit NormalFloat of QLoRA (Dettmers et al., 2023): quantiles of a normal distribution.
_NF4 = (
  *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
  *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
  *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
  *(0.7229568362236023, 1.0),
)
# The value of each 4-bit code.
NIBBLES = {
  'nf4': np.array(_NF4, np.float32),
  'int4': np.arange(-8, 8, dtype=np.float32),
  'fp4': np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32),
}
_ROW_UNIT = 16  # The rows are padded to a multiple of this, so that FSDP can shard them.


class Codes(NamedTuple):
  """Quantized matrices as they are published. The scales are as `BlockFormat.pack` takes them."""

  codes: Any  # uint8. A byte has the 4-bit codes of two neighbouring inputs, the first in low bits.
  scales: Any
  column_scales: Any = None


@dataclasses.dataclass(frozen=True)
class BlockFormat:
  """A weight's value is its code's, times its block's scale, times any scale of its column.

  Attributes:
    name: What users call the format.
    codes: A key of `NIBBLES`, or the name of an 8-bit dtype.
    scales: The name of the dtype of the blocks' scales.
    block: How many neighbouring inputs share a scale. Before `fitted_to`, 0 is all of them.
    has_column_scales: Whether each column also has a float32 scale.
  """

  name: str
  codes: str
  scales: str
  block: int
  has_column_scales: bool = False

  def __str__(self) -> str:
    return f'{self.name} with a {self.scales} scale for every {self.block} inputs'

  @property
  def is_published(self) -> bool:
    """Whether a checkpoint supplies the codes, as opposed to our rounding its values."""
    return self.name not in BY_NAME

  def fitted_to(self, inputs: int) -> 'BlockFormat | None':
    """The format with the largest blocks that divide both its own and `inputs`, if it has any."""
    block = math.gcd(self.block, inputs)
    return None if block % 2 else dataclasses.replace(self, block=block)

  def rows(self, inputs: int) -> int:
    return -(-sum(self._sections(inputs)) // _ROW_UNIT) * _ROW_UNIT

  def quantize(self, values: Array) -> Array:
    """Rounds `values` [..., I, O]. For `NF4` and `INT8`, all kinds of device give the same."""
    blocks = self._in_blocks(values.astype(jnp.float32))
    if (self.codes, self.scales) == (NF4_OF_BFLOAT16.codes, NF4_OF_BFLOAT16.scales):
      blocks = jax.lax.reduce_precision(blocks, exponent_bits=8, mantissa_bits=7)
    scales = jnp.abs(blocks).max(-2, keepdims=True)
    if self.is_published:
      return self._rounded_to_nearest(blocks, scales)
    if self.codes == 'nf4':
      scaled, levels = blocks * _reciprocal(scales), NIBBLES['nf4']
      codes = sum((scaled > bound).astype(jnp.uint8) for bound in (levels[1:] + levels[:-1]) / 2)
    else:
      assert (self.codes, self.scales) == (INT8.codes, INT8.scales)
      scales = jax.lax.reduce_precision(scales * (1 / 127), exponent_bits=8, mantissa_bits=7)
      codes = jnp.clip(jnp.round(blocks * _reciprocal(scales)), -127, 127).astype(jnp.int8)
      codes = codes.view(jnp.uint8)
    return self.pack(jnp.reshape(codes, values.shape), scales.squeeze(-2).astype(self.scales))

  def pack(self, codes: Any, scales: Any, column_scales: Any = None) -> Array:
    """The bytes of a matrix that is already quantized.

    Args:
      codes: [..., I, O] uint8, one for each value.
      scales: [..., I / block, O], in their own dtype or as its unsigned bits.
      column_scales: [..., 1, O] float32, if the format has them.
    """
    *outer, inputs, outputs = codes.shape
    if self.codes in NIBBLES:
      # A block's second half is in the high bits, so that unpacking interleaves nothing.
      low, high = jnp.split(self._in_blocks(codes), 2, axis=-2)
      codes = (low | high << 4).reshape(*outer, inputs // 2, outputs)
    parts = [codes, _as_bytes(scales)]
    parts += [_as_bytes(column_scales)] if self.has_column_scales else []
    padding = self.rows(inputs) - sum(self._sections(inputs))
    return jnp.concatenate([*parts, jnp.zeros((*outer, padding, outputs), jnp.uint8)], axis=-2)

  def repack(self, codes: Array, scales: Array, column_scales: Array | None = None) -> Array:
    """`pack` for `Codes`, whose 4-bit codes are [..., I / 2, O]."""
    if self.codes in NIBBLES:
      codes = jnp.stack([codes & 15, codes >> 4], -2).reshape(
        *codes.shape[:-2], -1, codes.shape[-1]
      )
    return self.pack(codes, scales, column_scales)

  def dequantize(self, held: Array, inputs: int, dtype: Any) -> Array:
    """The matrix [..., inputs, O] that `held` [..., rows, O] stands for."""
    *outer, _, outputs = held.shape
    codes, scales, of_columns, _ = jnp.split(held, np.cumsum(self._sections(inputs)), axis=-2)
    scales = _from_bytes(scales, self.scales)
    if self.has_column_scales:
      scales *= _from_bytes(of_columns, 'float32')
    # Without the barrier, XLA puts a scale together from its bytes again for each value.
    scales = jax.lax.optimization_barrier(scales)[..., None, None, :]
    codes = codes.reshape(*outer, inputs // self.block, 1, -1, outputs)
    if self.codes in NIBBLES:
      nibbles = codes >> np.array([0, 4], np.uint8)[:, None, None] & 15
      values = _looked_up(NIBBLES[self.codes], nibbles)
    else:
      values = _from_byte(codes, self.codes)
    return (values * scales).astype(dtype).reshape(*outer, inputs, outputs)

  def _rounded_to_nearest(self, blocks: Array, largest: Array) -> Array:
    """Any format's bytes for `blocks` [..., N, block, O], so that it can hold random weights."""
    levels = NIBBLES.get(self.codes)
    top = float(jnp.finfo(self.codes).max if levels is None else levels.max())
    scales, columns = jnp.maximum(largest / top, 1e-30), None
    if self.has_column_scales:
      columns = scales.max(-3, keepdims=True) / float(jnp.finfo(self.scales).max)
      scales /= columns
    if not jnp.finfo(self.scales).nmant:  # A power of two.
      scales = jnp.exp2(jnp.ceil(jnp.log2(scales)))
    scales = scales.astype(self.scales)
    steps = scales.astype(jnp.float32) * (1 if columns is None else columns)
    scaled = jnp.clip(blocks / jnp.maximum(steps, 1e-30), -top, top)
    if levels is None:
      codes = scaled.astype(self.codes).view(jnp.uint8)
    else:
      order = levels.argsort().astype(np.uint8)
      bounds = (levels[order][1:] + levels[order][:-1]) / 2
      codes = _looked_up(order, sum((scaled > bound).astype(jnp.uint8) for bound in bounds))
    codes = codes.reshape(*codes.shape[:-3], -1, codes.shape[-1])
    return self.pack(codes, scales.squeeze(-2), None if columns is None else columns.squeeze(-2))

  def _sections(self, inputs: int) -> tuple[int, int, int]:
    """The rows that the codes, the blocks' scales and the column's scale take."""
    codes = inputs // 2 if self.codes in NIBBLES else inputs
    return codes, inputs // self.block * jnp.dtype(self.scales).itemsize, 4 * self.has_column_scales

  def _in_blocks(self, matrix: Any) -> Array:
    return jnp.reshape(matrix, (*matrix.shape[:-2], -1, self.block, matrix.shape[-1]))


NF4 = BlockFormat('nf4', 'nf4', 'float32', 64)  # As bitsandbytes has it by default.
# A scale is the size of one of its block's values, so for bfloat16 values this loses nothing.
NF4_OF_BFLOAT16 = dataclasses.replace(NF4, scales='bfloat16')
INT8 = BlockFormat('int8', 'int8', 'bfloat16', 64)
BY_NAME = {'nf4': NF4, 'int8': INT8}
# The formats of published checkpoints, some of which choose their own blocks and dtypes.
FP8 = BlockFormat('fp8', 'float8_e4m3fn', 'float32', 0)
INT4 = BlockFormat('int4', 'int4', 'bfloat16', 0)
MXFP4 = BlockFormat('mxfp4', 'fp4', 'float8_e8m0fnu', 32)
NVFP4 = BlockFormat('nvfp4', 'fp4', 'float8_e4m3fn', 16, has_column_scales=True)


def _reciprocal(x: Array) -> Array:
  """1 / x for x ≥ 0, correctly rounded. A GPU's own division may be off by two in the last bit.

  A LoRA checkpoint has checksums of its base, so all devices must quantize it alike.
  """
  bits = jnp.clip(x, 1e-37, 1e37).view(jnp.int32)
  divisor = bits % 2**23 + 2**23
  quotient = (2.0**47 / divisor).astype(jnp.int32)
  # The remainder, 2⁴⁷ − divisor × quotient, is small. So int32 holds it, though its terms wrap.
  quotient += (divisor - 2 * divisor * quotient) // (2 * divisor)
  return ((252 - bits // 2**23) * 2**23 + quotient).view(jnp.float32)


def _as_bytes(numbers: Any) -> Array:
  """[..., N, O] to uint8 [..., itemsize × N, O]: all the lowest bytes first."""
  bits = jnp.asarray(numbers).view(f'uint{8 * numbers.dtype.itemsize}')
  planes = [(bits >> 8 * byte).astype(jnp.uint8) for byte in range(bits.dtype.itemsize)]
  return jnp.concatenate(planes, axis=-2)


def _from_bytes(planes: Array, dtype: str) -> Array:
  """The inverse of `_as_bytes`, in float32."""
  if (size := jnp.dtype(dtype).itemsize) == 1:
    return _from_byte(planes, dtype)
  wide = jnp.split(planes.astype(f'uint{8 * size}'), size, axis=-2)
  bits = sum(plane << 8 * byte for byte, plane in enumerate(wide))
  return jax.lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)


def _from_byte(bits: Array, dtype: str) -> Array:
  if dtype == 'int8':
    return bits.view(jnp.int8).astype(jnp.float32)
  # By a table, since most devices have no 8-bit floats.
  return _looked_up(np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype)).astype(np.float32), bits)


def _looked_up(table: np.ndarray, codes: Any) -> Array:
  return jnp.asarray(table).at[codes].get(mode='promise_in_bounds')
