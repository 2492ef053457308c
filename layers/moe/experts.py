"""The experts' weights and maths. A dispatch decides where and on which rows they run."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
from flax import linen as nn
from flax import struct
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.base_layer import Layer
from paxml_moe.errors import UserError
from paxml_moe.layers.activations import Glu
from paxml_moe.sharding import Stored
from paxml_moe.templates import added_field, run_setting
from paxml_moe.weights import Constant, scaled_normal


class Routing(NamedTuple):
  """Where each token goes."""

  ids: jax.Array  # [B, T, K] int32; -1 is no expert, and a repeated id counts each time
  weights: jax.Array  # [B, T, K] float32


class Rows(Protocol):
  """The (token, expert) pairs that a dispatch has gathered, and what can be done to each.

  Weights have the axis 'experts' first. A hidden value has one vector [..., F] for each row, and
  takes any elementwise maths. Tokens and outputs are laid out as the dispatch likes, and an output
  may be a partial sum: so outputs can only be added to each other, or multiplied by a constant.
  """

  def matmul(self, x: jax.Array, *matrices: Stored) -> list[jax.Array]:
    """The tokens, or a hidden value, times each row's own of some matrices [E, I, F] alike."""

  def look_up(self, vectors: Stored) -> jax.Array:
    """Each row's own of vectors [E, F], as a hidden value."""

  def weigh(self, hidden: jax.Array) -> jax.Array:
    """A hidden value times the router's weight."""

  def output(self, hidden: jax.Array, matrices: Stored) -> jax.Array:
    """An output: a hidden value times each row's own of matrices [E, F, D]."""

  def output_bias(self, vectors: Stored) -> jax.Array:
    """An output: each row's own of vectors [E, D], times the router's weight."""


def named(product: jax.Array, matrices: Stored) -> jax.Array:
  """A result of `Rows.matmul`, under the name by which remat can keep it."""
  return checkpoint_name(product, matrices.name)


@struct.dataclass
class ExpertBank:
  """E gated MLPs of hidden width F, in the dtype of the tokens.

  With router weight w, an expert gives `w * activation(x @ gate, x @ up) @ down`. If
  `weight_input` is set, w multiplies x instead. For other maths, subclass this as a
  `struct.dataclass` and write `__call__`. Every dispatch then follows.
  """

  gate: Stored  # [E, D, F]
  up: Stored  # [E, D, F]
  down: Stored  # [E, F, D]
  activation: Callable[[jax.Array, jax.Array], jax.Array] = struct.field(pytree_node=False)
  weight_input: bool = struct.field(pytree_node=False, default=False)

  @property
  def shape(self) -> tuple[int, ...]:
    """(E, D, F). Inside `per_shard`, those of this device's piece."""
    return self.up.shape

  def __call__(self, rows: Rows, x: jax.Array) -> jax.Array:
    """The output for the tokens x of these rows, with the router's weights applied."""
    gate, up = rows.matmul(x, self.gate, self.up)
    if self.weight_input:  # The projections are linear, so this is the same as weighing x.
      return rows.output(self.activation(rows.weigh(gate), rows.weigh(up)), self.down)
    return rows.output(rows.weigh(self.activation(gate, up)), self.down)


@struct.dataclass
class BiasedExpertBank(ExpertBank):
  """With a bias on each projection. The router's weight multiplies the last one too."""

  biases: tuple[Stored, ...] = ()  # [E, F], [E, F] and [E, D]

  def __call__(self, rows: Rows, x: jax.Array) -> jax.Array:
    gate_bias, up_bias, down_bias = self.biases
    gate, up = rows.matmul(x, self.gate, self.up)
    hidden = self.activation(gate + rows.look_up(gate_bias), up + rows.look_up(up_bias))
    return rows.output(rows.weigh(hidden), self.down) + rows.output_bias(down_bias)


class Experts(Layer):
  """Declares the bank of experts for tokens x [B, T, D], each of which visits K of E."""

  hidden_dims: int
  activation: str = 'silu'
  activation_limit: float | None = None
  weight_input: bool = False
  init_std: float | None = run_setting(default=None)
  use_bias: bool = added_field(default=False)
  up_offset: float = added_field(default=0.0)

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
      gate=matrices('gate', 'embed', 'mlp'),
      up=matrices('up', 'embed', 'mlp'),
      down=matrices('down', 'mlp', 'embed'),
      activation=Glu(self.activation, self.activation_limit, self.up_offset),
      weight_input=self.weight_input,
    )
    if not self.use_bias:
      return bank
    if self.weight_input:
      raise UserError('Experts with biases cannot take the routing weight on their input.')
    biases = vectors('gate_bias', 'mlp'), vectors('up_bias', 'mlp'), vectors('down_bias', 'embed')
    return BiasedExpertBank(**vars(bank), biases=biases)
