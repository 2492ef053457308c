"""The dispatch that sends each token only to the devices of its experts."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.expert_parallel.all_to_all import ExchangeSpec, Runs, exchange
from paxml_moe.expert_parallel.ring import Ring
from paxml_moe.kernels import op_spec
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.params import Tokens
from paxml_moe.layers.moe.dispatch.base import FP8_SETTINGS
from paxml_moe.layers.moe.dispatch.ring import RingDispatch
from paxml_moe.layers.moe.dispatch.sorted import Shard, run_experts
from paxml_moe.layers.moe.experts import ExpertBank, Routing
from paxml_moe.templates import run_setting


class AllToAllDispatch(RingDispatch):
  """Sends a token once for each of its K experts, where a ring sends it to every device.

  It runs as a ring where XLA's ragged all-to-all is slower than that. See `ExchangeSpec`.

  Attributes:
    force_all_to_all: Never runs as a ring.
  """

  _: dataclasses.KW_ONLY
  force_all_to_all: bool = run_setting(default=False)

  _gathers_tokens: ClassVar[bool] = False
  _refuses: ClassVar[tuple[str, ...]] = FP8_SETTINGS

  @nn.nowrap
  def one_pass(
    self, shard: Shard, tokens: jax.Array, routing: Routing, experts: ExpertBank
  ) -> jax.Array:
    if not op_spec.select(ExchangeSpec(self.force_all_to_all)).code and shard.axes:
      return super().one_pass(shard, tokens, routing, experts)

    here = Ring(shard.kernels, width=tokens.shape[1], three_d=shard.kernels.needs_3d)
    tokens = layout.convert(tokens, here.width, here.three_d)
    if not shard.axes:
      return layout.flatten(run_experts(here, tokens, routing, experts, shard.capacity), here.width)

    # Give each (token, expert) pair a row of the send buffer, sorted by the expert's device.
    receivers, ids = jnp.divmod(routing.ids, experts.shape[0])
    sorter = here.sorter(ids.size)
    plan = here.kernels.plan(receivers, sharding.num_shards('experts'), sorter.capacity)
    runs, sizes = Runs.of(plan), (len(plan.slot_of_row), shard.capacity)
    # Send each row's expert id with its routing weight. Ids are shifted by 1, so that an unused
    # row, which arrives as zeros, gets the id -1.
    labels = jnp.stack([plan.per_row(ids + 1.0), plan.per_row(routing.weights)], axis=1)
    labels = exchange(sizes, labels, runs)
    arrived = Routing(labels[:, :1].astype(jnp.int32) - 1, labels[:, 1:])
    rows = exchange(sizes, sorter.sort(Tokens(tokens), plan), runs)
    # The experts treat each received row as a token with top-1 routing.
    rows = run_experts(here, rows, arrived, experts, shard.capacity)
    results = sorter.combine(exchange(sizes[::-1], rows, runs.reversed()), plan)
    return layout.flatten(results.values, here.width)
