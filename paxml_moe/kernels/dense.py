"""Tokens times a weight."""

import math

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.kernels import backend
from paxml_moe.sharding import Axes


def project(x: jax.Array, kernel: jax.Array, out: Axes) -> jax.Array:
  """x [B, T, *inputs] times kernel [*inputs, *outputs], with the logical axes `out`."""
  inputs, outputs = x.shape[2:], kernel.shape[x.ndim - 2 :]
  if backend.current().name == 'cpu' and jax.sharding.get_abstract_mesh().size <= 1:
    # XLA's CPU back end is a third faster on plain matrices, which only a lone device can make.
    fan_in = math.prod(inputs)
    return _matmul(x.reshape(-1, fan_in), kernel.reshape(fan_in, -1)).reshape(
      *x.shape[:2], *outputs
    )
  source, target = 'ijk'[: len(inputs)], 'mno'[: len(outputs)]
  return sharding.einsum(f'bt{source},{source}{target}->bt{target}', x, kernel, out=out)


@jax.custom_vjp
def _matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
  return x @ kernel


def _backward(saved: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
  x, kernel = saved
  # A dot that contracts its left operand's first axis runs at half speed, so x is really turned.
  return d_y @ kernel.T, jnp.matmul(jax.lax.optimization_barrier(x.T), d_y)


_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
