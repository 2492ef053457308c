"""The reference dispatch, which sorts nothing and sends no token to another device."""

import dataclasses
from typing import ClassVar

import jax
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.errors import UserError
from paxml_moe.expert_parallel.overflow import Served
from paxml_moe.kernels import op_spec
from paxml_moe.kernels.expert_mlp.params import named
from paxml_moe.layers.moe.dispatch.base import FP8_SETTINGS, Dispatch
from paxml_moe.layers.moe.experts import ExpertBank, Routing
from paxml_moe.sharding import Stored


class DenseDispatch(Dispatch):
  """Runs every expert on every token, where the token is. It costs E / K times the FLOPs."""

  _refuses: ClassVar[tuple[str, ...]] = (*FP8_SETTINGS, 'buffer_factor', 'drop_overflow')

  @nn.nowrap
  def _dispatch(self, x: jax.Array, routing: Routing, experts: ExpertBank) -> Served:
    op_spec.select(op_spec.XlaOnlySpec('experts', 'dense, with every expert on every token'))
    chosen = jax.nn.one_hot(routing.ids, experts.shape[0], dtype=x.dtype)
    return Served(experts(_Choices(chosen, routing.weights), x))


@dataclasses.dataclass(frozen=True)
class _Choices:
  """`Rows` as [B, T, K, ...]. Tokens and outputs are [B, T, D]."""

  chosen: jax.Array  # [B, T, K, E]; one-hot
  weights: jax.Array  # [B, T, K]

  def matmul(self, x: jax.Array, *matrices: Stored) -> list[jax.Array]:
    rows = 'btk'[: x.ndim - 1]

    def product(weight: Stored) -> jax.Array:
      axes = (*TOKEN_AXES, *[None] * (x.ndim - 2), weight.axes[-1])
      of_all = sharding.einsum(f'{rows}i,eif->{rows}ef', x, _of_all_experts(weight), out=axes)
      return sharding.einsum(f'{rows}ef,btke->btkf', of_all, self.chosen, out=_hidden_axes(weight))

    return [named(product(weight), weight) for weight in matrices]

  def look_up(self, vectors: Stored) -> jax.Array:
    table = _of_all_experts(vectors)
    return sharding.einsum('btke,ef->btkf', self.chosen, table, out=_hidden_axes(vectors))

  def weigh(self, hidden: jax.Array) -> jax.Array:
    if hidden.ndim != self.chosen.ndim:
      raise UserError('`rows.weigh` takes a hidden value, and not the tokens or an output.')
    return (hidden * self.weights[..., None]).astype(hidden.dtype)

  def output(self, hidden: jax.Array, matrices: Stored) -> jax.Array:
    axes = (*TOKEN_AXES, None, matrices.axes[1])
    by_expert = sharding.einsum('btkf,btke->btef', hidden, self.chosen, out=axes)
    return sharding.einsum('btef,efd->btd', by_expert, _of_all_experts(matrices), out=TOKEN_AXES)

  def output_bias(self, vectors: Stored) -> jax.Array:
    return self.weigh(self.look_up(vectors)).sum(2)


def _of_all_experts(weight: Stored) -> jax.Array:
  return sharding.constrain(weight.value, (None, *weight.axes[1:]))


def _hidden_axes(weight: Stored) -> sharding.Axes:
  return (*TOKEN_AXES, None, weight.axes[-1])
