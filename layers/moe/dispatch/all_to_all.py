"""The dispatch that sends each token only to the devices of its experts."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.exchange import Exchange, Runs
from paxml_moe.kernels.experts.ring import Ring
from paxml_moe.layers.moe.dispatch.sorted import Shard, SortedDispatch, run_experts
from paxml_moe.layers.moe.experts import ExpertBank, Routing


class AllToAllDispatch(SortedDispatch):
  """Sends a token once for each of its K experts, where a ring sends it to every device."""

  @nn.nowrap
  def one_pass(
    self, shard: Shard, tokens: jax.Array, routing: Routing, experts: ExpertBank
  ) -> jax.Array:
    here = Ring(shard.kernels, width=tokens.shape[1], three_d=shard.kernels.needs_3d)
    tokens = layout.convert(tokens, here.width, here.three_d)
    if shard.axes:
      tokens = _visit_experts(shard, here, tokens, routing, experts)
    else:
      tokens = run_experts(here, tokens, routing, experts, shard.capacity)
    return layout.flatten(tokens, here.width)

  @nn.nowrap
  def _objections(self) -> Iterator[str]:
    yield from super()._objections()
    yield from self._refuse_quantization()


def _visit_experts(
  shard: Shard, here: Ring, tokens: jax.Array, routing: Routing, experts: ExpertBank
) -> jax.Array:
  """Sorts the slots by device and sends them there, where each is a token with one expert."""
  receivers, ids = jnp.divmod(routing.ids, experts.shape[0])
  plan = shard.kernels.plan(receivers, sharding.num_shards('experts'), ids.size)
  runs = Runs.of(plan, shard.axes)
  send = Exchange(
    shard.axes, len(plan.slot_of_row), shard.capacity, padded=not shard.kernels.has_ragged_exchange
  )
  # Ids travel beside their weights, from 1, as rows that nothing is sent to arrive as zeros.
  labels = jnp.stack([plan.per_row(ids + 1.0), plan.per_row(routing.weights)], axis=1)
  labels = send(labels, runs)
  arrived = Routing(labels[:, :1].astype(jnp.int32) - 1, labels[:, 1:])
  rows = send(here.spread(tokens, plan), runs)
  rows = run_experts(here, rows, arrived, experts, shard.capacity)
  return here.collect(send.reversed()(rows, runs.reversed()), plan)
