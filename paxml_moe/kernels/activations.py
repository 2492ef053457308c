"""The nonlinearity of an MLP, with a gate or without."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from paxml_moe.errors import check_choice

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
  'silu': jax.nn.silu,
  'gelu': functools.partial(jax.nn.gelu, approximate=False),
  'gelu_tanh': functools.partial(jax.nn.gelu, approximate=True),
  'quick_gelu': lambda x: x * jax.nn.sigmoid(1.702 * x),
  'relu': jax.nn.relu,
  'relu2': lambda x: jnp.square(jax.nn.relu(x)),
  'sigmoid': jax.nn.sigmoid,
  'tanh': jnp.tanh,
}


@dataclasses.dataclass(frozen=True)
class Glu:
  """activation(gate) * (up + up_offset). `limit` caps the gate above, and `up` on both sides."""

  activation: str = 'silu'
  limit: float | None = None
  up_offset: float = 0.0

  def __post_init__(self) -> None:
    check_choice('activation', self.activation, ACTIVATIONS)

  def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
    if self.limit is not None:
      gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
    return ACTIVATIONS[self.activation](gate) * (up + self.up_offset if self.up_offset else up)


@dataclasses.dataclass(frozen=True)
class Ungated:
  """activation(up), for an MLP that has no gate projection."""

  activation: str = 'relu2'
  limit: ClassVar[None] = None

  def __post_init__(self) -> None:
    check_choice('activation', self.activation, ACTIVATIONS)

  def __call__(self, up: jax.Array) -> jax.Array:
    return ACTIVATIONS[self.activation](up)
