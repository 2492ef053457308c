"""The 4-bit and 8-bit formats, against plain formulas and against bitsandbytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.kernels import block_formats
from paxml_moe.kernels.block_formats import INT8, NF4, NF4_OF_BFLOAT16, NIBBLES, BlockFormat


def matrices(seed, shape=(3, 192, 40)):
  """Columns of very different sizes, and one block of zeros."""
  random = np.random.default_rng(seed)
  values = random.standard_normal(shape) * 10.0 ** random.integers(-6, 3, shape[-1])
  values[0, :64, 0] = 0
  return values.astype(np.float32)


def round_trip(format, values, dtype='float32'):
  held = jax.jit(format.quantize)(values)
  assert (held.dtype, held.shape[-2]) == (np.uint8, format.rows(values.shape[-2]))
  return np.asarray(format.dequantize(held, values.shape[-2], dtype))


def largest_of_block(values):
  blocks = np.abs(values).reshape(len(values), -1, 64, values.shape[-1])
  return blocks.max(2).repeat(64, 1)


@pytest.mark.parametrize('seed', range(3))
def test_nf4_takes_the_nearest_of_its_levels(seed):
  values = matrices(seed)
  levels = largest_of_block(values)[..., None] * NIBBLES['nf4']
  nearest = np.abs(levels - values[..., None]).argmin(-1)[..., None]
  assert np.array_equal(round_trip(NF4, values), np.take_along_axis(levels, nearest, -1)[..., 0])


def test_bfloat16_scales_lose_nothing_of_bfloat16_values():
  values = matrices(0)
  expected = round_trip(NF4, values.astype('bfloat16'))
  assert np.array_equal(round_trip(NF4_OF_BFLOAT16, values), expected)


@pytest.mark.parametrize('seed', range(3))
def test_int8_is_off_by_at_most_half_a_step(seed):
  values = matrices(seed)
  step = largest_of_block(values) / 127 * (1 + 2**-8)  # The scale is rounded to bfloat16.
  assert (np.abs(round_trip(INT8, values) - values) <= step / 2).all()


@pytest.mark.slow
@pytest.mark.parametrize(('format', 'dtype'), [(NF4, 'float32'), (NF4_OF_BFLOAT16, 'bfloat16')])
def test_nf4_gives_the_values_of_bitsandbytes(format, dtype):
  functional = pytest.importorskip('bitsandbytes.functional')
  import torch

  values = matrices(0, (1, 2048, 1024))[0]
  weight = torch.from_numpy(values.T.copy()).to(getattr(torch, dtype))
  theirs = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type='nf4'))
  assert np.array_equal(round_trip(format, values, dtype).T, theirs.float().numpy())


def test_the_reciprocal_is_correctly_rounded():
  x = np.exp(np.random.default_rng(0).uniform(-80, 80, 100_000)).astype(np.float32)
  x[:3] = 1, 0.5, np.nextafter(np.float32(2), 0)
  assert np.array_equal(jax.jit(block_formats._reciprocal)(x), 1 / x)


@pytest.mark.parametrize(
  'format',
  [
    BlockFormat('mxfp4', 'fp4', 'float8_e8m0fnu', 32),
    BlockFormat('nvfp4', 'fp4', 'float8_e4m3fn', 16, has_column_scales=True),
    BlockFormat('int4', 'int4', 'float16', 32),
    BlockFormat('fp8', 'float8_e4m3fn', 'float32', 96),
  ],
  ids=lambda format: format.name,
)
def test_packed_codes_and_scales_unpack_to_their_product(format):
  random = np.random.default_rng(0)
  codes = random.integers(0, 16 if format.codes in NIBBLES else 127, (2, 96, 5), np.uint8)
  scales = random.uniform(0.1, 9, (2, 96 // format.block, 5)).astype(jnp.dtype(format.scales))
  of_columns = random.uniform(0.1, 9, (2, 1, 5)).astype(np.float32)
  values = NIBBLES[format.codes][codes] if format.codes in NIBBLES else codes.view(format.codes)
  factors = scales.astype(np.float32) * (of_columns if format.has_column_scales else 1)
  unpacked = format.dequantize(format.pack(codes, scales, of_columns), 96, 'float32')
  assert np.array_equal(unpacked, values.astype(np.float32) * factors.repeat(format.block, 1))
