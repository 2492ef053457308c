"""Wraps a third-party Linen module, such as a Praxis layer, so that it can be a `Layer`'s child.

Its variables become our weights, and its auxiliary losses and scalar summaries are reported with
ours. It runs under automatic sharding, so it needs no sharding annotations. Updates to its
non-trainable variables are averaged over the microbatches, and stored after the step.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jax.sharding import PartitionSpec

from paxml_moe.base_layer.core import LayerCore
from paxml_moe.base_layer.variables import PARAMS, RANDOM, STEP_RANDOM
from paxml_moe.context import TOKEN_AXES, Context
from paxml_moe.errors import UserError
from paxml_moe.kernels import op_spec
from paxml_moe.metrics import Mean
from paxml_moe.sharding import Axes, axes, ops

# Praxis's names for two Linen collections, and for its RNG stream.
_AUX_LOSSES, _SUMMARIES, _PRAXIS_RANDOM = 'aux_loss', 'summaries', 'random'
# Our logical axis for each of Pax's mesh axes. Pax's 'replica' axis does not shard weights.
_LOGICAL_AXES = {'data': 'embed', 'fsdp': 'embed', 'mdl': 'mlp', 'tensor': 'mlp'}
_PAX_MESH_AXES = ('replica', 'data', 'mdl')

Path = tuple[str, ...]


class Foreign(LayerCore):
  """The wrapper. It takes the wrapped module's arguments, and shards the result as [B, T, ...]."""

  # Returns the wrapped module. Linen would make a submodule of a field that held the module itself.
  unbound: Callable[[], nn.Module]

  def __call__(self, x: jax.Array, ctx: Any = None, *rest: Any) -> Any:
    module = self.unbound()
    is_context = isinstance(ctx, Context)
    args = (x,) if ctx is None or (is_context and not takes_context(module)) else (x, ctx, *rest)
    is_step = self.has_rng(STEP_RANDOM)
    training = ctx.training if is_context else is_step
    # Jobs started by release 0.1.0 or 0.2.0 have no `STEP_RANDOM` stream. They must resume with the
    # same losses, so they never update non-trainable variables.
    call = _Call(module, args, training, may_write=is_step or not training)
    variables = {
      path: self._declare(call, path, box) for path, box in call.abstract_variables().items()
    }
    if (dtype := self._options().matmul_dtype) and any(var.ndim > 1 for var in variables.values()):
      op_spec.select(
        op_spec.XlaOnlySpec(type(module).__name__, f'not in {dtype}', 'it is not a Layer')
      )
    arrays = [leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)]
    out_specs = (axes.spec(TOKEN_AXES), PartitionSpec())
    apply = ops.auto_sharded(call.apply, out_specs)
    key = self.make_rng(RANDOM) if self.has_rng(RANDOM) else None
    y, (losses, summaries, changes) = apply(variables, arrays, key)
    for (_, *names), change in changes.items():
      change = change if is_step else jnp.zeros_like(change)
      self.add_update_signal('/'.join(names), jnp.stack([change, jnp.ones_like(change)], -1))
    if losses and not is_context:
      raise UserError(
        f'{type(module).__name__} has auxiliary losses, but is called without a `ctx`.'
      )
    for name, loss in losses.items():
      self.add_aux_loss(name, loss, ctx, over_layers='sum')  # Pax sums aux losses over layers.
    for name, value in summaries.items():
      self.add_summary(name, Mean.of(value, ctx.token_mask if is_context else jnp.ones(())))
    return jax.tree.map(lambda part: part.astype(x.dtype), y)

  @nn.nowrap
  def _declare(self, call: '_Call', path: Path, box: Any) -> jax.Array:
    collection, *names = path
    array = nn.meta.unbox(box)
    return self.weight(
      '/'.join(names),
      array.shape,
      _logical_axes(box, call.module, array.ndim),
      # `init` computes all the module's variables, and XLA drops all but the one at `path`.
      lambda key, *_: nn.meta.unbox(call.init(key)[path]),
      dtype=array.dtype,
      role='trained' if collection == PARAMS else 'buffer',
      update=None if collection == PARAMS else _add_mean_change,
    )


def takes_context(module: nn.Module) -> bool:
  """Whether a module can be called as `module(x, ctx)`."""
  _, _, *rest = inspect.signature(type(module).__call__).parameters.values()
  return bool(rest) and (rest[0].name == 'ctx' or rest[0].default is inspect.Parameter.empty)


class _Call:
  """Runs a module's `init` and `apply` with the array shapes and static arguments of one call."""

  def __init__(
    self, module: nn.Module, args: tuple[Any, ...], training: bool, may_write: bool
  ) -> None:
    self.module, self._training, self._may_write = module, training, may_write
    self._args = _map_leaves(jax.Array, lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)

  def init(self, key: jax.Array) -> dict[Path, Any]:
    zeros = _map_leaves(jax.ShapeDtypeStruct, jnp.zeros_like, self._args)
    with self._praxis_context():
      # Praxis's `init` would strip the sharding annotations, and `init_with_output` keeps them.
      _, variables = self.module.init_with_output(key, *zeros)
    kept = {name: tree for name, tree in variables.items() if name not in (_AUX_LOSSES, _SUMMARIES)}
    return traverse_util.flatten_dict(kept)

  def abstract_variables(self) -> dict[Path, Any]:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
      return jax.eval_shape(lambda: self.init(jax.random.key(0)))

  def apply(
    self, variables: dict[Path, jax.Array], arrays: list[Any], key: jax.Array | None
  ) -> Any:
    """Returns the result, with its losses, its scalar summaries and the changes to its state."""
    state = {path: value for path, value in variables.items() if path[0] != PARAMS}
    given = iter(arrays)
    with self._praxis_context():
      y, written = self.module.apply(
        traverse_util.unflatten_dict(variables),
        *_map_leaves(jax.ShapeDtypeStruct, lambda _: next(given), self._args),
        rngs={} if key is None else {RANDOM: key, _PRAXIS_RANDOM: jax.random.fold_in(key, 1)},
        mutable=[_AUX_LOSSES, _SUMMARIES, *{path[0] for path in state if self._may_write}],
      )
    losses, summaries = (
      traverse_util.flatten_dict(written.get(name, {}), sep='/')
      for name in (_AUX_LOSSES, _SUMMARIES)
    )
    # Praxis stores a loss as (value, weight), and Pax trains on the value. `sow` stores a tuple.
    totals = {
      name: sum(map(jnp.sum, jax.tree.leaves(getattr(loss, 'value', loss))))
      for name, loss in losses.items()
    }
    scalars = {
      name.removesuffix('_scalar'): jnp.mean(value)
      for name, value in summaries.items()
      if name.endswith('_scalar')
    }
    after = state | traverse_util.flatten_dict(nn.meta.unbox(written))
    changes = {path: _change(before, after[path]) for path, before in state.items()}
    return y, (totals, scalars, changes)

  def _praxis_context(self) -> contextlib.AbstractContextManager[Any]:
    if (praxis := sys.modules.get('praxis.base_layer')) is None:
      return contextlib.nullcontext()
    settings = praxis.JaxContext.HParams(do_eval=not self._training)
    return praxis.JaxContext.new_context(hparams=settings)


def _map_leaves(kind: type, fn: Callable[[Any], Any], tree: Any) -> Any:
  return jax.tree.map(lambda leaf: fn(leaf) if isinstance(leaf, kind) else leaf, tree)


def _change(before: jax.Array, after: jax.Array) -> jax.Array:
  """`after - before`, but 0 and not NaN where an infinity is unchanged, as in a constant mask."""
  dtype = jnp.float32 if jnp.issubdtype(before.dtype, jnp.floating) else jnp.int32
  return jnp.where(after == before, 0, jnp.asarray(after, dtype) - before.astype(dtype))


def _add_mean_change(value: jax.Array, signal: jax.Array) -> jax.Array:
  """`signal` [..., 2] has the sum of the microbatches' changes to `value`, and their number."""
  total, count = signal[..., 0], signal[..., 1]
  mean = total / count if jnp.issubdtype(total.dtype, jnp.floating) else total // count
  return (value + mean).astype(value.dtype)


def _logical_axes(box: Any, module: nn.Module, rank: int) -> Axes:
  """A weight's logical axes, from Praxis's split-dims mapping or `nn.with_partitioning`."""
  names = getattr(
    getattr(box, 'meta', None), 'tensor_split_dims_mapping', getattr(box, 'names', None)
  )
  mesh_names = getattr(module, 'mesh_axis_names', None) or _PAX_MESH_AXES

  def logical(entry: Any) -> str | None:
    if isinstance(entry, list | tuple):
      return next(filter(None, map(logical, reversed(entry))), None)
    if isinstance(entry, int):
      return logical(mesh_names[entry]) if entry >= 0 else None
    if entry in (None, 'replica') or entry in axes.TABLE:
      return None if entry == 'replica' else entry
    if entry not in _LOGICAL_AXES:
      raise UserError(f'{type(module).__name__} splits a weight over the unknown axis {entry!r}.')
    return _LOGICAL_AXES[entry]

  return tuple(map(logical, names or [None] * rank))
