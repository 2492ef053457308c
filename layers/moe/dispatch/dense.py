"""The plain dispatch that the others are checked against."""

from collections.abc import Iterator

import jax
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import paths
from paxml_moe.layers.moe.dispatch.base import Dispatch, weighted_hidden
from paxml_moe.layers.moe.experts import ExpertBank, Routing


class DenseDispatch(Dispatch):
  """Runs every expert on every token, where the token is. It costs E / K times the FLOPs."""

  @nn.nowrap
  def _dispatch(
    self, x: jax.Array, routing: Routing, experts: ExpertBank
  ) -> tuple[jax.Array, int, int]:
    paths.take(paths.OnlyPath('experts', 'dense, with every expert on every token'))
    hidden_axes = (*TOKEN_AXES, None, 'mlp')
    chosen = jax.nn.one_hot(routing.ids, experts.gate.shape[0], dtype=x.dtype)

    def project(weight: jax.Array) -> jax.Array:
      weight = sharding.constrain(weight, (None, 'embed', 'mlp'))
      of_all = sharding.einsum('btd,edf->btef', x, weight, out=hidden_axes)
      return sharding.einsum('btef,btke->btkf', of_all, chosen, out=hidden_axes)

    gate, up = project(experts.gate.value), project(experts.up.value)
    hidden = weighted_hidden(experts, gate, up, routing.weights)
    hidden = sharding.einsum('btkf,btke->btef', hidden, chosen, out=hidden_axes)
    down = sharding.constrain(experts.down.value, (None, 'mlp', 'embed'))
    return sharding.einsum('btef,efd->btd', hidden, down, out=TOKEN_AXES), 0, 0

  @nn.nowrap
  def _objections(self) -> Iterator[str]:
    yield from self._refuse_quantization()
    if self.buffer_factor is not None or self.drop_overflow:
      yield 'buffer_factor and drop_overflow need a dispatch that has a buffer, such as ring.'
