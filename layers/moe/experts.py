"""The experts' weights and maths. A dispatch decides where and on which rows they run."""

import dataclasses

import jax
from flax import linen as nn

from paxml_moe.base_layer import Layer
from paxml_moe.errors import UserError
from paxml_moe.kernels.activations import Glu, Ungated
from paxml_moe.kernels.expert_mlp.params import ExpertBank, ExpertParams, Routing, Rows
from paxml_moe.sharding import Stored
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant, scaled_normal

__all__ = ['ExpertBank', 'Experts', 'Routing', 'Rows']


class Experts(Layer):
  """Declares the bank of experts for tokens x [B, T, D], each of which visits K of E."""

  hidden_dims: int
  activation: str = 'silu'
  activation_limit: float | None = None
  weight_input: bool = False
  init_std: float | None = run_setting(default=None)
  _: dataclasses.KW_ONLY
  use_bias: bool = False
  up_offset: float = 0.0
  gated: bool = True  # False leaves the gate out: an expert is down(activation(up(x))).

  @nn.compact
  def __call__(self, x: jax.Array, num_experts: int, top_k: int) -> ExpertBank:
    sizes = {'embed': x.shape[-1], 'mlp': self.hidden_dims}

    def matrices(name: str, source: str, target: str) -> Stored:
      self.count_flops(2 * top_k * x.size * self.hidden_dims)
      return self.stored_weight(
        name,
        (num_experts, sizes[source], sizes[target]),
        ('experts', source, target),
        scaled_normal(sizes[source], self.init_std),
        cast=x.dtype,
        active_share=top_k / num_experts,
        matrix=((1,), (2,)),
      )

    def vectors(name: str, axis: str) -> Stored:
      shape, axes, share = (num_experts, sizes[axis]), ('experts', axis), top_k / num_experts
      return self.stored_weight(name, shape, axes, Constant(0), x.dtype, active_share=share)

    bank = ExpertBank(
      gate=matrices('gate', 'embed', 'mlp') if self.gated else None,
      up=matrices('up', 'embed', 'mlp'),
      down=matrices('down', 'mlp', 'embed'),
      activation=self._activation(),
      weight_input=self.weight_input,
    )
    if not self.use_bias:
      return bank
    if self.weight_input:
      raise UserError('Experts with biases cannot take the routing weight on their input.')
    gate = [vectors('gate_bias', 'mlp')] if self.gated else []
    biases = *gate, vectors('up_bias', 'mlp'), vectors('down_bias', 'embed')
    return ExpertParams(**vars(bank), biases=biases)

  @nn.nowrap
  def _activation(self) -> Glu | Ungated:
    if self.gated:
      return Glu(self.activation, self.activation_limit, self.up_offset)
    if self.activation_limit is not None or self.up_offset:
      raise UserError('Experts without a gate take neither activation_limit nor up_offset.')
    return Ungated(self.activation)
