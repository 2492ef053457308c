"""The base of the sparse dispatches, which sort tokens by expert into a buffer of fixed size."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.expert_parallel import chunks, overflow
from paxml_moe.expert_parallel.ring import Ring
from paxml_moe.expert_parallel.weights import for_this_device
from paxml_moe.kernels import backend, op_spec
from paxml_moe.kernels.expert_mlp import every_expert, layout
from paxml_moe.kernels.expert_mlp.api import expert_mlp
from paxml_moe.kernels.expert_mlp.case import ExpertOptions
from paxml_moe.kernels.expert_mlp.choice import ExpertsSpec
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.layers.moe.dispatch.base import Dispatch
from paxml_moe.layers.moe.experts import ExpertBank, Routing
from paxml_moe.sharding import Stored
from paxml_moe.sharding.storage import is_stored, map_weights, stacks_of

DEFAULT_BUFFER_FACTOR = 2.0


@dataclasses.dataclass(frozen=True)
class Shard:
  """The static settings of one device's part of a dispatch."""

  kernels: Kernels
  axes: tuple[str, ...]  # The mesh axes that split the experts.
  capacity: int  # How many (token, expert) pairs one device's buffer holds.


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
  # Whether n tokens of width D go between devices as [n, D / 128, 128], if the kernels allow it.
  _three_d: ClassVar[bool] = False
  # Whether the tokens are all-gathered, unsorted, across the expert-parallel devices.
  _gathers_tokens: ClassVar[bool] = False

  @nn.nowrap
  def one_pass(
    self, shard: Shard, tokens: jax.Array, routing: Routing, experts: ExpertBank
  ) -> jax.Array:
    """One device's output [n, D] for `tokens` [n, D]. `routing` [n, K] fits `shard.capacity`."""
    raise NotImplementedError

  @nn.nowrap
  def _dispatch(self, x: jax.Array, routing: Routing, experts: ExpertBank) -> overflow.Served:
    tiles, options = (self.row_tile, self.tpu_inner_tile, self.tpu_column_tile), self._options()
    _, width, hidden = experts.shape
    dtypes = self.token_dtype, options.matmul_dtype
    mlp_options = ExpertOptions.of(experts.for_kernels())
    spec = ExpertsSpec(x.dtype.name, width, hidden, *tiles, self._three_d, *dtypes, mlp_options)
    picks = self._picks_experts(routing, experts)
    if picks or self._runs_every_expert(x, routing, experts):
      kernels: Kernels = every_expert.EveryExpert(row_tile=0)
    else:
      kernels = op_spec.select(dataclasses.replace(spec, decodes=options.reads_cache)).code
    # Decoding drops no token, so that no sample depends on the rest of its batch.
    peers, drops = overflow.token_peers(), self.drop_overflow and not options.decoding

    def on_device(x: jax.Array, routing: Routing, experts: Any, stacks: Any) -> Any:
      experts = map_weights(Stored.found_in, experts, stacks)
      if picks:
        routing, experts = every_expert.picked(routing, experts)
      num_chunks = 1 if picks else chunks.count_expert_chunks(experts.shape[0], self.chunk_experts)

      def in_passes(tokens: jax.Array, routing: Routing, experts: Any) -> overflow.Served:
        shard = self._shard(kernels, routing.ids.size, share=1 / num_chunks)
        one_pass, inputs = functools.partial(self.one_pass, shard), (tokens, routing, experts)
        return overflow.serve(one_pass, inputs, shard.capacity, drops, peers)

      serve = chunks.by_tokens(in_passes, self.chunk_tokens, options.remat)
      serve = chunks.by_experts(serve, num_chunks, options.remat)
      tokens, ids, weights = (array.reshape(-1, array.shape[-1]) for array in (x, *routing))
      y, dropped, extra = serve(tokens, Routing(ids, weights), experts)
      return y.reshape(1, *x.shape), dropped, extra

    # Each tensor-parallel shard returns a partial sum, and they are added outside `per_shard`. A
    # psum inside it would be repeated in the backward pass.
    terms, dropped, extra = sharding.per_shard(
      on_device, (TOKEN_AXES, TOKEN_AXES, None, None), [('mlp', *TOKEN_AXES), (), ()]
    )(x, routing, experts, map_weights(operator.attrgetter('in_stack'), experts))
    return overflow.Served(terms.sum(axis=0, dtype=x.dtype), dropped, extra)

  @nn.nowrap
  def _runs_every_expert(self, x: jax.Array, routing: Routing, experts: ExpertBank) -> bool:
    """Whether this is a decoding step that is faster with no sort."""
    sequences, _, top_k = routing.ids.shape
    tokens = sequences // sharding.num_shards('batch') * sharding.num_shards('experts')
    # A dense matmul would copy a layer out of its stack, where the sorted kernels read it in place.
    stacks = [stack for weight in _weights_of(experts) for stack in stacks_of([weight])]
    is_in_stack = any(len(one.stack) > 1 for one in stacks) and not backend.is_one_cpu()
    return (
      self._may_skip_sort()
      and not is_in_stack
      and every_expert.suits(tokens, top_k, experts.shape[0], x.dtype)
    )

  @nn.nowrap
  def _picks_experts(self, routing: Routing, experts: ExpertBank) -> bool:
    """Whether this is a decoding step that leaves most of its quantized experts unused.

    The CPU's kernels unpack one expert at a time anyway.
    """
    return (
      self._may_skip_sort()
      and not backend.is_one_cpu()
      and routing.ids.size < experts.shape[0]
      and any(weight.is_quantized for weight in _weights_of(experts))
    )

  @nn.nowrap
  def _may_skip_sort(self) -> bool:
    options = self._options()
    return options.reads_cache and self._gathers_tokens and not options.matmul_dtype

  @nn.nowrap
  def _shard(self, kernels: Kernels, slots: int, share: float) -> Shard:
    """Sizes the buffer for `slots` routing ids per device, of which about `share` are not -1."""
    most_slots, mean_slots = slots * sharding.num_shards('experts'), slots * share
    wanted = mean_slots * (self.buffer_factor or DEFAULT_BUFFER_FACTOR)
    # A decoding step has few tokens, so each device gets the capacity to receive them all.
    capacity = most_slots if self._options().reads_cache else math.ceil(min(wanted, most_slots))
    kernels = dataclasses.replace(kernels, fill=min(mean_slots / capacity, 1))
    return Shard(kernels, sharding.mesh_axes('experts'), capacity)

  @nn.nowrap
  def _invalid_settings(self) -> Iterator[str]:
    yield from super()._invalid_settings()
    for name in ('buffer_factor', 'chunk_tokens', 'chunk_experts'):
      if (size := getattr(self, name)) is not None and not size > 0:
        yield f'{name}={size} must be positive.'
    for name, unit in (('row_tile', 32), ('tpu_inner_tile', 128), ('tpu_column_tile', 128)):
      if (size := getattr(self, name)) is not None and (size <= 0 or size % unit):
        nearest = layout.round_up(max(size, 1), unit)
        yield f'{name}={size} must be a positive multiple of {unit}, such as {nearest}.'


def _weights_of(experts: ExpertBank) -> list[Stored]:
  return list(filter(is_stored, jax.tree.leaves(experts, is_leaf=is_stored)))


def run_experts(
  ring: Ring, tokens: jax.Array, routing: Routing, experts: ExpertBank, capacity: int
) -> jax.Array:
  """Gathers the ring's `tokens` [n, ...], runs this device's experts, and scatters the results.

  `routing` [N, K] covers the gathered tokens, and numbers this device's experts from 0.
  """
  params, sorter = for_this_device(experts.for_kernels()), ring.sorter(capacity)
  return ring.scatter_results(expert_mlp(ring.gather_tokens(tokens), routing, params, sorter))
