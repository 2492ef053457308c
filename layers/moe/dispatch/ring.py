"""The ring of experts: all-gather the tokens, run the local experts, reduce-scatter the results."""

from collections.abc import Iterator
from typing import ClassVar

import jax
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.errors import UserError
from paxml_moe.expert_parallel.ring import Ring
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.quantization import Quantizer
from paxml_moe.layers.moe.dispatch.sorted import Shard, SortedDispatch, run_experts
from paxml_moe.layers.moe.experts import ExpertBank, Routing


class RingDispatch(SortedDispatch):
  """All-gathers the tokens over the expert axis, so that each device picks out its experts' own."""

  _gathers_tokens: ClassVar[bool] = True

  @nn.nowrap
  def one_pass(
    self, shard: Shard, tokens: jax.Array, routing: Routing, experts: ExpertBank
  ) -> jax.Array:
    ring = Ring(
      shard.kernels,
      width=tokens.shape[1],
      three_d=self._three_d and shard.kernels.takes_3d,
      axes=shard.axes,
      token_quantizer=Quantizer.for_tokens(self.token_dtype),
      gradient_quantizer=Quantizer.for_gradients(self.gradient_quantization),
    )
    ids, weights = map(ring.all_gather, routing)
    local = Routing(ids - sharding.shard_index('experts') * experts.shape[0], weights)
    tokens = layout.convert(tokens, ring.width, ring.three_d)
    return layout.flatten(run_experts(ring, tokens, local, experts, shard.capacity), ring.width)

  @nn.nowrap
  def _invalid_settings(self) -> Iterator[str]:
    yield from super()._invalid_settings()
    for read, setting in (
      (Quantizer.for_tokens, self.token_dtype),
      (Quantizer.for_gradients, self.gradient_quantization),
    ):
      try:
        read(setting)
      except UserError as error:
        yield str(error)


class Ring3DDispatch(RingDispatch):
  """The ring with tokens as [n, D / 128, 128] throughout, which spares a TPU relayout copies."""

  _three_d: ClassVar[bool] = True
