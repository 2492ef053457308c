"""Ways to spread a step over devices."""

from typing import Any

import jax

from paxml_moe.config.job import Job
from paxml_moe.layers.stack import Stack
from paxml_moe.sharding.axes import PIPELINE, split_of
from paxml_moe.sweep.evidence import Evidence
from paxml_moe.sweep.features.declaration import feature, layers_in


def has_stack(job: Job) -> bool:
  return bool(layers_in(job, Stack))


@feature(axis='data')
def data(run: Evidence) -> bool:
  """The rows are split over the axis, and no weight is."""
  return _splits_tokens(run, 'data', dim=0) and not _splits(run.program.shardings.weights, 'data')


@feature(axis='fsdp', cost=1.15)
def fsdp(run: Evidence) -> bool:
  """The rows and the stored weights are split over the axis."""
  return _splits_tokens(run, 'fsdp', dim=0) and _splits(run.program.shardings.weights, 'fsdp')


@feature(axis='expert')
def expert(run: Evidence) -> bool:
  """The rows are split over the axis, and each device has half of the experts."""
  return _splits_tokens(run, 'expert', dim=0) and _halves(run, 'experts')


@feature(axis='tensor', cost=1.15)
def tensor(run: Evidence) -> bool:
  """Each device has half of the heads and half of the vocabulary."""
  return _halves(run, 'heads') and _halves(run, 'vocab')


@feature(axis='context', cost=1.4)
def context(run: Evidence) -> bool:
  """Each row is split over the axis."""
  return _splits_tokens(run, 'context', dim=1)


@feature(same_result={'DCN_MESH_SHAPE': {'data': 2}})
def slices(run: Evidence) -> bool:
  """The data axis is twice as long as it is within a slice, and splits the rows."""
  within = run.knobs['ICI_MESH_SHAPE'].get('data', 1)
  return run.program.mesh.shape['data'] == 2 * within and _splits_tokens(run, 'data', dim=0)


@feature(same_result={'SHARD_MODE': 'auto'}, needs=[('fsdp', 'expert', 'tensor', 'context')])
def auto(run: Evidence) -> bool:
  """No result in the step has a sharding in its type."""
  results = (result for one in run.operations() for result in one.results)
  return not any(any(result.sharding.spec) for result in results if hasattr(result, 'sharding'))


@feature(same_result={'ZERO1': True}, needs=[('data', 'slices')])
def zero1(run: Evidence) -> bool:
  """The optimizer's state is split over the data axis."""
  return _splits(run.program.shardings.optimizer, 'data')


@feature(same_result={'GRADIENT_ACCUMULATION_STEPS': 2})
def accumulation(run: Evidence) -> bool:
  """A loop takes the tokens in two microbatches, or else a pipeline does."""
  if (pipeline := run.program.blueprint.pipeline).stages > 1:
    return pipeline.microbatches == 2
  inputs = (x for loop in run.operations('scan') for x in loop.inputs if x.dtype == 'int32')
  return any(x.ndim == 3 and x.shape[::2] == (2, run.program.seq_len) for x in inputs)


@feature(axis=PIPELINE, needs=[('accumulation',)], suits=has_stack, cost=1.4)
def pipeline(run: Evidence) -> bool:
  """A loop of the schedule's ticks hands activations from stage to stage."""
  ticks = run.program.blueprint.pipeline.ticks
  sends = (one for one in run.operations('ppermute') if one.crosses(PIPELINE))
  return any(ticks in send.loops for send in sends)


@feature(
  same_result={'PIPELINE_REPEATS': 2},
  other_result={'NUM_LAYERS': lambda own: max(own | 1, 5)},  # The stages do not divide them.
  needs=[('pipeline',)],
)
def circular(run: Evidence) -> bool:
  """The pipeline's schedule has two laps."""
  return run.program.blueprint.pipeline.repeats == 2 and pipeline(run)


def _splits(shardings: Any, axis: str) -> bool:
  return any(axis in names for one in jax.tree.leaves(shardings) for names in split_of(one.spec))


def _splits_tokens(run: Evidence, axis: str, dim: int) -> bool:
  """Whether some code for one device gets a piece of this dimension of the tokens [B, T]."""
  return any(
    array.ndim == 2 and array.shape[1] == run.program.seq_len and axis in split_of(spec, 2)[dim]
    for one in run.operations('shard_map')
    for array, spec in zip(one.inputs, one.params['in_specs'], strict=True)
  )


def _halves(run: Evidence, logical: str) -> bool:
  """Whether every weight with this logical axis is split along it."""
  for path, spec in run.program.blueprint.weights.items():
    if logical in spec.axes:
      dim = spec.axes.index(logical) - len(spec.shape)
      piece = run.program.shardings.weights[path].shard_shape(spec.stacked_shape)
      if piece[dim] == spec.shape[dim]:
        return False
  return True
