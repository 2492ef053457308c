"""The ragged all-to-all of rows, which sends each token only to its experts' devices."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.hardware import chips
from paxml_moe.kernels import backend
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.derivatives import with_transpose
from paxml_moe.kernels.expert_mlp.routing import SortPlan, take
from paxml_moe.kernels.op_spec import Implementation, OpSpec

# XLA's GPU kernel runs one block of 128 threads for each piece of an exchange, so it takes many
# pieces to fill NVLink. Cards on PCIe need few, and may fall back to one NCCL message for each.
_NVLINK_PIECES, _PCIE_PIECES = 2048, 64
_SLOWEST_NVLINK = 200e9
_SMALLEST_PIECE_BYTES = 16 << 10


@dataclasses.dataclass(frozen=True)
class ExchangeSpec(OpSpec):
  """The tokens' exchange in an all-to-all dispatch. Its `code` says whether it is ragged.

  On GPUs, XLA has a kernel for it only among the GPUs of one process and one node. Across nodes it
  all-gathers the padded send buffers, which is never less than a ring sends. Across the processes
  of a node it stops the GPU while the host reads the sizes.

  Attributes:
    is_forced: Keeps the ragged exchange even then.
  """

  is_forced: bool = False

  def implementation(self, target: Backend) -> Implementation:
    named = functools.partial(Implementation, 'token exchange')
    if not sharding.mesh_axes('experts'):
      return named('none, with no expert axis', False)
    nodes, processes = target.expert_span
    if target.name != 'gpu' or nodes == processes == 1:
      return named('ragged all-to-all' if target.has_ragged_all_to_all else 'all-to-all', True)
    if nodes > 1:
      problem = f'the expert axis spans {nodes} nodes, where XLA sends whole padded buffers'
      remedy = 'an expert axis within a node'
    else:
      problem = f'the expert axis spans {processes} processes, where XLA has no kernel for it'
      remedy = 'one process for each node'
    if self.is_forced:
      reason = f'MOE_FORCE_ALL_TO_ALL is set. It may be slow or hang: {problem}'
      return named('ragged all-to-all', True, unsupported_reason=reason)
    advice = f'for the all-to-all, use {remedy}, or insist with MOE_FORCE_ALL_TO_ALL=True'
    return named('ring in place of all-to-all', False, unsupported_reason=problem, notes=(advice,))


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


def count_pieces(target: Backend, peers: int, buffer_bytes: int) -> int:
  """Into how many pieces each peer's run is cut: a power of two, which XLA spreads evenly."""
  if target.name != 'gpu' or target.expert_span.nodes != target.expert_span.processes:
    return 1  # With no kernel, each piece would be a message of its own.
  chip = chips.of_kind(target.device_kind)
  is_on_pcie = chip is not None and chip.link_bytes_per_second < _SLOWEST_NVLINK
  in_all = min(
    _PCIE_PIECES if is_on_pcie else _NVLINK_PIECES, buffer_bytes // _SMALLEST_PIECE_BYTES
  )
  return 1 << max((in_all // peers).bit_length() - 1, 0)


def _cut(sizes: Array, pieces: int) -> tuple[Array, Array]:
  """The offsets within their runs, and the sizes, of the pieces of runs [S]: [S, pieces] each."""
  longest = -(-sizes[:, None] // pieces)
  edges = jnp.minimum(longest * jnp.arange(pieces + 1), sizes[:, None])
  return edges[:, :-1], jnp.diff(edges)


def _send(sizes: tuple[int, int], rows: Array, runs: Runs) -> Array:
  """Sends `rows` [sizes[0], ...], and receives [sizes[1], ...], with zeros where no run lands."""
  axes, target = sharding.mesh_axes('experts'), backend.current()
  me = jax.lax.axis_index(axes)
  all_to_all = jax.lax.ragged_all_to_all if target.has_ragged_all_to_all else _padded_all_to_all
  output = jnp.zeros((sizes[1], *rows.shape[1:]), rows.dtype)
  offsets_and_sizes = runs.sources[me], runs.sizes[me], runs.targets[me], runs.sizes[:, me]
  buffer_bytes = min(sizes) * math.prod(rows.shape[1:]) * rows.dtype.itemsize
  if (pieces := count_pieces(target, len(runs.sizes), buffer_bytes)) > 1:
    sources, sent, targets, received = offsets_and_sizes
    (starts, sent), (_, received) = _cut(sent, pieces), _cut(received, pieces)
    sources, targets = sources[:, None] + starts, targets[:, None] + starts
    offsets_and_sizes = sources.ravel(), sent.ravel(), targets.ravel(), received.ravel()
  return all_to_all(rows, output, *offsets_and_sizes, axis_name=axes)


# `_send`, whose gradient is the reverse exchange.
exchange = with_transpose(_send, lambda sizes, x, runs: _send(sizes[::-1], x, runs.reversed()))


def _padded_all_to_all(operand: Array, output: Array, *runs: Array, axis_name: Any) -> Array:
  """What `jax.lax.ragged_all_to_all` does, with every run padded to the longest possible."""
  input_offsets, send_sizes, output_offsets, recv_sizes = (x[:, None] for x in runs)
  swap = functools.partial(
    jax.lax.all_to_all, axis_name=axis_name, split_axis=0, concat_axis=0, tiled=True
  )
  steps = jnp.arange(min(len(operand), len(output)))
  received = swap(take(operand, jnp.where(steps < send_sizes, input_offsets + steps, len(operand))))
  targets = jnp.where(steps < recv_sizes, swap(output_offsets) + steps, len(output))
  return output.at[targets].set(received, mode='drop')
