"""Experts with a bias on each of their three projections."""

import fiddle as fdl
from flax import linen as nn
from flax import struct
from jax import Array

from paxml_moe import experiment_registry
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.layers.moe.experts import ExpertBank, Experts, Rows
from paxml_moe.weights import Normal


@struct.dataclass
class BiasedBank(ExpertBank):
  biases: tuple = ()

  def __call__(self, rows: Rows, x: Array) -> Array:
    gate_bias, up_bias, down_bias = self.biases
    gate, up = rows.matmul(x, self.gate, self.up)
    hidden = self.activation(gate + rows.look_up(gate_bias), up + rows.look_up(up_bias))
    return rows.output(rows.weigh(hidden), self.down) + rows.output_bias(down_bias)


class BiasedExperts(Experts):
  @nn.compact
  def __call__(self, x: Array, num_experts: int, top_k: int) -> BiasedBank:
    hidden, width = ('mlp', self.hidden_dims), ('embed', x.shape[-1])
    biases = [
      self.stored_weight(name, (num_experts, size), ('experts', axis), Normal(0.1), x.dtype)
      for name, (axis, size) in [('gate_bias', hidden), ('up_bias', hidden), ('down_bias', width)]
    ]
    return BiasedBank(**vars(super().__call__(x, num_experts, top_k)), biases=tuple(biases))


@experiment_registry.register
class BiasedMoe(MoeTransformer):
  def experts(self) -> fdl.Config:
    return fdl.Config(BiasedExperts, self.EXPERT_DIMS, self.ACTIVATION, init_std=self.INIT_STD)
