"""The matmuls that keep a GPU in bfloat16 lose no more than they must."""

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe.kernels import backend, precision
from paxml_moe.kernels.verify import relative_error

LEFT, RIGHT, GRAD = np.random.default_rng(0).normal(size=(3, 2, 32, 32)).astype(np.float32)


def with_gradients(multiply, *operands):
  def run(*operands):
    y, pullback = jax.vjp(multiply, *operands)
    return y, *pullback(GRAD)

  with backend.use(backend.Backend('gpu')):
    traced = jax.jit(run).trace(*operands)
    dots = [line for line in traced.lower().as_text().splitlines() if 'dot_general' in line]
    assert len(dots) == 3 and all('xbf16>, tensor<' in dot and 'xbf16>) ->' in dot for dot in dots)
    return jax.jit(run)(*operands)


def errors(results, left, right):
  left, right = left.astype(float), right.astype(float)
  expected = left @ right, GRAD @ right.mT, left.mT @ GRAD
  return list(map(relative_error, results, expected))


def test_a_product_sums_in_float32_and_rounds_only_its_gradients():
  operands = LEFT.astype(jnp.bfloat16), RIGHT.astype(jnp.bfloat16)
  results = with_gradients(lambda *both: precision.product(jnp.matmul, *both), *operands)
  result, *gradients = errors(results, *operands)
  assert result < 1e-6 and max(gradients) < 2**-8


def precise_matmul(left, right):
  return precision.precise_matmul(left, right, jnp.bfloat16, jax.lax.Precision.HIGH)


def test_a_precise_matmul_keeps_sixteen_bits():
  assert max(errors(with_gradients(precise_matmul, LEFT, RIGHT), LEFT, RIGHT)) < 2**-16


def test_a_precise_matmul_has_a_second_derivative():
  gradient = jax.grad(lambda left: jnp.square(precise_matmul(left, RIGHT)).sum() / 2)
  with backend.use(backend.Backend('gpu')):
    _, found = jax.jvp(gradient, (LEFT,), (GRAD,))
  assert relative_error(found, GRAD.astype(float) @ RIGHT @ RIGHT.mT) < 2**-15
