"""The expert MLP's arguments: tokens, their routing, and the experts' weights."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.kernels.activations import Glu, Ungated
from paxml_moe.sharding import Stored


class Routing(NamedTuple):
  """Each token's K experts, and the weights of their outputs."""

  ids: Array  # [..., K] int32; -1 is no expert, and a repeated id counts each time
  weights: Array  # [..., K] float32


class Tokens(NamedTuple):
  """Tokens, or their gradient.

  Attributes:
    values: [N, ...], in either layout of `layout.py`.
    fp8: If they have travelled in fp8, the same numbers as they arrived: the fp8 array and its
      scales [N]. A kernel may read that instead, and the compiler then never makes `values`.
  """

  values: Array
  fp8: tuple[Array, Array] | None = None

  @classmethod
  def expecting_gradient(cls, values: Array, dtype: str | None) -> 'Tokens':
    """Wraps a result whose gradient will arrive in this fp8 dtype, or unquantized if it is None.

    JAX gives a gradient the pytree structure of its result, so `fp8` gets unused placeholders.
    """
    if dtype is None:
      return cls(values)
    return cls(values, (jnp.zeros(values.shape, dtype), jnp.zeros(len(values))))


class Rows(Protocol):
  """The operations with which experts compute on dispatched rows. A row is a (token, expert) pair.

  Weights have the axis 'experts' first. A hidden value has one vector [..., F] for each row, and
  takes any elementwise maths. Tokens and outputs are laid out as the dispatch likes, and an output
  may be a partial sum: so outputs can only be added to each other, or multiplied by a constant.
  """

  def matmul(self, x: Array, *matrices: Stored) -> list[Array]:
    """Multiplies tokens or a hidden value by each row's expert in each array [E, I, F]."""

  def look_up(self, vectors: Stored) -> Array:
    """A hidden value: the vector of each row's expert, from `vectors` [E, F]."""

  def weigh(self, hidden: Array) -> Array:
    """A hidden value times the router's weight."""

  def output(self, hidden: Array, matrices: Stored) -> Array:
    """An output: a hidden value times the matrix of each row's expert, from [E, F, D]."""

  def output_bias(self, vectors: Stored) -> Array:
    """An output: the vector of each row's expert, from [E, D], times the routing weight."""


@dataclasses.dataclass(frozen=True)
class WrappedRows:
  """Delegates to other `Rows`. A subclass overrides some of the operations."""

  rows: Rows

  def __getattr__(self, name: str) -> Any:
    return getattr(self.rows, name)


def named(product: Array, matrices: Stored) -> Array:
  """Tags a result of `Rows.matmul` with its weight's name, so that a remat policy can save it."""
  return checkpoint_name(product, matrices.name)


class Transposed(Stored):
  """Gathered matrices that are logically [E, F, D], but whose `value` is stored as [E, D, F]."""


class Bank(Protocol):
  """Any set of experts: a pytree of `Stored` weights, which computes its output through `Rows`."""

  @property
  def shape(self) -> tuple[int, ...]:
    """(E, D, F)."""

  def __call__(self, rows: Rows, x: Array) -> Array:
    """The output for the tokens x of these rows, with the router's weights applied."""


@struct.dataclass
class Adapters:
  """LoRA factors: each adapted matrix W [E, I, O] acts as W + scale * A @ B.

  Attributes:
    factors: Each A [E, I, r], with a B [E, r, O] under the name of each matrix that shares it.
  """

  factors: Sequence[tuple[Stored, Mapping[str, Stored]]]
  scale: float = struct.field(pytree_node=False)

  def of(self, matrices: Sequence[Stored]) -> list[tuple[Stored, Mapping[str, Stored]]]:
    """Those of `factors` that adapt any of these matrices."""
    names = {matrix.name for matrix in matrices}
    return [(a, bs) for a, bs in self.factors if names & bs.keys()]


@struct.dataclass
class ExpertBank:
  """E MLPs of hidden width F, in the dtype of the tokens.

  With router weight w, an expert gives `w * activation(x @ gate, x @ up) @ down`, or with no gate
  `w * activation(x @ up) @ down`. If `weight_input` is set, w multiplies x instead. For other
  maths, subclass this as a `struct.dataclass` and write `__call__`. That works with every dispatch.
  """

  gate: Stored | None  # [E, D, F]
  up: Stored  # [E, D, F]
  down: Stored  # [E, F, D]
  activation: Callable[..., Array] = struct.field(pytree_node=False)
  weight_input: bool = struct.field(pytree_node=False, default=False)

  @property
  def shape(self) -> tuple[int, ...]:
    """(E, D, F). Inside `per_shard`, those of this device's shard."""
    return self.up.shape

  @property
  def inward(self) -> list[Stored]:
    """The matrices that multiply the tokens, in the order of the activation's arguments."""
    return [self.up] if self.gate is None else [self.gate, self.up]

  def __call__(self, rows: Rows, x: Array) -> Array:
    """The output for the tokens x of these rows, with the router's weights applied."""
    return self._params()(rows, x)

  def for_kernels(self) -> Bank:
    """These experts as `ExpertParams`, or as they are if a subclass changes the maths."""
    return self._params() if type(self).__call__ is ExpertBank.__call__ else self

  def _params(self) -> 'ExpertParams':
    return ExpertParams(self.gate, self.up, self.down, self.activation, self.weight_input)


@struct.dataclass
class ExpertParams(ExpertBank):
  """The built-in experts, with any biases and LoRA. A bias is added to each product."""

  biases: tuple[Stored, ...] = ()  # Empty, or [E, F] for each of `inward` and then [E, D].
  adapters: Adapters | None = None

  def __call__(self, rows: Rows, x: Array) -> Array:
    rows = AdaptedRows(rows, self.adapters) if self.adapters else rows
    products = rows.matmul(x, *self.inward)
    for index, bias in enumerate(self.biases[:-1]):
      products[index] += rows.look_up(bias)
    # The projections are linear, so applying the routing weights to their results is the same as
    # applying them to x.
    if self.weight_input:
      return rows.output(self.activation(*map(rows.weigh, products)), self.down)
    y = rows.output(rows.weigh(self.activation(*products)), self.down)
    return y + rows.output_bias(self.biases[-1]) if self.biases else y


def is_standard(bank: Bank) -> TypeGuard[ExpertParams]:
  """Whether data alone describes these experts, so that a fused kernel can run them."""
  return type(bank) is ExpertParams and type(bank.activation) in (Glu, Ungated)


@dataclasses.dataclass(frozen=True)
class AdaptedRows(WrappedRows):
  """`Rows` in which each matmul with an adapted matrix adds its low-rank term."""

  adapters: Adapters

  def matmul(self, x: Array, *matrices: Stored) -> list[Array]:
    products = self.rows.matmul(x, *matrices)
    for index, low, b in self._low_rank_inputs(x, matrices):
      products[index] += self.rows.matmul(low, b)[0]
    return products

  def output(self, hidden: Array, matrices: Stored) -> Array:
    y = self.rows.output(hidden, matrices)
    for _, low, b in self._low_rank_inputs(hidden, [matrices]):
      y += self.rows.output(low, b)
    return y

  def _low_rank_inputs(self, x: Array, matrices: Sequence[Stored]) -> list[tuple[int, Array, Any]]:
    """For each adapted matrix: its index in `matrices`, x times its A, and its B."""
    found = []
    for a, bs in self.adapters.of(matrices):
      low = self.rows.matmul(x, a)[0] * self.adapters.scale
      found += [(at, low, bs[one.name]) for at, one in enumerate(matrices) if one.name in bs]
    return found
