"""Matmuls in 8 bits, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.kernels import backend, dense, quantization
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.choice import ExpertsSpec
from paxml_moe.kernels.expert_mlp.unfused.matmul import grouped_matmul
from paxml_moe.sharding import Stored
from tests import tiny
from tests.l2_error import relative_error

LARGEST = {'int8': 127, 'float8_e4m3fn': 448}
each_dtype = pytest.mark.parametrize('dtype', quantization.MATMUL_DTYPES)


def rounded(x, dtype, axis):
  """With one scale for all the numbers along `axis`."""
  scale = np.abs(x).max(axis, keepdims=True) / np.float32(LARGEST[dtype])
  steps = np.round(x / scale) if dtype == 'int8' else (x / scale).astype(jnp.dtype(dtype))
  return steps.astype(float) * scale


def draw(*shapes):
  """Rows and columns differ a hundredfold in size, so that a misplaced scale shows."""
  random = np.random.default_rng(0)

  def one(shape):
    sizes = 10 ** random.uniform(-1, 1, (*shape[:-1], 1)) * 10 ** random.uniform(-1, 1, shape[-1])
    return (random.standard_normal(shape) * sizes).astype(np.float32)

  return map(one, shapes)


@each_dtype
def test_all_three_matmuls_of_a_projection_round_both_operands(dtype):
  x, weight, grad = draw((2, 12, 16), (16, 24), (2, 12, 24))

  def project(x, weight):
    stored = Stored.of(weight, ('embed', 'mlp'))
    return dense.project('bti,io->bto', x, stored, weight, dtype)

  y, pullback = jax.vjp(project, x, weight)
  expected = (
    rounded(x, dtype, 2) @ rounded(weight, dtype, 0),
    rounded(grad, dtype, 2) @ rounded(weight, dtype, 1).T,
    np.einsum('bti,bto->io', rounded(x, dtype, (0, 1)), rounded(grad, dtype, (0, 1))),
  )
  for got, wanted in zip((y, *pullback(grad)), expected, strict=True):
    assert relative_error(got, wanted) < 1e-5
  assert relative_error(y, x @ weight) > 1e-3


@each_dtype
@pytest.mark.parametrize(
  'target',
  [Backend('cpu'), Backend('gpu', 'cpu'), Backend('tpu', interpret=True)],
  ids=['cpu', 'plain', 'pallas'],
)
def test_all_three_grouped_matmuls_round_both_operands(target, dtype):
  ids = np.random.default_rng(0).choice([0, 0, 2, 3], 50)
  x, weights, grad = draw((50, 128), (4, 128, 256), (50, 256))
  kernels = ExpertsSpec('float32', 128, 256, 32, matmul_dtype=dtype).implementation(target).code
  plan = kernels.plan(jnp.asarray(ids[:, None]), 4, 200)

  @jax.jit
  def run(x, weights, grad):
    def multiply(rows, weights):
      return grouped_matmul(kernels, [rows], [[weights]], plan, (256,), False)[0]

    def sort(tokens):
      return jnp.pad(tokens, [(0, 1), (0, 0)])[plan.token_of_row]

    y, pullback = jax.vjp(multiply, sort(x), weights)
    x_grad, weight_grad = pullback(sort(grad))
    return y[plan.row_of_slot[0]], layout.flatten(x_grad, 128)[plan.row_of_slot[0]], weight_grad

  expected = (
    np.einsum('ni,nio->no', rounded(x, dtype, 1), rounded(weights, dtype, 1)[ids]),
    np.einsum('no,nio->ni', rounded(grad, dtype, 1), rounded(weights, dtype, 2)[ids]),
    np.einsum('ng,ni,no->gio', np.eye(4)[ids], rounded(x, dtype, 0), rounded(grad, dtype, 0)),
  )
  # An accelerator's kernel gives its sums in bfloat16.
  tolerance = 1e-5 if target.name == 'cpu' else 2**-9
  with backend.use(target):
    found = run(x, weights, grad)
  for got, wanted in zip(found, expected, strict=True):
    assert relative_error(got, wanted) < tolerance
  assert relative_error(expected[0], np.einsum('ni,nio->no', x, weights[ids])) > 2**-7


@each_dtype
def test_zeros_stay_zeros_and_a_nan_is_not_hidden(dtype):
  x = jnp.zeros((2, 4)).at[1, 2].set(jnp.nan)
  y = quantization.Quantizer(dtype, False).einsum(jnp.einsum, 'ni,io->no', x, jnp.ones((4, 3)))
  np.testing.assert_array_equal(y, [[0] * 3, [np.nan] * 3])


def test_a_sum_that_could_overflow_32_bits_is_refused():
  rounding, ones = quantization.Quantizer('int8', False), jnp.ones((133_145, 1))
  assert rounding.einsum(jnp.einsum, 'ni,no->io', ones[1:], ones[1:]) == pytest.approx(133_144)
  with pytest.raises(UserError, match='can sum 133,144 products'):
    rounding.einsum(jnp.einsum, 'ni,no->io', ones, ones)


@pytest.mark.parametrize(
  ('topology', 'dtype', 'has_it'),
  [
    ('a100-8', 'float8_e4m3fn', False),
    ('a100-8', 'int8', True),
    ('v5p-16', 'float8_e4m3fn', False),
    ('v5p-16', 'int8', True),
    ('tpu7x-8', 'float8_e4m3fn', True),
  ],
)
def test_a_chip_gets_the_dtype_or_the_log_says_why_not(topology, dtype, has_it):
  settings = {'MATMUL_DTYPE': dtype, 'FPROP_DTYPE': 'bfloat16', 'MAX_SEQ_LEN': 128}
  sizes = {'MODEL_DIMS': 128, 'EXPERT_DIMS': 128, 'NUM_HEADS': 1, 'NUM_KV_HEADS': 1}
  mesh = {'TOPOLOGY': topology, 'ICI_MESH_SHAPE': {'fsdp': 4, 'expert': 2}}
  plain = {'PLAIN_KERNELS': ['attention', 'experts']} if topology == 'a100-8' else {}
  program = tiny.abstract_program_of(**settings, **sizes, **mesh, **plain)
  said = [str(impl) for impl in program.implementations if impl.kernel != 'attention']
  words = f'operands quantized to {dtype}' if has_it else f'has no faster {dtype} matmuls'
  assert len(said) == 2 and all(words in line for line in said)
  narrow = 'xi8>' if dtype == 'int8' else 'xf8E4M3FN>'
  matmuls = [line for line in program.lower().as_text().splitlines() if 'dot_general' in line]
  assert any(line.count(narrow) == 2 for line in matmuls) == has_it
