"""The experts' weights and maths. A dispatch decides where and on which rows they run."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from flax import linen as nn
from flax import struct

from paxml_moe.base_layer import Layer
from paxml_moe.layers.activations import Glu
from paxml_moe.sharding import Stored
from paxml_moe.weights import scaled_normal


class Routing(NamedTuple):
  """Where each token goes."""

  ids: jax.Array  # [B, T, K] int32; -1 is no expert, and a repeated id counts each time
  weights: jax.Array  # [B, T, K] float32


@struct.dataclass
class ExpertBank:
  """E gated MLPs of hidden width F, in the dtype of the tokens.

  With router weight w, an expert gives `w * activation(x @ gate, x @ up) @ down`. If
  `weight_input` is set, w multiplies x instead.
  """

  gate: Stored  # [E, D, F]
  up: Stored  # [E, D, F]
  down: Stored  # [E, F, D]
  activation: Callable[[jax.Array, jax.Array], jax.Array] = struct.field(pytree_node=False)
  weight_input: bool = struct.field(pytree_node=False, default=False)


class Experts(Layer):
  """Declares the bank of experts for tokens x [B, T, D], each of which visits K of E."""

  hidden_dims: int
  activation: str = 'silu'
  activation_limit: float | None = None
  weight_input: bool = False
  init_std: float | None = None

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

    return ExpertBank(
      gate=matrices('gate', 'embed', 'mlp'),
      up=matrices('up', 'embed', 'mlp'),
      down=matrices('down', 'mlp', 'embed'),
      activation=Glu(self.activation, self.activation_limit),
      weight_input=self.weight_input,
    )
