"""Handoffs: arrays that a layer in one block passes to layers in later blocks of the same stack.

They travel beside the hidden state, in one `Carry`. Scans, remat, prefetching and pipelines treat
that as an opaque tree, so none of them has code for handoffs. A loop's carry must have the same
structure in every iteration, so the stack starts each declared handoff as zeros.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES, Context
from paxml_moe.errors import UserError
from paxml_moe.utils.scopes import Scoped

Declared = Mapping[str, jax.Array | jax.ShapeDtypeStruct]
"""For each handoff's name, something with its shape [B, T, ...] and its dtype."""

# The handoffs' current values, in the block that is being traced.
_values = Scoped[dict[str, jax.Array] | None](None)
# The names that the stack's blocks have handed on so far in this trace.
_given = Scoped[set[str] | None](None)


@struct.dataclass
class Carry:
  """What passes between the blocks of a stack that has handoffs."""

  hidden: Any  # An array [B, T, D], or a residual layer's own container.
  handoffs: dict[str, jax.Array]

  def row_dims(self) -> Self:
    """The index of each array's batch axis."""
    return dataclasses.replace(self, hidden=row_dims(self.hidden), handoffs=row_dims(self.handoffs))


def row_dims(x: Any) -> Any:
  """The index of the batch axis of each array in x, which passes between blocks."""
  return x.row_dims() if hasattr(x, 'row_dims') else jax.tree.map(lambda _: 0, x)


def as_hidden(x: Any) -> jax.Array:
  """The residual stream, or streams, as one array [B, T, D]."""
  return jnp.asarray(x) if isinstance(x, jax.Array | np.ndarray) else x.as_hidden()


def run_stack(
  blocks: Callable[[Any], Any], x: Any, ctx: Context, declarations: Iterable[Declared]
) -> Any:
  """Returns `blocks(x)`, with the declared handoffs carried from the first block to the last."""
  blanks: dict[str, jax.Array] = {}
  for name, like in (item for declared in declarations for item in declared.items()):
    if like.shape[:2] != ctx.token_ids.shape:
      raise UserError(f'The handoff {name!r} must be [batch, length, ...], not {_type(like)}.')
    if name not in blanks:
      blanks[name] = sharding.zeros(like.shape, like.dtype, TOKEN_AXES)
    _check_type(name, like, blanks[name])
  with _given.set_to(set()):
    return blocks(Carry(x, blanks)).hidden if blanks else blocks(x)


@contextlib.contextmanager
def in_block(x: Any) -> Iterator[tuple[Any, Callable[[Any], Any]]]:
  """Opens a block's input x to `give` and `take`.

  Yields the hidden state, and a function that turns the block's result into the next one's input.
  """
  if not isinstance(x, Carry):
    with _values.set_to(None):
      yield x, lambda y: y
    return
  with _values.set_to(values := dict(x.handoffs)):
    yield x.hidden, lambda y: Carry(y, values)


def give(name: str, value: jax.Array) -> None:
  values = _values_with(name)
  _check_type(name, value, values[name])
  values[name] = sharding.constrain(value, TOKEN_AXES)
  if (given := _given.get()) is not None:
    given.add(name)


def take(name: str, traced_in_order: bool) -> jax.Array:
  """The latest value. If the blocks are `traced_in_order`, checks that one has given it."""
  value = _values_with(name)[name]
  if traced_in_order and name not in (_given.get() or ()):
    raise UserError(f'A layer reads the handoff {name!r} before any layer has handed it on.')
  return value


def _values_with(name: str) -> dict[str, jax.Array]:
  if name not in (values := _values.get() or {}):
    raise UserError(
      f'No layer of this stack declares the handoff {name!r}. The layer that hands it on must be '
      'in the same stack as those that read it, and list it in its method `handoffs`.'
    )
  return values


def _check_type(name: str, value: Any, declared: jax.Array) -> None:
  if _type(value) != _type(declared):
    raise UserError(f'The handoff {name!r} is declared as {_type(declared)}, not {_type(value)}.')


def _type(array: Any) -> str:
  return f'{jnp.dtype(array.dtype).name}{list(array.shape)}'
