"""The ragged all-to-all of rows, which sends each token only to its experts' devices."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.kernels import backend
from paxml_moe.kernels.derivatives import with_transpose
from paxml_moe.kernels.expert_mlp.routing import SortPlan, take


class Runs(NamedTuple):
  """The contiguous range of rows that each device sends to each. Arrays are [sender, receiver]."""

  sizes: Array
  sources: Array  # The offset of the sent rows in the sender's buffer.
  targets: Array  # The offset at which they land in the receiver's buffer.

  @classmethod
  def of(cls, plan: SortPlan) -> 'Runs':
    """All-gathers the senders' plans, whose groups are the receivers. Arrivals have no padding."""
    own = jnp.stack([plan.group_sizes, plan.group_rows])
    sizes, padded = jax.lax.all_gather(own, sharding.mesh_axes('experts'), axis=1)
    return cls(sizes, jnp.cumsum(padded, axis=1) - padded, jnp.cumsum(sizes, axis=0) - sizes)

  def reversed(self) -> 'Runs':
    return Runs(self.sizes.T, self.targets.T, self.sources.T)


def _send(sizes: tuple[int, int], rows: Array, runs: Runs) -> Array:
  """Sends `rows` [sizes[0], ...], and receives [sizes[1], ...], with zeros where no run lands."""
  axes, is_ragged = sharding.mesh_axes('experts'), backend.current().has_ragged_all_to_all
  me = jax.lax.axis_index(axes)
  all_to_all = jax.lax.ragged_all_to_all if is_ragged else _padded_all_to_all
  output = jnp.zeros((sizes[1], *rows.shape[1:]), rows.dtype)
  offsets_and_sizes = runs.sources[me], runs.sizes[me], runs.targets[me], runs.sizes[:, me]
  return all_to_all(rows, output, *offsets_and_sizes, axis_name=axes)


# `_send`, whose gradient is the reverse exchange.
exchange = with_transpose(_send, lambda sizes, x, runs: _send(sizes[::-1], x, runs.reversed()))


def _padded_all_to_all(operand: Array, output: Array, *runs: Array, axis_name: Any) -> Array:
  """What `jax.lax.ragged_all_to_all` does, with every run padded to the longest possible."""
  input_offsets, send_sizes, output_offsets, recv_sizes = (x[:, None] for x in runs)
  swap = functools.partial(jax.lax.all_to_all, axis_name=axis_name, split_axis=0, concat_axis=0)
  steps = jnp.arange(min(len(operand), len(output)))
  received = swap(take(operand, jnp.where(steps < send_sizes, input_offsets + steps, len(operand))))
  targets = jnp.where(steps < recv_sizes, swap(output_offsets) + steps, len(output))
  return output.at[targets].set(received, mode='drop')
