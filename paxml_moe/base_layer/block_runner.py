"""Runs a block as a pure function of one layer's variables, so that a scan can call it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn
from flax.core import unfreeze
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.base_layer import handoff, quantized, remat
from paxml_moe.base_layer.core import RunOptions, with_microbatch_key
from paxml_moe.base_layer.layer import Layer
from paxml_moe.base_layer.variables import COLLECTIONS, LAYER_OUTPUTS, PARAMS
from paxml_moe.context import Context
from paxml_moe.templates import Template
from paxml_moe.utils.scopes import Scoped

Variables = dict[str, Any]
"""The Linen variables of one block, by collection."""

Keys = Mapping[str, jax.Array]
# Linen derives random keys from module names. Every block runs under this one name, so that its
# keys do not depend on how the layers are stacked.
_BLOCK = 'block'
# The context of the block that is being traced, for layers under one that is not given it.
block_context: Scoped[Context | None] = Scoped(None)


@dataclasses.dataclass(frozen=True)
class BlockRunner:
  """Applies a block's template to the variables of any layer that was built from it."""

  tpl: Template
  frozen: bool
  options: RunOptions
  mutable: Sequence[str]

  @classmethod
  def under(cls, parent: Layer, tpl: Template, policy: remat.Remat, ctx: Context) -> 'BlockRunner':
    policy = (remat.forced.get() or policy) if ctx.training else remat.Remat(remat.EVERYTHING)
    if ctx.training and not policy.recomputes and quantized.has_quantized(parent.variables):
      policy = remat.Remat(('*',))  # Saves every activation, but not the unpacked weights.
    mutable = [name for name in COLLECTIONS if parent.is_mutable_collection(name)]
    options = dataclasses.replace(
      parent._options(), remat=policy, decoding=ctx.decoding, reads_cache=ctx.reads_cache
    )
    return cls(tpl, parent.is_frozen(), options, mutable)

  def __call__(
    self, x: Any, variables: Variables, layer: jax.Array, ctx: Context, keys: Keys
  ) -> tuple[Any, Variables]:
    """Returns the block's output, and the collections that it wrote, such as auxiliary losses."""
    rngs = {stream: jax.random.fold_in(key, layer) for stream, key in keys.items()}
    x, variables = quantized.only_after(x, variables)
    root = _Root(self.tpl, self.frozen, self.options, parent=None)
    named = {collection: {_BLOCK: tree} for collection, tree in variables.items()}
    y, written = root.apply(
      named, x, ctx, rngs=with_microbatch_key(rngs, ctx), mutable=self.mutable
    )
    return y, {collection: tree[_BLOCK] for collection, tree in written.items() if _BLOCK in tree}

  def rematted(self, run: Callable[..., Any], prevent_cse: Any) -> Callable[..., Any]:
    """Wraps `run(x, ...)` in `jax.checkpoint`, with the stack's remat policy."""

    @functools.wraps(run)
    def named(x: Any, *others: Any) -> Any:
      return run(checkpoint_name(x, remat.LAYER_INPUTS), *others)

    if not (policy := self.options.remat).recomputes:
      return named
    return jax.checkpoint(named, prevent_cse=prevent_cse, policy=policy)


def variables_at(layer: Layer, *names: str) -> Variables:
  """The variables, in every collection, of the descendant of `layer` at the path `names`."""
  found: Variables = {
    collection: layer.get_variable(collection, names[0]) for collection in COLLECTIONS
  }
  for name in names[1:]:
    found = {collection: tree and tree.get(name) for collection, tree in found.items()}
  return {collection: unfreeze(tree) for collection, tree in found.items() if tree is not None}


class _Root(Layer):
  """The top-level module for one block. It holds the settings that a parent would pass down."""

  block_tpl: Template
  frozen: bool
  options: RunOptions

  @nn.compact
  def __call__(self, x: Any, ctx: Context) -> Any:
    with block_context.set_to(ctx), handoff.in_block(x) as (hidden, with_handoffs):
      y = self.apply_child(_BLOCK, self.block_tpl, hidden, ctx)
    if self.is_mutable_collection(LAYER_OUTPUTS) and not self.is_mutable_collection(PARAMS):
      self.put_variable(LAYER_OUTPUTS, _BLOCK, {'output': handoff.as_hidden(y)})
    return with_handoffs(y)

  @nn.nowrap
  def is_frozen(self) -> bool:
    return self.frozen

  @nn.nowrap
  def _options(self) -> RunOptions:
    return self.options
