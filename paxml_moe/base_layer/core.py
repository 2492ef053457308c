"""What a layer can declare and report: weights, losses, statistics, routes, noise and caches."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from paxml_moe import sharding
from paxml_moe.base_layer import cache, handoff, quantized
from paxml_moe.base_layer.remat import EVERYTHING, ROUTE_IDS, Remat
from paxml_moe.base_layer.variables import (
  AUX_LOSSES,
  BATCH_SUMS,
  CACHE,
  FACTS,
  FETCHED,
  FORCED_ROUTES,
  GRADIENT_SINKS,
  IN_STACK,
  PARAMS,
  PART_SUMS,
  RANDOM,
  ROUTES,
  STEP_RANDOM,
  SUMMARIES,
  UPDATE_SIGNALS,
  AuxLoss,
  Flops,
  Mark,
  RouteSpec,
)
from paxml_moe.context import TOKEN_AXES, Context
from paxml_moe.data.batch import NO_EXPERT, ROUTE_LIVE
from paxml_moe.errors import UserError
from paxml_moe.kernels import backend, dense
from paxml_moe.metrics import Max, Mean, Statistic, Sum
from paxml_moe.sharding import Axes, Stored
from paxml_moe.sharding.axes import as_spec
from paxml_moe.sharding.ops import by_rows, reshard
from paxml_moe.sharding.storage import InStack, xla_can_prefetch
from paxml_moe.weights import Initializer, WeightSpec


@dataclasses.dataclass(frozen=True)
class RunOptions:
  """Options that a `Stack` passes to the layers in it. The defaults apply outside any stack."""

  remat: Remat = Remat(EVERYTHING)
  matmul_dtype: str | None = None
  prefetch: bool = False
  decoding: bool = False
  reads_cache: bool = False


_OUTSIDE = RunOptions()


class LayerCore(nn.Module):
  """The methods of `Layer` that declare weights and report side outputs, without `child`."""

  @nn.nowrap
  def weight(
    self,
    name: str,
    shape: Sequence[int],
    axes: Axes,
    init: Initializer,
    cast: DTypeLike | None = None,
    **spec: Any,
  ) -> jax.Array:
    """Declares a weight, and returns it cast and all-gathered for use.

    Args:
      name: Unique in this layer. By default, no weight decay applies if it ends in 'bias'.
      shape: The weight's global shape.
      axes: The logical axis of each dimension.
      init: The initializer, called as `init(key, shape, dtype)`.
      cast: The dtype to compute in. It is cast before it is gathered from other devices.
      **spec: Further fields of `WeightSpec`, such as `role`.
    """
    return self._gathered(name, self.stored_weight(name, shape, axes, init, cast, **spec))

  @nn.nowrap
  def stored_weight(
    self,
    name: str,
    shape: Sequence[int],
    axes: Axes,
    init: Initializer,
    cast: DTypeLike | None = None,
    **spec: Any,
  ) -> Stored:
    """Like `weight`, but leaves it FSDP-sharded, for a kernel that gathers it in `per_shard`."""
    axes = (*axes, *[None] * (len(shape) - len(axes)))
    declared = WeightSpec(tuple(shape), axes, init, **spec)
    if declared.decay is None and name.endswith('bias'):
      declared = dataclasses.replace(declared, decay=False)
    if cast is not None and jnp.dtype(cast) != jnp.dtype(declared.dtype):
      declared = dataclasses.replace(declared, cast=jnp.dtype(cast))
    if declared.role == 'trained' and self.is_frozen():
      declared = dataclasses.replace(declared, role='frozen')
    if not self.has_variable(PARAMS, name):
      if not self.is_mutable_collection(PARAMS):
        raise KeyError(f'No value for the weight {"/".join((*self.path, name))}.')
      self.put_variable(PARAMS, name, init(self.make_rng(PARAMS), declared.shape, declared.dtype))
    self.record(name, declared)
    value: Any = self.get_variable(PARAMS, name)
    in_stack: Any = self.get_variable(IN_STACK, name)
    if quantized.is_quantized(value):
      declared = dataclasses.replace(declared, quantized=value.format)
      value, in_stack = value.held, in_stack and in_stack.held
    if value.shape != declared.held.shape:
      raise ValueError(f'Weight {name} has shape {value.shape}, not {declared.held.shape}.')
    if in_stack is None and self._options().reads_cache and backend.is_one_device():
      # In decoding a layer may have its own array, so add a layer axis of size 1. Indexing that
      # axis avoids a copy that XLA would make on a CPU.
      in_stack = InStack(value[None], jnp.int32(0))
    if declared.quantized:
      return quantized.unpacked(value, in_stack, declared, self._name_in_block(name))
    if declared.role != 'trained':
      value, in_stack = jax.lax.stop_gradient((value, in_stack))
    value = cast_for_use(value, declared)
    if self.has_variable(GRADIENT_SINKS, name):
      value = send_gradient(value, self.get_variable(GRADIENT_SINKS, name))
    stored = as_stored(value, axes).replace(name=self._name_in_block(name))
    prepare = functools.partial(cast_for_use, spec=declared)
    return stored.found_in(in_stack and in_stack.replace(cast=prepare))

  @nn.nowrap
  def _times_weight(
    self, subscripts: str, x: jax.Array, name: str, weight: Stored, exact_in: Any = None
  ) -> jax.Array:
    """An einsum of x [B, T, ...] and the weight `name`, quantized if MATMUL_DTYPE is set.

    Passing the activations' dtype as `exact_in` asks for float32 accuracy, and no quantization.
    Inside a block, remat policies can save the result under the weight's name without '.kernel'.
    """
    dtype = self._options().matmul_dtype if exact_in is None else None
    late = self._options().prefetch and xla_can_prefetch(backend.current().name)
    y = dense.project(subscripts, x, weight, self._gathered(name, weight), dtype, exact_in, late)
    if self._options() is _OUTSIDE:
      return y
    return checkpoint_name(y, weight.name.removesuffix('.kernel'))

  @nn.nowrap
  def is_frozen(self) -> bool:
    """Override this to freeze all the weights of a layer and of its children."""
    return isinstance(self.parent, LayerCore) and self.parent.is_frozen()

  @nn.nowrap
  def add_aux_loss(
    self, name: str, losses: jax.Array, ctx: Context, over_layers: Literal['mean', 'sum'] = 'mean'
  ) -> None:
    """Adds an auxiliary loss: the mean of `losses` over the global batch's non-padding tokens.

    Args:
      name: The name that the loss is reported under. Layers that share a name share one loss.
      losses: The weighted loss: [B, T] per token, [B, 1] per sequence, or a scalar. A sequence's
        loss must not depend on other sequences. If it does, use `add_pooled_loss`.
      ctx: Gives the padding mask.
      over_layers: How the layers that share `name` are combined.
    """
    total = jnp.where(ctx.token_mask, losses.astype(jnp.float32), 0).sum()
    self._emit(AUX_LOSSES, name, AuxLoss(total, over_layers))

  @nn.nowrap
  def add_pooled_loss(
    self, name: str, loss: Callable[..., jax.Array], values: Sequence[jax.Array], ctx: Context
  ) -> None:
    """Adds the scalar `loss(*means)`, given the global-batch mean of each value [B, T, ...].

    Padding is ignored. With gradient accumulation, an extra forward pass finds the means first.
    """
    self.record(f'_{name}', Mark.POOLS_LOSS)

    def total(value: jax.Array) -> jax.Array:
      real = jnp.expand_dims(ctx.token_mask, range(2, value.ndim))
      return jnp.where(real, value.astype(jnp.float32), 0).sum((0, 1))

    count, *sums = map(total, (ctx.token_mask, *values))
    self._emit(PART_SUMS, name, Sum(jax.lax.stop_gradient((count, *sums))))
    means = [part / jnp.maximum(count, 1) for part in sums]
    batch: Sum | None = self.get_variable(BATCH_SUMS, name)
    if batch is not None:
      # With gradient accumulation, each mean has the global batch's value but this microbatch's
      # gradient. `add_aux_loss` then weights the loss by this microbatch's share of the tokens.
      count, *sums = batch.total
      means = [
        batch_sum / jnp.maximum(count, 1) + (mean - jax.lax.stop_gradient(mean))
        for batch_sum, mean in zip(sums, means, strict=True)
      ]
    self.add_aux_loss(name, loss(*means), ctx)

  @nn.nowrap
  def token_noise(self, draw: Callable[..., jax.Array], shape: Sequence[int], ctx: Context) -> Any:
    """Samples noise [B, T, *shape] by calling `draw(key, shape)` for each token. Training only.

    A token's noise depends on the seed, the step, the layer, the call and its index in the global
    batch. It does not depend on the sharding, or on the number of microbatches.
    """
    if ctx.token_index is None:
      raise UserError(f'{type(self).__name__} may sample noise only if `ctx.training`.')

    def local(bits: jax.Array, indices: jax.Array) -> jax.Array:
      key = jax.random.wrap_key_data(bits, impl='threefry2x32')
      return jax.vmap(jax.vmap(lambda at: draw(jax.random.fold_in(key, at), tuple(shape))))(indices)

    bits = jax.random.key_data(self.step_key())
    return sharding.per_shard(local, (None, TOKEN_AXES), TOKEN_AXES)(bits, ctx.token_index)

  @nn.nowrap
  def make_rng(self, name: str = PARAMS) -> jax.Array:
    """A random key that is unique to this step, microbatch, layer and call."""
    is_own_stream = name != RANDOM and self.has_rng(name)
    return super().make_rng(name) if is_own_stream else self._next_keys()[0]

  @nn.nowrap
  def step_key(self) -> jax.Array:
    """Like `make_rng`, but all microbatches of a step get the same key, as weight noise needs."""
    return self._next_keys()[1]

  @nn.nowrap
  def add_summary(self, name: str, statistic: Statistic) -> None:
    """Reports a `Sum`, `Mean` or `Max`, both per layer and merged over layers that use `name`."""
    self._emit(SUMMARIES, name, jax.lax.stop_gradient(statistic))

  @nn.nowrap
  def add_update_signal(self, name: str, signal: jax.Array) -> None:
    """Passes `signal`, summed over the global batch, to the `update` rule of the buffer `name`."""
    self._emit(UPDATE_SIGNALS, name, Sum(jax.lax.stop_gradient(signal)))

  @nn.nowrap
  def shrink_child(self, name: str, divisor: jax.Array) -> None:
    """After this step's update, divides the child's weights [..., N, H] by `divisor` [N, H].

    If microbatches or replicas give different divisors, the largest is used.
    """
    self._emit(UPDATE_SIGNALS, name, Max(jax.lax.stop_gradient(divisor)))

  @nn.nowrap
  def count_flops(self, count: float) -> None:
    """Declares this layer's own forward matmul FLOPs, not counting those of its children."""
    if self.is_mutable_collection(FACTS):
      so_far = self.get_variable(FACTS, '_flops', Flops(0))
      self.record('_flops', Flops(so_far.count + count))

  @nn.nowrap
  def replayable(self, ids: jax.Array, num_experts: int, ctx: Context) -> jax.Array:
    """Returns the expert ids [B, T, K] to use: `ids`, unless the batch has routes to replay.

    An id is -1 on padding, and in a top-k slot that is unused. The result is also recorded, so that
    a sampler can return it.
    """
    self.record('ids', RouteSpec(ids.shape[-1], num_experts))
    real = ctx.token_mask[..., None]
    forced: jax.Array | None = self.get_variable(FORCED_ROUTES, 'ids')
    if forced is not None:
      agreed = (forced[..., :, None] == ids[..., None, :]).any(-1)
      self.add_summary('replay_mismatch', Mean.of(~agreed, real & (forced >= 0)))
      ids = jnp.where(forced == ROUTE_LIVE, ids, forced)
    ids = checkpoint_name(jnp.where(real, ids, NO_EXPERT), ROUTE_IDS)
    self._emit(ROUTES, 'ids', ids)
    return ids

  @nn.nowrap
  def history(
    self, name: str, x: jax.Array, axes: Axes, ctx: Context, window: int | None = None
  ) -> jax.Array:
    """A KV cache. Returns x [B, T, ...] itself, or for a new token the cache with x appended.

    The cache [B, S, ...] has a slot for each position of `ctx.history`. With a `window`, it has at
    most that many slots, and position p is in slot p % S.
    """
    if ctx.cache_size is None:
      return x
    newest, size = ctx.positions[:, -1], min(window or ctx.cache_size, ctx.cache_size)
    if not ctx.reads_cache:
      self.remember(name, cache.filled(x, x.shape[1] - 1 - newest, newest, size, axes))
      return x
    self.remember(name, extended := cache.written(self.recall(name), x, newest % size, axes))
    return extended

  @nn.nowrap
  def recall(self, name: str) -> Any:
    """The state that the previous decoding call gave `remember`. None in prefill and training."""
    return self.get_variable(CACHE, name)

  @nn.nowrap
  def remember(self, name: str, state: Any) -> None:
    """Keeps state of a fixed shape for the next decoding call. Does nothing in training."""
    if self.is_mutable_collection(CACHE):
      self.put_variable(CACHE, name, state)

  @nn.nowrap
  def handoffs(self, x: jax.Array, ctx: Context) -> handoff.Declared:
    """Override this to declare the shape [B, T, ...] and dtype of each array for `hand_on`.

    The stack asks before any block runs, and x [B, T, D] is its input. So this can use the layer's
    fields, but not its weights or children.
    """
    return {}

  @nn.nowrap
  def hand_on(self, name: str, value: jax.Array) -> None:
    """Passes `value` [B, T, ...] to all later layers of the stack, until another replaces it."""
    handoff.give(name, value)

  @nn.nowrap
  def handed(self, name: str) -> jax.Array:
    """What the last layer to call `hand_on` with this name passed. Gradients flow back to it."""
    # A pipeline traces blocks out of order, but the trace that creates the weights never does.
    return handoff.take(name, traced_in_order=self.is_mutable_collection(PARAMS))

  @nn.nowrap
  def record(self, name: str, fact: Any) -> None:
    """Records static information, such as a `WeightSpec`, for `Blueprint` to collect."""
    if self.is_mutable_collection(FACTS):
      self.put_variable(FACTS, name, fact)

  @nn.nowrap
  def _options(self) -> RunOptions:
    return self.parent._options() if isinstance(self.parent, LayerCore) else _OUTSIDE

  @nn.nowrap
  def _name_in_block(self, name: str) -> str:
    return '.'.join((*self.path[1:], name))  # `path[0]` is the name of the enclosing block.

  @nn.nowrap
  def _gathered(self, name: str, weight: Stored) -> jax.Array:
    gathered = sharding.constrain(weight.value, weight.axes)
    fetched: jax.Array | None = self.get_variable(FETCHED, name)
    return gathered if fetched is None else send_gradient(fetched, gathered)

  @nn.nowrap
  def _next_keys(self) -> tuple[jax.Array, jax.Array]:
    """Returns a new key for this microbatch, and a new key that all microbatches share."""
    key = super().make_rng(RANDOM)
    return key, super().make_rng(STEP_RANDOM) if self.has_rng(STEP_RANDOM) else key

  @nn.nowrap
  def _emit(self, collection: str, name: str, value: Any) -> None:
    if not self.is_mutable_collection(collection):
      return
    if self.has_variable(collection, name):
      raise ValueError(f'{"/".join(self.path)} gives {name!r} to {collection} twice in one call.')
    self.put_variable(collection, name, value)


def with_microbatch_key(keys: Mapping[str, jax.Array], ctx: Context) -> dict[str, jax.Array]:
  """Adds this microbatch's `RANDOM` key, derived from the `STEP_RANDOM` key if there is one."""
  if STEP_RANDOM not in keys:
    return dict(keys)
  # Each microbatch and data-parallel replica starts at a different token of the global batch, so
  # that token's index makes its key unique. A child layer run in evaluation mode has no index.
  first_token = 0 if ctx.token_index is None else ctx.token_index.min()
  return {**keys, RANDOM: jax.random.fold_in(keys[STEP_RANDOM], first_token)}


def cast_for_use(value: jax.Array, spec: WeightSpec) -> jax.Array:
  """Casts a stored weight to its compute dtype.

  XLA would hoist a plain bfloat16 cast out of the layer scan, and so copy the weights of all
  layers. `reduce_precision` prevents that.
  """
  if value.dtype == jnp.uint16 != spec.dtype:  # A bfloat16 weight that `as_bits` viewed as uint16.
    value = value.view(jnp.bfloat16)
  if (value.dtype, spec.cast) == (jnp.float32, jnp.bfloat16):
    value = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7)
  return value.astype(spec.dtype if spec.cast is None else spec.cast)


def as_bits(stacked: jax.Array) -> jax.Array:
  """On a CPU, views stacked bfloat16 weights as uint16, or XLA upcasts all layers to slice one."""
  is_widened = stacked.dtype == jnp.bfloat16 and backend.current().name == 'cpu'
  return stacked.view(jnp.uint16) if is_widened else stacked


def as_stored(value: jax.Array, axes: Axes) -> Stored:
  stored = Stored.of(value, axes)
  value = reshard(value, as_spec(stored.split))
  if any(stored.fsdp_split) and backend.current().name == 'gpu':
    # Without a fixed row-major layout, XLA transposes each weight to all-gather its last axis.
    value = by_rows(value)
  return stored.replace(value=value)


@jax.custom_jvp
def send_gradient(value: jax.Array, sink: jax.Array) -> jax.Array:
  """Returns `value`, but sends its gradient to `sink`. The sink's own value is never read."""
  return value


send_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
