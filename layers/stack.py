"""The stack of blocks: stages, each of which repeats one period."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from flax.core import unfreeze
from jax.ad_checkpoint import checkpoint_name

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, remat
from paxml_moe.base_layer.core import RunOptions
from paxml_moe.base_layer.variables import (
  COLLECTIONS,
  FACTS,
  FETCHED,
  LAYER_OUTPUTS,
  PARAMS,
  RANDOM,
  Stacked,
)
from paxml_moe.errors import check_choice, check_range
from paxml_moe.kernels import backend, eight_bit, paths
from paxml_moe.layers import prefetch
from paxml_moe.templates import added_field, run_setting

MAX_LAYERS = 2048
CHECKPOINT_POLICIES: dict[str, Callable[..., bool] | None] = {
  name: remat.Remat(name) if name != remat.EVERYTHING else None for name in remat.POLICIES
}


_Block = Callable[[Any, prefetch.Weights, Any], tuple[Any, Any]]


class Repeat(Layer):
  """Runs a period of blocks `times` times.

  Each block's variables, in every collection, are stacked along a leading axis of `times` whether
  or not the loop is a scan. So weights, checkpoints and statistics are alike in both modes.
  """

  block_tpls: Sequence[Template]
  times: int

  @nn.compact
  def __call__(
    self, x: Any, ctx: Context, first_layer: int, scan: bool, checkpoint_policy: str | Sequence[str]
  ) -> Any:
    names = [f'block_{index}' for index in range(len(self.block_tpls))]
    mutable = [name for name in COLLECTIONS if self.is_mutable_collection(name)]
    initializing = PARAMS in mutable
    options = self._options()
    self.record('_remat', policy := remat.Remat.of(checkpoint_policy, options.remat.offload))
    policy = remat.in_force(policy) if ctx.training else remat.Remat(remat.EVERYTHING)
    options = dataclasses.replace(options, remat=policy)
    # Remat fences its inputs, so that XLA cannot reuse the forward pass. A loop does that as well,
    # and a GPU would copy a block's float32 weights to bring them to the fence.
    fenced = not (scan and self.times > 1 and backend.current().name == 'gpu')
    checkpoint = functools.partial(jax.checkpoint, prevent_cse=fenced or (True, False, False))

    keys = {PARAMS: self.make_rng(PARAMS)} if initializing else {}
    keys |= {RANDOM: self._next_key()} if self.has_rng(RANDOM) else {}
    layers = first_layer + np.arange(self.times * len(names), dtype=np.int32).reshape(
      -1, len(names)
    )

    def as_function(name: str, tpl: Template, mutable: list[str] = mutable) -> _Block:
      slot = _Slot(name, tpl, self.is_frozen(), options, parent=None)

      def run_block(x: Any, fetched: prefetch.Weights, others: Any) -> tuple[Any, Any]:
        variables, layer, ctx, keys = others
        variables = variables | {FETCHED: traverse_util.unflatten_dict(fetched)}
        rngs = {stream: jax.random.fold_in(key, layer) for stream, key in keys.items()}
        x = checkpoint_name(x, remat.LAYER_INPUTS)
        return slot.apply(variables, x, ctx, rngs=rngs, mutable=mutable)

      return checkpoint(run_block, policy=policy) if policy.recomputes else run_block

    blocks = list(map(as_function, names, self.block_tpls))
    inputs = [(self._variables_of(name), layers[:, index]) for index, name in enumerate(names)]
    loop = jax.lax.scan if scan or initializing else _unrolled

    def run_blocks(blocks: list[_Block], x: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
      outputs = []
      for block, own in zip(blocks, inputs, strict=True):
        x, written = block(x, {}, (*own, ctx, keys))
        outputs.append(written)
      return x, outputs

    if (
      options.prefetch
      and not initializing
      and self.times > 1
      and sharding.num_shards('storage') > 1
    ):
      # The compiler can overlap the gathers of a period's later blocks by itself.
      describe = as_function(names[0], self.block_tpls[0], [*mutable, FACTS])
      rest = functools.partial(run_blocks, blocks[1:])
      x, outputs = _loop_ahead(loop, blocks[0], describe, rest, x, inputs, (ctx, keys))
    else:
      x, outputs = loop(functools.partial(run_blocks, blocks), x, inputs, self.times)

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
  """All the blocks of a model.

  Attributes:
    checkpoint_policy: What each block keeps for the backward pass: a policy, or a list of names.
    offload: The names that wait for it on the host.
    matmul_dtype: The 8 bits in which the blocks' projections and experts multiply.
    prefetch: Gathers a layer's weights while the one before it runs.
  """

  stage_tpls: Sequence[Template]
  scan: bool = run_setting(default=True)
  checkpoint_policy: str | Sequence[str] = run_setting(default='save_nothing')
  offload: Sequence[str] = added_field(default=(), in_identity=False)
  matmul_dtype: str | None = added_field(default=None, in_identity=False)
  prefetch: bool = added_field(default=False, in_identity=False)

  @nn.compact
  def __call__(self, x: Any, ctx: Context) -> Any:
    check_choice('MATMUL_DTYPE', self.matmul_dtype, (None, *eight_bit.DTYPES))
    first_layer, has_loop = 0, False
    for index, tpl in enumerate(self.stage_tpls):
      stage = self.child(f'stage_{index}', tpl)
      end = first_layer + stage.times * len(stage.block_tpls)
      check_range('The number of layers', end, at_most=MAX_LAYERS)
      x, first_layer = stage(x, ctx, first_layer, self.scan, self.checkpoint_policy), end
      has_loop |= stage.times > 1
    if self.prefetch:
      paths.take(prefetch.PrefetchUse(has_loop))
    return x

  @nn.nowrap
  def _options(self) -> RunOptions:
    policy = remat.Remat.of(self.checkpoint_policy, self.offload)
    return RunOptions(policy, self.matmul_dtype, self.prefetch)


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
  frozen: bool  # It has no parent to ask for this, or for the options.
  options: RunOptions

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

  @nn.nowrap
  def _options(self) -> RunOptions:
    return self.options


def _loop_ahead(
  loop: Callable[..., Any],
  first: _Block,
  describe: _Block,
  rest: Callable[[Any, list[Any]], tuple[Any, list[Any]]],
  x: Any,
  inputs: list[Any],
  shared: tuple[Context, Any],
) -> tuple[Any, list[Any]]:
  """The loop over periods, with the first block's weights fetched a turn ahead.

  `describe` is that block as it writes its facts too, and `rest` runs the period's other blocks.
  """
  (variables, layers), *_ = inputs
  one_turn = jax.tree.map(lambda stacked: stacked[0], inputs[0])
  facts = jax.eval_shape(describe, x, {}, (*one_turn, *shared))[1][FACTS]
  specs = {
    path: fact
    for path, fact in traverse_util.flatten_dict(facts).items()
    if prefetch.is_worth_fetching(fact)
  }
  weights = traverse_util.flatten_dict(variables[PARAMS])
  stacked = jax.lax.stop_gradient({path: weights[path] for path in specs})
  fetcher = prefetch.Prefetcher(first, specs, len(layers))

  def run_period(carry: Any, step: Any) -> tuple[Any, list[Any]]:
    (x, fetched), ((own, *others), turn) = carry, step
    (x, written), fetched = fetcher.run(x, fetched, (*own, *shared), stacked, turn)
    x, outputs = rest(x, others)
    return (x, fetched), [written, *outputs]

  steps = (inputs, np.arange(len(layers), dtype=np.int32))
  (x, fetched), outputs = loop(run_period, (x, fetcher.fetch(stacked, 0)), steps, len(layers))
  return fetcher.finish(x, fetched, stacked), outputs


def _unrolled(step: Callable[..., Any], carry: Any, inputs: Any, times: int) -> tuple[Any, Any]:
  """`jax.lax.scan` as a Python loop."""
  leaves, structure = jax.tree.flatten(inputs)
  unstacked = [jnp.unstack(leaf) for leaf in leaves]
  outputs = []
  for index in range(times):
    carry, output = step(carry, jax.tree.unflatten(structure, [leaf[index] for leaf in unstacked]))
    outputs.append(output)
  return carry, jax.tree.map(lambda *layers: jnp.stack(layers), *outputs)
