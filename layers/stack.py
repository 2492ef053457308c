"""The stack of transformer blocks, run as a few scans over layers that have the same template.

Each scan is a `Repeat`. Weight paths call it a stage, which is unrelated to pipeline stages.
"""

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

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, handoff, remat, template_tree
from paxml_moe.base_layer.block_runner import BlockRunner, Keys, Variables, variables_at
from paxml_moe.base_layer.core import RunOptions, send_gradient
from paxml_moe.base_layer.layer import build_unbound
from paxml_moe.base_layer.variables import (
  CACHE,
  FACTS,
  FETCHED,
  IN_STACK,
  PARAMS,
  RANDOM,
  STEP_RANDOM,
  Mark,
  Stacked,
  Unstacked,
  is_unstacked,
)
from paxml_moe.errors import UserError, check_choice, check_range
from paxml_moe.kernels import backend, derivatives, op_spec, quantization
from paxml_moe.layers import prefetch
from paxml_moe.pipeline import placement, stage_runner
from paxml_moe.pipeline.placement import Fold, Placement
from paxml_moe.sharding.storage import InStack, xla_can_prefetch
from paxml_moe.templates import run_setting
from paxml_moe.utils.scopes import Scoped

MAX_LAYERS = 2048

# The PRNG keys of the `Stack` that is being traced. All its scans share them, so that a layer's
# random numbers do not depend on how the layers are grouped into scans.
_stack_keys = Scoped[Keys]({})
_Block = Callable[[Any, prefetch.Weights, Any], tuple[Any, Any]]


class Repeat(Layer):
  """Runs the sequence of blocks in `block_tpls` `times` times, with new weights each time.

  Each block's variables are stacked along a leading axis of size `times`, whether the loop is a
  scan or is unrolled. So both have the same weights, checkpoints and statistics.
  """

  block_tpls: Sequence[Template]
  times: int

  @nn.compact
  def __call__(
    self, x: Any, ctx: Context, first_layer: int, scan: bool, checkpoint_policy: str | Sequence[str]
  ) -> Any:
    names = [f'block_{index}' for index in range(len(self.block_tpls))]
    initializing, options = self.is_mutable_collection(PARAMS), self._options()
    self.record('_remat', policy := remat.Remat.of(checkpoint_policy, options.remat.offload))
    runners = [BlockRunner.under(self, tpl, policy, ctx) for tpl in self.block_tpls]
    repeats_on_gpu = self.times > 1 and backend.current().name == 'gpu' and not ctx.reads_cache
    prefetches = (
      options.prefetch
      and not (initializing or ctx.reads_cache)
      and self.times > 1
      and sharding.num_shards('storage') > 1
    )
    by_xla = prefetches and scan and ctx.training and xla_can_prefetch(backend.current().name)
    keys = _stack_keys.get() or _keys_of(self)
    layers = first_layer + np.arange(self.times * len(names), dtype=np.int32).reshape(
      -1, len(names)
    )

    def iteration_of(layer: jax.Array) -> jax.Array:
      return (layer - first_layer) // len(names)

    def as_function(name: str, runner: BlockRunner) -> _Block:
      weights = variables_at(self, name).get(PARAMS, {})
      stacks = {} if initializing else _read_in_place(weights)

      @jax.named_scope(name)
      def run_block(x: Any, fetched: prefetch.Weights, others: Any) -> tuple[Any, Any]:
        variables, layer, *rest = others
        given = {FETCHED: traverse_util.unflatten_dict(fetched)}
        if stacks:
          iteration = iteration_of(layer)
          given[IN_STACK] = jax.tree.map(lambda stack: InStack(stack, iteration), stacks)
        return runner(x, variables | given, layer, *rest)

      # `prevent_cse` puts an optimization barrier on a rematerialized block's inputs, so that XLA
      # really recomputes the block. On a GPU the barrier also forces a copy of the block's weights.
      # Inside a scan, only the activations x need it.
      if repeats_on_gpu and (scan or initializing):
        return runner.rematted(run_block, prevent_cse=(True, False, False))
      if repeats_on_gpu and not prefetches:
        return _rematted_on_stacks(runner, run_block, weights, iteration_of)
      return runner.rematted(run_block, prevent_cse=True)

    blocks = list(map(as_function, names, runners))
    inputs = [(variables_at(self, name), layers[:, index]) for index, name in enumerate(names)]
    loop = jax.lax.scan if scan or initializing else _unrolled

    def run_blocks(blocks: list[_Block], x: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
      outputs = []
      for block, own in zip(blocks, inputs, strict=True):
        x, written = block(x, {}, (*own, ctx, keys))
        if by_xla:
          x, written = prefetch.after_block(x, written)
        outputs.append(written)
      return x, outputs

    if prefetches and not by_xla:
      # Only the weights of each loop iteration's first block are all-gathered in advance. XLA
      # overlaps the other blocks' all-gathers with computation by itself.
      describe = as_function(
        names[0], dataclasses.replace(runners[0], mutable=[*runners[0].mutable, FACTS])
      )
      rest = functools.partial(run_blocks, blocks[1:])
      x, outputs = _loop_ahead(loop, blocks[0], describe, rest, x, inputs, (ctx, keys))
    else:
      x, outputs = loop(functools.partial(run_blocks, blocks), x, inputs, self.times)

    for index, (name, written) in enumerate(zip(names, outputs, strict=True)):
      for collection, tree in written.items():
        self.put_variable(collection, name, tree)
      self.record(f'_{name}', Stacked(name, tuple(layers[:, index].tolist())))
    return x


class Stack(Layer):
  """All the blocks of a model.

  Attributes:
    stage_tpls: The `Repeat`s to run, in order.
    scan: Whether repeated layers run in a scan. With None they do, unless `auto` unrolls them.
    checkpoint_policy: What each block saves for the backward pass: the name of a remat policy, a
      list of activation names, or `auto`.
    offload: The names of the activations to save in host memory.
    matmul_dtype: The 8-bit dtype that the blocks' matmuls are quantized to, if any.
    prefetch: All-gathers each layer's weights while the previous layer runs.
  """

  stage_tpls: Sequence[Template]
  scan: bool | None = run_setting(default=True)
  checkpoint_policy: str | Sequence[str] = run_setting(default='save_nothing')
  _: dataclasses.KW_ONLY
  offload: Sequence[str] = run_setting(default=())
  matmul_dtype: str | None = run_setting(default=None)
  prefetch: bool = run_setting(default=False)

  @nn.compact
  def __call__(self, x: Any, ctx: Context) -> Any:
    check_choice('MATMUL_DTYPE', self.matmul_dtype, (None, *quantization.MATMUL_DTYPES))
    self.record('_choice', remat.Choice.of(self.checkpoint_policy, self.scan))
    with _stack_keys.set_to(_keys_of(self)):
      stages = functools.partial(self._run_stages, ctx=ctx)
      return handoff.run_stack(stages, x, ctx, self._declared_handoffs(x, ctx))

  @nn.nowrap
  def _declared_handoffs(self, x: Any, ctx: Context) -> list[handoff.Declared]:
    """The declarations of all layers in the blocks' templates that override `handoffs`."""

    def declares(tpl: Template) -> bool:
      builder = template_tree.builder_of(tpl)
      is_layer = isinstance(builder, type) and issubclass(builder, Layer)
      return is_layer and builder.handoffs is not Layer.handoffs

    tpls = filter(declares, template_tree.walk(list(self.stage_tpls)))
    layers: list[Any] = list(map(build_unbound, tpls))
    return [layer.handoffs(handoff.as_hidden(x), ctx) for layer in layers]

  @nn.nowrap
  def _run_stages(self, x: Any, ctx: Context) -> Any:
    tpls, placed = self.stage_tpls, Placement(())
    is_refolded = placement.current.get().stages > 1
    if is_refolded or (self.is_mutable_collection(FACTS) and self._is_plain()):
      blocks = self._blocks()
      self.record('_placement', placed := Placement.of(_kinds_of(blocks), placement.current.get()))
      tpls = [_as_repeat(blocks, fold) for fold in placed.folds] if is_refolded else tpls
    # Decoding is not pipelined, since it has no microbatches. Nor is a trace that has no mesh.
    pipelined = placed.pipelined if sharding.mesh_axes('stages') and not ctx.decoding else range(0)

    first_layer, has_loop = 0, False
    for index, tpl in enumerate(tpls):
      stage = self.child(f'stage_{index}', tpl)
      end = first_layer + stage.times * len(stage.block_tpls)
      check_range('The number of layers', end, at_most=MAX_LAYERS)
      if first_layer not in pipelined:
        x = stage(x, ctx, first_layer, self._scans(ctx), self._choice().policy)
      elif first_layer == pipelined[0]:
        loop = jax.lax.scan if self._scans(ctx) else _unrolled
        x = stage_runner.run(self, placed, blocks, loop, x, ctx, _stack_keys.get())
      first_layer, has_loop = end, has_loop or stage.times > 1
    if self.prefetch:
      self.record('_prefetch', Mark.PREFETCHES)
      op_spec.select(prefetch.PrefetchSpec(has_loop, self._choice().scan is not False))
    return x

  @nn.nowrap
  def _is_plain(self) -> bool:
    return all(type(build_unbound(tpl)) is Repeat for tpl in self.stage_tpls)

  @nn.nowrap
  def _blocks(self) -> list[Template]:
    """A template for each layer."""
    if not self._is_plain():
      raise UserError("A pipeline runs a stack's blocks itself, so each stage must be a Repeat.")
    stages: list[Any] = list(map(build_unbound, self.stage_tpls))
    count = sum(stage.times * len(stage.block_tpls) for stage in stages)
    check_range('The number of layers', count, at_most=MAX_LAYERS)
    return [tpl for stage in stages for tpl in list(stage.block_tpls) * stage.times]

  @nn.nowrap
  def _choice(self) -> remat.Choice:
    return remat.Choice.of(self.checkpoint_policy, self.scan).settled()

  @nn.nowrap
  def _scans(self, ctx: Context) -> bool:
    """Whether to scan over layers. The policy `auto` may unroll them in training only.

    A decoding step is always unrolled, since a scan would copy each layer's weights and cache.
    """
    return not ctx.reads_cache and (self._choice().scan if ctx.training else self.scan) is not False

  @nn.nowrap
  def _options(self) -> RunOptions:
    policy = remat.Remat.of(self._choice().policy, self.offload)
    return RunOptions(policy, self.matmul_dtype, self.prefetch)


def fold_into_stages(blocks: Sequence[Template]) -> list[fdl.Config[Repeat]]:
  """Turns one template for each layer into the `Repeat`s that have the fewest blocks to compile."""
  template_tree.note_reuse(blocks)
  return [_as_repeat(blocks, fold) for fold in placement.fold(_kinds_of(blocks))]


def _kinds_of(blocks: Sequence[Template]) -> placement.Kinds:
  """For each layer, the index of the first layer that has an equal template."""
  kinds: list[int] = []
  for block in blocks:
    alike = (kind for kind in set(kinds) if _are_alike(blocks[kind], block))
    kinds.append(next(alike, len(kinds)))
  return tuple(kinds)


def _are_alike(a: Template, b: Template) -> bool:
  try:
    return a is b or a == b
  except ValueError:  # `==` raises if a template holds arrays. Its layers then share no scan.
    return False


def _as_repeat(blocks: Sequence[Template], fold: Fold) -> fdl.Config[Repeat]:
  period = list(blocks[fold.first : fold.first + fold.period])
  return fdl.Config(Repeat, block_tpls=period, times=fold.times)


def _keys_of(layer: Layer) -> Keys:
  keys = {PARAMS: layer.make_rng(PARAMS)} if layer.is_mutable_collection(PARAMS) else {}
  stream = STEP_RANDOM if layer.has_rng(STEP_RANDOM) else RANDOM
  return keys | ({stream: layer.step_key()} if layer.has_rng(RANDOM) else {})


def _read_in_place(weights: Variables) -> Variables:
  """The stacked weights that a block may read where they lie (see `InStack`).

  That takes a lone device. An accelerator gains only for frozen weights, which need no cast.
  """
  if not backend.is_one_device():
    return {}

  def suits(leaf: Any) -> bool:
    return not is_unstacked(leaf) and (backend.is_one_cpu() or leaf.dtype != jnp.float32)

  stacks = {
    path: weight
    for path, weight in traverse_util.flatten_dict(weights).items()
    if all(map(suits, jax.tree.leaves(weight, is_leaf=is_unstacked)))
  }
  # To be differentiated, a scan must close over other arrays than those it scans over, hence a
  # copy, which XLA removes.
  return jax.tree.map(jnp.copy, traverse_util.unflatten_dict(stacks))


def _rematted_on_stacks(
  runner: BlockRunner, block: _Block, stacks: Variables, index_of: Callable[[jax.Array], jax.Array]
) -> _Block:
  """Wraps `block` in remat, with the optimization barrier on the stacked weights, not on a slice.

  A barrier on a slice would make a GPU copy it. So the forward and backward passes each slice the
  layer's weights after the barrier, and the loop's own slices only receive the gradients.
  """

  def run(x: Any, stacks: Variables, others: Any) -> tuple[Any, Any]:
    variables, layer, *rest = others
    index = index_of(layer)

    def sliced(stack: jax.Array, sink: jax.Array) -> jax.Array:
      return send_gradient(InStack(stack, index).layer(), sink)

    weights = jax.tree.map(sliced, stacks, variables.get(PARAMS, {}))
    return block(x, {}, (variables | {PARAMS: weights}, layer, *rest))

  rematted = runner.rematted(run, prevent_cse=(True, True, False))
  constant = jax.lax.stop_gradient(stacks)
  return lambda x, _, others: rematted(x, constant, others)


def _loop_ahead(
  loop: Callable[..., Any],
  first: _Block,
  describe: _Block,
  rest: Callable[[Any, list[Any]], tuple[Any, list[Any]]],
  x: Any,
  inputs: list[Any],
  shared: tuple[Context, Any],
) -> tuple[Any, list[Any]]:
  """Runs a `Repeat`'s loop, and all-gathers its `first` block's weights one iteration early.

  `describe` is the same block, but also returns its weight specs. `rest` runs the other blocks.
  """
  (variables, layers), *_ = inputs
  one_iteration = jax.tree.map(lambda stacked: stacked[0], inputs[0])
  facts = jax.eval_shape(describe, x, {}, (*one_iteration, *shared))[1][FACTS]
  specs = {
    path: fact
    for path, fact in traverse_util.flatten_dict(facts).items()
    if prefetch.is_worth_fetching(fact)
  }
  weights = traverse_util.flatten_dict(variables[PARAMS])
  x = derivatives.first_order_only('PREFETCH_WEIGHTS', x, weights)
  stacked = jax.lax.stop_gradient({path: weights[path] for path in specs})
  run_first = prefetch.with_next_weights(first, specs)

  def run_period(carry: Any, step: Any) -> tuple[Any, list[Any]]:
    (x, fetched), ((own, *others), iteration) = carry, step
    (x, written), fetched = run_first(x, fetched, (*own, *shared), stacked, iteration)
    x, outputs = rest(x, others)
    return (x, fetched), [written, *outputs]

  steps = (inputs, np.arange(len(layers), dtype=np.int32))
  start = x, prefetch.fetch(specs, stacked, 0)
  (x, fetched), outputs = loop(run_period, start, steps, len(layers))
  return prefetch.finish(specs, x, fetched, stacked, len(layers) - 1), outputs


def _unrolled(step: Callable[..., Any], carry: Any, inputs: Any, times: int) -> tuple[Any, Any]:
  """`jax.lax.scan` as a Python loop. It leaves decoding caches `Unstacked`."""
  step = jax.jit(step)  # Under `jit`, the step is traced only once. XLA inlines the calls.
  leaves, structure = jax.tree.flatten(inputs, is_leaf=is_unstacked)
  unstacked = [leaf.layers if is_unstacked(leaf) else jnp.unstack(leaf) for leaf in leaves]
  outputs = []
  for index in range(times):
    carry, output = step(carry, jax.tree.unflatten(structure, [leaf[index] for leaf in unstacked]))
    outputs.append(output)

  def join(path: Any, *layers: jax.Array) -> Any:
    is_cache = jax.tree_util.DictKey(CACHE) in path[:2]
    return Unstacked(layers) if is_cache else jnp.stack(layers)

  return carry, jax.tree.map_with_path(join, *outputs)
