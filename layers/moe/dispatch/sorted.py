"""The core of the sparse dispatches: sort rows by expert, multiply, combine, in bounded passes."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import paths
from paxml_moe.kernels.experts import layout, passes
from paxml_moe.kernels.experts.choice import ExpertsUse
from paxml_moe.kernels.experts.plain import Kernels
from paxml_moe.kernels.experts.ring import Ring
from paxml_moe.layers.moe.dispatch import chunks, tile_by_tile
from paxml_moe.layers.moe.dispatch.base import Dispatch
from paxml_moe.layers.moe.dispatch.sorted_rows import SortedRows
from paxml_moe.layers.moe.experts import ExpertBank, Routing
from paxml_moe.sharding import Stored
from paxml_moe.sharding.axes import split_by
from paxml_moe.sharding.storage import map_weights

DEFAULT_BUFFER_FACTOR = 2.0


@dataclasses.dataclass(frozen=True)
class Shard:
  """What is fixed about one device's part of the work."""

  kernels: Kernels
  axes: tuple[str, ...]  # The mesh axes that split the experts.
  capacity: int  # The most slots that its experts get in one pass.


class SortedDispatch(Dispatch):
  """A dispatch that runs each expert on its own tokens only. Subclasses move the tokens.

  Attributes:
    row_tile: Each expert's rows are padded to a multiple of at most this.
    tpu_inner_tile: The block size along a matmul's contracted axis, in the TPU kernels.
    tpu_column_tile: The same along its output axis. For all three, None is the chip's default.
  """

  row_tile: int | None = None
  tpu_inner_tile: int | None = None
  tpu_column_tile: int | None = None

  _sorts_rows: ClassVar[bool] = True
  _three_d: ClassVar[bool] = False  # Whether tokens travel in that layout, where kernels take it.

  @nn.nowrap
  def one_pass(
    self, shard: Shard, tokens: jax.Array, routing: Routing, experts: ExpertBank
  ) -> jax.Array:
    """On one device: the result [n, D] for `tokens` [n, D], whose `routing` [n, K] fits."""
    raise NotImplementedError

  @nn.nowrap
  def _dispatch(
    self, x: jax.Array, routing: Routing, experts: ExpertBank
  ) -> tuple[jax.Array, jax.Array, jax.Array]:
    tiles, options = (self.row_tile, self.tpu_inner_tile, self.tpu_column_tile), self._options()
    _, width, hidden = experts.shape
    dtypes = self.token_dtype, options.matmul_dtype
    kernels = paths.take(
      ExpertsUse(x.dtype.name, width, hidden, *tiles, self._three_d, *dtypes)
    ).code
    peers = tuple(dict.fromkeys(sum(split_by((*TOKEN_AXES, 'experts')), ())))

    def on_device(x: jax.Array, routing: Routing, experts: ExpertBank, stacks: Any) -> Any:
      experts = map_weights(Stored.found_in, experts, stacks)
      turns = chunks.count_expert_chunks(experts.shape[0], self.chunk_experts)
      serve: chunks.Serve = functools.partial(self._in_passes, kernels, peers, 1 / turns)
      if self.chunk_tokens:
        serve = chunks.by_tokens(serve, self.chunk_tokens, options.remat)
      serve = chunks.by_experts(serve, turns, options.remat)
      tokens, ids, weights = (array.reshape(-1, array.shape[-1]) for array in (x, *routing))
      y, dropped, extra = serve(tokens, Routing(ids, weights), experts)
      return y.reshape(1, *x.shape), dropped, extra

    # Each piece of the hidden width gives a term. A psum inside would be repeated going backward.
    terms, dropped, extra = sharding.per_shard(
      on_device, (TOKEN_AXES, TOKEN_AXES, None, None), [('mlp', *TOKEN_AXES), (), ()]
    )(x, routing, experts, map_weights(operator.attrgetter('in_stack'), experts))
    return terms.sum(axis=0, dtype=x.dtype), dropped, extra

  @nn.nowrap
  def _in_passes(
    self,
    kernels: Kernels,
    peers: tuple[str, ...],
    share: float,
    tokens: jax.Array,
    routing: Routing,
    experts: ExpertBank,
  ) -> chunks.Served:
    """On one device. Under an even load, this `share` of the slots names an expert."""
    ids, expert_axes = routing.ids, sharding.mesh_axes('experts')
    most_slots, mean_slots = ids.size * sharding.num_shards('experts'), ids.size * share
    wanted = mean_slots * (self.buffer_factor or DEFAULT_BUFFER_FACTOR)
    capacity = math.ceil(min(wanted, most_slots))
    kernels = dataclasses.replace(kernels, fill=min(mean_slots / capacity, 1))
    shard = Shard(kernels, expert_axes, capacity)

    def one_pass(ids: jax.Array, inputs: tuple[jax.Array, jax.Array, ExpertBank]) -> jax.Array:
      tokens, weights, experts = inputs
      return self.one_pass(shard, tokens, Routing(ids, weights), experts)

    inputs, none = (tokens, routing.weights, experts), jnp.zeros((), jnp.int32)
    if capacity == most_slots:
      return chunks.Served(one_pass(ids, inputs), none, none)
    pass_of = passes.pass_of_slot(ids // experts.shape[0], capacity, expert_axes)
    if self.drop_overflow:
      dropped = jax.lax.psum(jnp.sum(pass_of > 0), peers)
      return chunks.Served(one_pass(jnp.where(pass_of > 0, -1, ids), inputs), dropped, none)
    extra = jax.lax.pmax(pass_of.max(), peers)
    y = passes.sum_of_passes(one_pass, ids, pass_of, 1 + extra, inputs)
    return chunks.Served(y, none, extra)

  @nn.nowrap
  def _objections(self) -> Iterator[str]:
    if self.buffer_factor is not None and not self.buffer_factor > 0:
      yield f'buffer_factor={self.buffer_factor} must be positive.'
    for name, unit in (('row_tile', 32), ('tpu_inner_tile', 128), ('tpu_column_tile', 128)):
      if (size := getattr(self, name)) is not None and (size <= 0 or size % unit):
        nearest = layout.round_up(max(size, 1), unit)
        yield f'{name}={size} must be a positive multiple of {unit}, such as {nearest}.'


def run_experts(
  ring: Ring, tokens: jax.Array, routing: Routing, experts: ExpertBank, capacity: int
) -> jax.Array:
  """Runs this device's experts on the `tokens` [n, ...] of the whole ring.

  `routing` [N, K] is that of the whole ring too, and numbers this device's experts from 0.
  """
  plan = ring.kernels.plan(routing.ids, experts.shape[0], capacity)
  if tile_by_tile.suits(ring, experts):
    y = tile_by_tile.run_experts(layout.flatten(tokens, ring.width), routing.weights, plan, experts)
    return layout.unflatten(y, tokens.shape[1:])
  x = ring.spread(tokens, plan)
  sides = frozenset({ring.width, experts.shape[2]})
  rows = SortedRows(ring.kernels, plan, plan.per_row(routing.weights), x.shape[1:], sides)
  return ring.collect(experts(rows, x), plan)
