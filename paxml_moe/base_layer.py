"""The base of every layer: a Linen module with child templates and logically sharded weights.

All that leaves a layer beside its result goes through a Linen collection. `Repeat` slices and
stacks every collection alike, so none of it depends on scan or remat.
"""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jax.typing import DTypeLike

from paxml_moe import sharding
from paxml_moe.context import Context
from paxml_moe.data.batch import NO_EXPERT, ROUTE_LIVE
from paxml_moe.metrics import Mean, Statistic, Sum
from paxml_moe.sharding import Axes, Stored
from paxml_moe.sharding.axes import as_spec
from paxml_moe.sharding.ops import lay_out
from paxml_moe.templates import Template, instantiate, template
from paxml_moe.weights import Initializer, WeightSpec

__all__ = ['Context', 'Layer', 'Template', 'template']

PARAMS = 'params'
FACTS = 'facts'  # Static records, written while initializing: WeightSpec, Flops and others.
AUX_LOSSES = 'aux_losses'
SUMMARIES = 'summaries'
UPDATE_SIGNALS = 'update_signals'
ROUTES = 'routes'
FORCED_ROUTES = 'forced_routes'
CACHE = 'cache'
GRADIENT_SINKS = 'gradient_sinks'  # Arrays that get a weight's gradient in its place.
COLLECTIONS = (
  *(PARAMS, FORCED_ROUTES, GRADIENT_SINKS),
  *(FACTS, AUX_LOSSES, SUMMARIES, UPDATE_SIGNALS, ROUTES, CACHE),
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Stacked:
  """Says that all variables under a child have a leading axis, over these layers of the model."""

  child: str
  layers: tuple[int, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Flops:
  """Of one layer's forward pass on the whole input."""

  count: float


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RouteSpec:
  top_k: int
  num_experts: int


@struct.dataclass
class AuxLoss:
  total: jax.Array  # Summed over real tokens; the trainer divides by those of the whole batch.
  over_layers: Literal['mean', 'sum'] = struct.field(pytree_node=False, default='mean')


class Layer(nn.Module):
  """Subclass this, declare settings as fields, and write a compact `__call__`."""

  @nn.nowrap
  def child(self, name: str, tpl: Template) -> Any:
    """Builds a child from its template. Linen modules from elsewhere, such as Praxis, work too."""
    module = tpl if isinstance(tpl, nn.Module) else _build_unbound(tpl)
    if isinstance(module, Layer):
      return module.clone(parent=self, name=name)
    from paxml_moe.foreign import Foreign  # It is a Layer itself.

    return Foreign.around(module, parent=self, name=name)

  @nn.nowrap
  def apply_child(self, name: str, tpl: Template | None, x: Any, ctx: Context) -> Any:
    """Passes x through an optional child, which gets `ctx` only if its call has a place for it."""
    if tpl is None:
      return x
    child = self.child(name, tpl)
    return child(x, ctx) if takes_context(child) else child(x)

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
    """Declares a weight, and returns it ready for use.

    Args:
      name: Unique in this layer.
      shape: Its shape.
      axes: Its logical axes.
      init: `init(key, shape, dtype)` draws it.
      cast: The dtype to compute in. It is cast before it is gathered from other devices.
      **spec: Further fields of `WeightSpec`, such as `role`.
    """
    stored = self.stored_weight(name, shape, axes, init, cast, **spec)
    return sharding.constrain(stored.value, axes)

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
    """Like `weight`, for a kernel that gathers it piece by piece inside `per_shard`."""
    axes = (*axes, *[None] * (len(shape) - len(axes)))
    declared = WeightSpec(tuple(shape), axes, init, **spec)
    if cast is not None and jnp.dtype(cast) != jnp.dtype(declared.dtype):
      declared = dataclasses.replace(declared, cast=jnp.dtype(cast))
    if declared.role == 'trained' and self.is_frozen():
      declared = dataclasses.replace(declared, role='frozen')
    if not self.has_variable(PARAMS, name):
      if not self.is_mutable_collection(PARAMS):
        raise KeyError(f'No value for the weight {"/".join((*self.path, name))}.')
      self.put_variable(PARAMS, name, init(self.make_rng(PARAMS), declared.shape, declared.dtype))
    self.record(name, declared)
    value: jax.Array = self.get_variable(PARAMS, name)
    if value.shape != declared.shape:
      raise ValueError(f'Weight {name} has shape {value.shape}, not {declared.shape}.')
    if declared.role != 'trained':
      value = jax.lax.stop_gradient(value)
    value = value if declared.cast is None else _cast_here(value, declared.cast)
    if self.has_variable(GRADIENT_SINKS, name):
      value = _send_gradient(value, self.get_variable(GRADIENT_SINKS, name))
    stored = Stored.of(value, axes)
    return stored.replace(value=lay_out(stored.value, as_spec(stored.split)))

  @nn.nowrap
  def is_frozen(self) -> bool:
    """Override this to declare frozen all the weights of a layer and of its children."""
    return isinstance(self.parent, Layer) and self.parent.is_frozen()

  @nn.nowrap
  def add_aux_loss(
    self, name: str, losses: jax.Array, ctx: Context, over_layers: Literal['mean', 'sum'] = 'mean'
  ) -> None:
    """Adds a term to the objective: the mean of `losses` over the real tokens of the whole batch.

    Args:
      name: Layers that use the same name make one term, which is reported under it.
      losses: With its weight applied: [B, T] for each token, [B, 1] for each row, or a scalar.
      ctx: Says which tokens are real.
      over_layers: How the layers that share `name` are combined.
    """
    total = jnp.where(ctx.token_mask, losses.astype(jnp.float32), 0).sum()
    self._emit(AUX_LOSSES, name, AuxLoss(total, over_layers))

  @nn.nowrap
  def add_summary(self, name: str, statistic: Statistic) -> None:
    """Reports a `Sum`, `Mean` or `Max` for this layer, and merged over all that use `name`."""
    self._emit(SUMMARIES, name, jax.lax.stop_gradient(statistic))

  @nn.nowrap
  def add_update_signal(self, name: str, signal: jax.Array) -> None:
    """Feeds the `update` rule of the buffer `name`. Signals are summed over the whole batch."""
    self._emit(UPDATE_SIGNALS, name, Sum(jax.lax.stop_gradient(signal)))

  @nn.nowrap
  def count_flops(self, count: float) -> None:
    """Declares forward matmul FLOPs that this layer spends itself, its children's left out."""
    if self.is_mutable_collection(FACTS):
      so_far = self.get_variable(FACTS, '_flops', Flops(0))
      self.record('_flops', Flops(so_far.count + count))

  @nn.nowrap
  def replayable(self, ids: jax.Array, num_experts: int, ctx: Context) -> jax.Array:
    """Returns the expert ids [B, T, K] to use: these, or those that the batch forces.

    They are -1 on padding and in a slot that has no weight, and are recorded for the caller.
    """
    self.record('ids', RouteSpec(ids.shape[-1], num_experts))
    real = ctx.token_mask[..., None]
    forced: jax.Array | None = self.get_variable(FORCED_ROUTES, 'ids')
    if forced is not None:
      agreed = (forced[..., :, None] == ids[..., None, :]).any(-1)
      self.add_summary('replay_mismatch', Mean.of(~agreed, real & (forced >= 0)))
      ids = jnp.where(forced == ROUTE_LIVE, ids, forced)
    ids = jnp.where(real, ids, NO_EXPERT)
    self._emit(ROUTES, 'ids', ids)
    return ids

  @nn.nowrap
  def history(self, name: str, x: jax.Array, axes: Axes, ctx: Context) -> jax.Array:
    """x [B, T, ...] at every place of `ctx.history`: x itself, or a cache of it when decoding."""
    if ctx.offset is None:
      return x
    cache = self.recall(name)
    if cache is None:
      cache = sharding.zeros((*ctx.history.segment_ids.shape, *x.shape[2:]), x.dtype, axes)
    cache = jax.lax.dynamic_update_slice_in_dim(cache, sharding.constrain(x, axes), ctx.offset, 1)
    self.remember(name, cache)
    return cache

  @nn.nowrap
  def recall(self, name: str) -> Any:
    """What the previous decoding call passed to `remember`. None on the prompt, and in training."""
    return self.get_variable(CACHE, name)

  @nn.nowrap
  def remember(self, name: str, state: Any) -> None:
    """Keeps state of a fixed shape for the next decoding call. Does nothing in training."""
    if self.is_mutable_collection(CACHE):
      self.put_variable(CACHE, name, state)

  @nn.nowrap
  def record(self, name: str, fact: Any) -> None:
    """Notes a static fact for the model's blueprint."""
    if self.is_mutable_collection(FACTS):
      self.put_variable(FACTS, name, fact)

  @nn.nowrap
  def _emit(self, collection: str, name: str, value: Any) -> None:
    if not self.is_mutable_collection(collection):
      return
    if self.has_variable(collection, name):
      raise ValueError(f'{"/".join(self.path)} gives {name!r} to {collection} twice in one call.')
    self.put_variable(collection, name, value)


def takes_context(module: nn.Module) -> bool:
  """Whether a module can be called as `module(x, ctx)`."""
  _, _, *rest = inspect.signature(type(module).__call__).parameters.values()
  return bool(rest) and (rest[0].name == 'ctx' or rest[0].default is inspect.Parameter.empty)


def _cast_here(value: jax.Array, dtype: DTypeLike) -> jax.Array:
  """XLA would move a plain cast to bfloat16 out of the loop over layers, and copy the stack."""
  if (value.dtype, dtype) == (jnp.float32, jnp.bfloat16):
    value = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7)
  return value.astype(dtype)


@jax.custom_jvp
def _send_gradient(value: jax.Array, sink: jax.Array) -> jax.Array:
  """`value`, whose gradient goes to `sink`. Nothing reads the sink, so it takes no memory."""
  return value


_send_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _build_unbound(tpl: Template) -> nn.Module:
  # Linen adopts every module that is made inside a compact method, under a name of its own.
  stack = nn.module._context.module_stack
  stack.append(None)
  try:
    module = instantiate(tpl)
  finally:
    stack.pop()
  if not isinstance(module, nn.Module):
    raise TypeError(f'A template must build a Linen module, but this builds {module!r}.')
  return module
