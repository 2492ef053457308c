"""How each built-in feature that keeps the result shows in the trace of a step.

The sweep itself checks only that such a feature's knobs reach the config, which holds for any
model. These checks know how the built-in layers work. To run a sweep with them:

python -m tests.sweep.traces --mode=sweep --tier=full
"""

import dataclasses
from unittest import mock

from paxml_moe.launcher.main import run_and_exit  # Sets JAX's environment, so it comes first.

# isort: split
import jax
import numpy as np

from paxml_moe.base_layer.remat import LAYER_INPUTS, Remat, named_bytes
from paxml_moe.expert_parallel.overflow import SCOPE as OVERFLOW_SCOPE
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.layers.embedding import Head
from paxml_moe.layers.prefetch import SCOPE as PREFETCH_SCOPE
from paxml_moe.sharding.axes import PIPELINE, split_of
from paxml_moe.sweep import runs
from paxml_moe.sweep.features.declaration import FEATURES, layers_in

_SLICE = 128  # The fewest rows in a slice of the vocabulary.
IN_TRACE = {}
_without_effect = runs.RunChecks.without_effect


def has_acted(name, run):
  feature = FEATURES[name]
  return dataclasses.replace(feature, acted=feature.acted or IN_TRACE[name]).has_acted(run)


def required():
  """While this is active, a run fails the check of each feature that its trace does not show."""

  def without_effect(checks, names, run):
    traced = IN_TRACE.keys() & {*names}
    missing = {name: IN_TRACE[name].__doc__ for name in traced if not has_acted(name, run)}
    if not crosses_tiles(run):
      missing[runs.TILES] = 'Attention loops over tiles, and the loss over vocabulary slices.'
    return _without_effect(checks, names, run) | missing

  return mock.patch.object(runs.RunChecks, 'without_effect', without_effect)


def crosses_tiles(run):
  """Layers of the user's own have no tiles that the sweep could make smaller."""
  products = (one for one in run.operations('dot_general') if '/core' in one.scope)
  has_tiles = any(runs.TILE in product.results[0].shape for product in products)
  tables = (x for loop in run.operations('scan') for x in loop.inputs if x.ndim == 3)
  has_slices = any(table.shape[0] > 1 and table.shape[1] == _SLICE for table in tables)
  has_slices |= any('cross_entropy' in loop.scope for loop in run.operations('scan'))
  attentions = [one for kind in runs.ATTENTIONS for one in layers_in(run.variant.job, kind)]
  is_sliced = layers_in(run.variant.job, Head) and run.program.blueprint.vocab_size > 2 * _SLICE
  return (has_tiles or not attentions) and (has_slices or not is_sliced)


def _evidence(check):
  IN_TRACE[check.__name__] = check
  return check


def _crosses(collective, axis):
  return axis in np.atleast_1d(collective.params['axis_name'])


@_evidence
def ring(run):
  """The dispatch reduce-scatters flat rows over the expert axis."""
  return any(len(shape) == 2 for shape in _sent(run, 'reduce_scatter'))


@_evidence
def ring_3d(run):
  """It reduce-scatters rows in the 3D layout, or the log says that it acts as `ring`."""
  if any('ring_3d acts as ring' in impl.notes for impl in run.program.implementations):
    return ring(run)
  return any(shape[2:] == (layout.LANES,) for shape in _sent(run, 'reduce_scatter'))


@_evidence
def all_to_all(run):
  """The dispatch sends rows by an all-to-all over the expert axis."""
  return any(_sent(run, 'all_to_all'))


@_evidence
def overflow(run):
  """The step reports further passes, and no dropped token."""
  return run.metrics['extra_dispatch_passes'] > 0 and not run.metrics['dropped_tokens']


@_evidence
def token_chunks(run):
  """A loop in the dispatch takes the routes of 12 tokens or fewer at a time."""
  top_k = run.program.blueprint.limits.routes.top_k
  return any(len(shape) == 2 and shape[0] <= 12 and shape[1] == top_k for shape in _chunks(run))


@_evidence
def expert_chunks(run):
  """A loop in the dispatch takes two experts at a time."""
  return any(len(shape) == 3 and shape[0] == 2 for shape in _chunks(run))


@_evidence
def plain(run):
  """The length of every loop is known to the compiler, but for that of overflow."""
  return all(OVERFLOW_SCOPE in loop.scope for loop in run.operations('while'))


def _sent(run, collective):
  for one in run.operations(collective):
    if '/dispatch' in one.scope and _crosses(one, 'expert'):
      yield one.inputs[0].shape


def _chunks(run):
  """The shape of what each turn takes, for the dispatch's loops of several turns."""
  for loop in run.operations('scan'):
    if '/dispatch' in loop.scope and (turns := loop.params['length']) > 1:
      yield from (x.shape[1:] for x in loop.inputs if x.shape[:1] == (turns,))


@_evidence
def data(run):
  """The rows are split over the axis, and no weight is."""
  return _splits_tokens(run, 'data', dim=0) and not _splits(run.program.shardings.weights, 'data')


@_evidence
def fsdp(run):
  """The rows and the stored weights are split over the axis."""
  return _splits_tokens(run, 'fsdp', dim=0) and _splits(run.program.shardings.weights, 'fsdp')


@_evidence
def expert(run):
  """The rows are split over the axis, and each device has half of the experts."""
  return _splits_tokens(run, 'expert', dim=0) and _halves(run, 'experts')


@_evidence
def tensor(run):
  """Each device has half of the heads and half of the vocabulary."""
  return _halves(run, 'heads') and _halves(run, 'vocab')


@_evidence
def context(run):
  """Each row is split over the axis."""
  return _splits_tokens(run, 'context', dim=1)


@_evidence
def slices(run):
  """The data axis is twice as long as it is within a slice, and splits the rows."""
  within = run.knobs['ICI_MESH_SHAPE'].get('data', 1)
  return run.program.mesh.shape['data'] == 2 * within and _splits_tokens(run, 'data', dim=0)


@_evidence
def auto(run):
  """No result in the step has a sharding in its type."""
  results = (result for one in run.operations() for result in one.results)
  return not any(any(result.sharding.spec) for result in results if hasattr(result, 'sharding'))


@_evidence
def zero1(run):
  """The optimizer's state is split over the data axis."""
  return _splits(run.program.shardings.optimizer, 'data')


@_evidence
def accumulation(run):
  """A loop takes the tokens in two microbatches, or else a pipeline does."""
  if (pipeline := run.program.blueprint.pipeline).stages > 1:
    return pipeline.microbatches == 2
  inputs = (x for loop in run.operations('scan') for x in loop.inputs if x.dtype == 'int32')
  return any(x.ndim == 3 and x.shape[::2] == (2, run.program.seq_len) for x in inputs)


@_evidence
def pipeline(run):
  """A loop of the schedule's ticks hands activations from stage to stage."""
  ticks = run.program.blueprint.pipeline.ticks
  sends = (one for one in run.operations('ppermute') if _crosses(one, PIPELINE))
  return any(ticks in send.loops for send in sends)


@_evidence
def circular(run):
  """The pipeline's schedule has two laps."""
  return run.program.blueprint.pipeline.repeats == 2 and pipeline(run)


def _splits(shardings, axis):
  return any(axis in names for one in jax.tree.leaves(shardings) for names in split_of(one.spec))


def _splits_tokens(run, axis, dim):
  """Whether some code for one device gets a piece of this dimension of the tokens [B, T]."""
  return any(
    array.ndim == 2 and array.shape[1] == run.program.seq_len and axis in split_of(spec, 2)[dim]
    for one in run.operations('shard_map')
    for array, spec in zip(one.inputs, one.params['in_specs'], strict=True)
  )


def _halves(run, logical):
  """Whether every weight with this logical axis is split along it."""
  for path, weight in run.program.blueprint.weights.items():
    spec = weight.held  # A quantized matrix packs its inputs into rows, which are never split.
    if logical in spec.axes:
      dim = spec.axes.index(logical) - len(spec.shape)
      piece = run.program.shardings.weights[path].shard_shape(spec.stacked_shape)
      if piece[dim] == spec.shape[dim]:
        return False
  return True


@_evidence
def unrolled(run):
  """The only loop around a block is that over microbatches."""
  most = int(run.knobs['GRADIENT_ACCUMULATION_STEPS'] > 1)
  blocks = (one for one in run.operations('name') if one.params['name'] == LAYER_INPUTS)
  return max((len(block.loops) for block in blocks), default=None) == most


@_evidence
def remat(run):
  """The backward pass computes the blocks' named activations again."""
  return bool(named_bytes(run.trace, only_recomputed=True).keys() - {LAYER_INPUTS})


@_evidence
def names(run):
  """The backward pass computes the blocks again, but nothing in them that has a name."""
  # The loss and some kernels recompute under any policy, so only the blocks' own counts.
  policies = (one.params['policy'] for one in run.operations() if one.params.get('differentiated'))
  recomputes = any(isinstance(one, Remat) and '*' in one.policy for one in policies)
  return recomputes and not named_bytes(run.trace, only_recomputed=True)


@_evidence
def offload(run):
  """The optimizer's state is on the host, and the blocks' activations go there."""
  moves = (one for one in run.operations('device_put') if 'optimizer' not in one.scope)
  spaces = [result.memory_space for move in moves for result in move.results]
  return run.program.offloaded_state_bytes > 0 and spaces.count(jax.memory.Space.Host) >= 2


@_evidence
def prefetch(run):
  """Weights are gathered outside their own block, or the log says why not."""
  is_reported = any(
    impl.kernel == 'weights' and impl.unsupported_reason for impl in run.program.implementations
  )
  return is_reported or any(PREFETCH_SCOPE in one.scope for one in run.operations())


@_evidence
def bfloat16(run):
  """The blocks' results are in bfloat16."""
  outputs = (one for one in run.operations('name') if one.params['name'] == 'mixer_output')
  return {output.results[0].dtype.name for output in outputs} == {'bfloat16'}


@_evidence
def rounding(run):
  """The ring gathers its tokens in E4M3, and their gradients in E5M2."""
  gathered = {one.inputs[0].dtype.name for one in run.operations('all_gather')}
  return gathered >= {'float8_e4m3fn', 'float8_e5m2'}


@_evidence
def fp8_matmuls(run):
  """The operands of dense matmuls are rounded to fp8, and so are those of sorted experts."""
  return _rounds_operands(run)


@_evidence
def int8_matmuls(run):
  """The same, in int8."""
  return _rounds_operands(run)


def _rounds_operands(run):
  casts = run.operations('convert_element_type')
  rounded = [one for one in casts if one.params['new_dtype'] == run.knobs['MATMUL_DTYPE']]
  # The dispatch rounds tokens for its own reasons too, but no other code there rounds matrices.
  in_experts = any('/dispatch' in one.scope and _is_matrices(run, one) for one in rounded)
  is_sorted = run.knobs.get('MOE_DISPATCH', 'dense') != 'dense'
  return any('/dispatch' not in one.scope for one in rounded) and in_experts == is_sorted


def _is_matrices(run, cast):
  shape, specs = cast.results[0].shape, run.program.blueprint.weights.values()
  widths = {one.shape[1] for one in specs if one.axes[:2] == ('experts', 'embed')}
  return len(shape) == 3 and not widths.isdisjoint(shape[1:])


if __name__ in ('__main__', '__mp_main__'):  # The second is its name in the sweep's workers.
  required().start()
if __name__ == '__main__':
  run_and_exit()
