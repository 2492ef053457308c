"""The dispatch that sends each token only to the devices of its experts."""

import functools
from typing import ClassVar

import jax
from flax import linen as nn

from paxml_moe.expert_parallel.all_to_all import visit_experts
from paxml_moe.expert_parallel.ring import Ring
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.unfused.mlp import Sorter
from paxml_moe.layers.moe.dispatch.sorted import Shard, SortedDispatch, run_experts
from paxml_moe.layers.moe.experts import ExpertBank, Routing


class AllToAllDispatch(SortedDispatch):
  """Sends a token once for each of its K experts, where a ring sends it to every device."""

  _refuses_fp8: ClassVar[bool] = True

  @nn.nowrap
  def one_pass(
    self, shard: Shard, tokens: jax.Array, routing: Routing, experts: ExpertBank
  ) -> jax.Array:
    here = Ring(shard.kernels, width=tokens.shape[1], three_d=shard.kernels.needs_3d)
    tokens = layout.convert(tokens, here.width, here.three_d)
    run = functools.partial(run_experts, here, experts=experts, capacity=shard.capacity)
    if shard.axes:
      sorter = Sorter(here.kernels, here.width, here.three_d)
      tokens = visit_experts(run, sorter, tokens, routing, experts.shape[0], shard.capacity)
    else:
      tokens = run(tokens, routing)
    return layout.flatten(tokens, here.width)
