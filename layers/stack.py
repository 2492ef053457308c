"""The stack of blocks: stages, each of which repeats one period."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.core import unfreeze

from paxml_moe.base_layer import Context, Layer, Template
from paxml_moe.base_layer.variables import COLLECTIONS, LAYER_OUTPUTS, PARAMS, RANDOM, Stacked
from paxml_moe.errors import check_choice, check_range
from paxml_moe.kernels import backend
from paxml_moe.templates import run_setting

MAX_LAYERS = 2048
_policies = jax.checkpoint_policies

# What each block keeps for the backward pass, beside its input. The rest is computed again.
CHECKPOINT_POLICIES: dict[str, Callable[..., bool] | None] = {
  'save_nothing': _policies.nothing_saveable,
  'save_context': _policies.save_only_these_names('attention_context'),
  'save_out_proj': _policies.save_only_these_names('mixer_output', 'ffn_output'),
  'save_dot_only': _policies.dots_with_no_batch_dims_saveable,
  'save_everything': None,
}


class Repeat(Layer):
  """Runs a period of blocks `times` times.

  Each block's variables, in every collection, are stacked along a leading axis of `times` whether
  or not the loop is a scan. So weights, checkpoints and statistics are alike in both modes.
  """

  block_tpls: Sequence[Template]
  times: int

  @nn.compact
  def __call__(
    self, x: Any, ctx: Context, first_layer: int, scan: bool, checkpoint_policy: str
  ) -> Any:
    names = [f'block_{index}' for index in range(len(self.block_tpls))]
    mutable = [name for name in COLLECTIONS if self.is_mutable_collection(name)]
    initializing = PARAMS in mutable
    policy = CHECKPOINT_POLICIES[checkpoint_policy] if ctx.training else None
    # Remat fences its inputs, so that XLA cannot reuse the forward pass. A loop does that as well,
    # and a GPU would copy a block's float32 weights to bring them to the fence.
    fenced = not (scan and self.times > 1 and backend.current().name == 'gpu')
    remat = functools.partial(jax.checkpoint, prevent_cse=fenced or (True, False, False))

    keys = {PARAMS: self.make_rng(PARAMS)} if initializing else {}
    keys |= {RANDOM: self._next_key()} if self.has_rng(RANDOM) else {}
    layers = first_layer + np.arange(self.times * len(names), dtype=np.int32).reshape(
      -1, len(names)
    )

    def as_function(name: str, tpl: Template) -> Callable[..., tuple[Any, Any]]:
      slot = _Slot(name, tpl, self.is_frozen(), parent=None)

      def run_block(x: Any, variables: Any, layer: jax.Array) -> tuple[Any, Any]:
        rngs = {stream: jax.random.fold_in(key, layer) for stream, key in keys.items()}
        return slot.apply(variables, x, ctx, rngs=rngs, mutable=mutable)

      return run_block if policy is None else remat(run_block, policy=policy)

    blocks = list(map(as_function, names, self.block_tpls))

    def run_period(x: Any, inputs: list[tuple[Any, Any]]) -> tuple[Any, list[Any]]:
      outputs = []
      for block, (variables, layer) in zip(blocks, inputs, strict=True):
        x, written = block(x, variables, layer)
        outputs.append(written)
      return x, outputs

    inputs = [(self._variables_of(name), layers[:, index]) for index, name in enumerate(names)]
    loop = jax.lax.scan if scan or initializing else _unrolled
    x, outputs = loop(run_period, x, inputs, self.times)

    for index, (name, written) in enumerate(zip(names, outputs, strict=True)):
      for collection, tree in written.items():
        if name in tree:
          self.put_variable(collection, name, tree[name])
      self.record(f'_{name}', Stacked(name, tuple(layers[:, index].tolist())))
    return x

  @nn.nowrap
  def _variables_of(self, name: str) -> dict[str, Any]:
    return {
      collection: {name: unfreeze(self.get_variable(collection, name))}
      for collection in COLLECTIONS
      if self.has_variable(collection, name)
    }


class Stack(Layer):
  """All the blocks of a model."""

  stage_tpls: Sequence[Template]
  scan: bool = run_setting(default=True)
  checkpoint_policy: str = run_setting(default='save_nothing')

  @nn.compact
  def __call__(self, x: Any, ctx: Context) -> Any:
    check_choice('checkpoint policy', self.checkpoint_policy, CHECKPOINT_POLICIES)
    first_layer = 0
    for index, tpl in enumerate(self.stage_tpls):
      stage = self.child(f'stage_{index}', tpl)
      end = first_layer + stage.times * len(stage.block_tpls)
      check_range('The number of layers', end, at_most=MAX_LAYERS)
      x, first_layer = stage(x, ctx, first_layer, self.scan, self.checkpoint_policy), end
    return x


def fold_into_stages(blocks: Sequence[Template]) -> list[fdl.Config[Repeat]]:
  """Turns one template for each layer into the `Repeat`s that have the fewest blocks to compile."""
  kinds: list[int] = []
  for block in blocks:
    kinds.append(next((kind for kind in set(kinds) if blocks[kind] == block), len(kinds)))

  def cost(plan: list[tuple[int, int, int]]) -> tuple[int, int, int]:
    # Weights are stored by their stages, so these tie-breaks are part of the checkpoint format.
    (_, first_period, first_times), *_ = plan
    return sum(period for _, period, _ in plan), len(plan), -first_period * first_times

  # best[start] is the cheapest list of (start, period, times) that covers the layers from there.
  best: dict[int, list[tuple[int, int, int]]] = {len(blocks): []}
  for start in reversed(range(len(blocks))):
    candidates = []
    for period in range(1, len(blocks) - start + 1):
      pattern, end = kinds[start : start + period], start
      while kinds[end : end + period] == pattern:
        end += period
        candidates.append([(start, period, (end - start) // period), *best[end]])
    best[start] = min(candidates, key=cost)
  return [
    fdl.Config(Repeat, block_tpls=list(blocks[start : start + period]), times=times)
    for start, period, times in best[0]
  ]


class _Slot(Layer):
  """The root under which `Repeat` applies one block as a pure function."""

  block_name: str
  block_tpl: Template
  frozen: bool  # It has no parent to ask.

  @nn.compact
  def __call__(self, x: Any, ctx: Context) -> Any:
    y = self.apply_child(self.block_name, self.block_tpl, x, ctx)
    if self.is_mutable_collection(LAYER_OUTPUTS) and not self.is_mutable_collection(PARAMS):
      hidden = y if isinstance(y, jax.Array) else y.as_hidden()
      self.put_variable(LAYER_OUTPUTS, self.block_name, {'output': hidden})
    return y

  @nn.nowrap
  def is_frozen(self) -> bool:
    return self.frozen


def _unrolled(step: Callable[..., Any], carry: Any, inputs: Any, times: int) -> tuple[Any, Any]:
  """`jax.lax.scan` as a Python loop."""
  leaves, structure = jax.tree.flatten(inputs)
  unstacked = [jnp.unstack(leaf) for leaf in leaves]
  outputs = []
  for index in range(times):
    carry, output = step(carry, jax.tree.unflatten(structure, [leaf[index] for leaf in unstacked]))
    outputs.append(output)
  return carry, jax.tree.map(lambda *layers: jnp.stack(layers), *outputs)
