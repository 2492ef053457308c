"""The expert MLP as a formula, which shares no code with the back ends that it checks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.expert_mlp.params import ExpertParams, Routing
from paxml_moe.sharding import Stored


def expert_mlp(x: Array, routing: Routing, params: ExpertParams) -> Array:
  """x [N, D] to [N, D]. Every expert runs on every token, once for each of the K choices."""

  @jax.checkpoint
  def add_expert(total: Array, numbered: tuple[Array, ExpertParams]) -> tuple[Array, Any]:
    number, expert = numbered
    matrices = [one for one in (expert.gate, expert.up, expert.down) if one is not None]
    *inward, down = (_adapted(expert, matrix) for matrix in matrices)
    *biases, down_bias = [bias.value for bias in expert.biases] or jnp.zeros(len(matrices))
    for ids, weights in zip(routing.ids.T[..., None], routing.weights.T[..., None], strict=True):
      inputs, scale = (weights * x, 1) if expert.weight_input else (x, weights)
      hidden = expert.activation(
        *(inputs @ w + bias for w, bias in zip(inward, biases, strict=True))
      )
      total += jnp.where(ids == number, scale * (hidden @ down + down_bias), 0)
    return total, None

  return jax.lax.scan(add_expert, jnp.zeros_like(x), (jnp.arange(params.shape[0]), params))[0]


def _adapted(expert: ExpertParams, matrix: Stored) -> Array:
  if expert.adapters is None:
    return matrix.value
  own = ((a, bs[matrix.name]) for a, bs in expert.adapters.factors if matrix.name in bs)
  return matrix.value + expert.adapters.scale * sum(a.value @ b.value for a, b in own)
