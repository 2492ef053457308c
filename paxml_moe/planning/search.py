"""Searches the meshes and memory settings for a job, and ranks them by estimated step time."""

import collections
import contextlib
import dataclasses
import operator
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from paxml_moe.config.job import Job
from paxml_moe.cost_model import tuning
from paxml_moe.cost_model.auto_policy import AutoPolicy
from paxml_moe.cost_model.setting import Setting
from paxml_moe.cost_model.strategy import Strategy
from paxml_moe.errors import UserError
from paxml_moe.hardware.chips import Chip, Gpu, Tpu
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.planning.advice import as_flag
from paxml_moe.sharding.axes import PIPELINE
from paxml_moe.sharding.mesh import MeshLayout, count_slices, named_sizes, row_divisions

_DISPATCHES = ('ring', 'ring_3d', 'all_to_all')
_EXCHANGE_KNOBS = {'ICI_MESH_SHAPE', 'MOE_DISPATCH'}
_ACROSS_SLICES = ('data', PIPELINE, 'fsdp')
_MAX_ACCUMULATION_STEPS = 64
_MAX_STAGES, _MAX_REPEATS = 16, 8
_SUGGESTIONS = 3
_SHORTLIST = 8  # How many meshes are tuned for each number of stages and of microbatches.
_MAX_BUBBLE = 1 / 3  # The most of a step that a pipeline may idle, unless the user set the mesh.


class Candidate(NamedTuple):
  knobs: Mapping[str, Any]
  setting: Setting

  @property
  def flags(self) -> list[str]:
    return [as_flag(name, value) for name, value in self.knobs.items()]


def best_meshes(job: Job, num_devices: int, chip: Chip) -> list[str]:
  """The flags of the fastest meshes that fit, to suggest in place of a job's invalid mesh."""
  fixed = job.overrides.knobs.keys() - {'ICI_MESH_SHAPE'}
  by_mesh: dict[str, str] = {}
  with contextlib.suppress(UserError):
    for found in candidates(job, num_devices, chip, fixed):
      if found.setting.fits:
        by_mesh.setdefault(str(found.knobs['ICI_MESH_SHAPE']), shlex.join(found.flags))
  return list(by_mesh.values())[:_SUGGESTIONS]


def candidates(job: Job, num_devices: int, chip: Chip, fixed: Collection[str]) -> list[Candidate]:
  """Every valid setting, fastest first. The `fixed` knobs and the global batch size are kept."""
  own, data = job.task.mesh, job.train_input
  blueprint = Blueprint.of(job.task.model, data.seq_len)
  optional = (*tuning.KNOBS, 'PIPELINE_REPEATS', 'DCN_MESH_SHAPE', 'PREFETCH_WEIGHTS')
  fixed = {*fixed, *(name for name in optional if name not in job.knobs_in_use)}
  if not (splits := list(_splits(job, blueprint, num_devices, fixed))):
    job.program(num_devices)  # Building the program may raise an error that names the bad size.
    raise UserError(f'No mesh of {num_devices} devices suits {job.name}.')

  # Trace without MOE_CHUNK_EXPERTS: it may not divide the experts per device of the traced mesh.
  free = {} if 'MOE_CHUNK_EXPERTS' in fixed else {'MOE_CHUNK_EXPERTS': None}
  first = job.with_knobs(_mesh_knobs(*splits[0], own) | free)
  program = first.program(num_devices)
  given = Setting.of(program, first.experiment, data.batch_fields(program.limits))
  auto = program.auto_policy if isinstance(program.auto_policy, AutoPolicy) else None
  # CHECKPOINT_POLICY stays at `auto`, which will pick the same policy when the job runs.
  fixed |= {'CHECKPOINT_POLICY'} if auto else set()
  dispatches = [None] if not blueprint.routers else list(_dispatches(job, chip, fixed))

  base = dataclasses.replace(given.strategy, chip=chip, dispatch=dispatches[0])
  options = (dataclasses.replace(base, mesh=mesh, accumulation_steps=n) for mesh, n in splits)
  chunk = given.chunk_experts or 1
  options = (option for option in options if max(option.local_experts, chunk) % chunk == 0)
  is_asked_for = 'ICI_MESH_SHAPE' in fixed or named_sizes(own.dcn_shape)[PIPELINE] > 1
  tries_prefetching = 'PREFETCH_WEIGHTS' not in fixed and isinstance(chip, Gpu) and num_devices > 1
  found = []
  for strategy in _shortlist(options, own):
    if strategy.stages > 1 and 'PIPELINE_REPEATS' not in fixed:
      strategy = _with_best_repeats(strategy)
    if strategy.placement.bubble > _MAX_BUBBLE and not is_asked_for:
      continue
    # With no expert axis no token leaves its device, so the dispatches are all alike.
    for dispatch in dispatches if strategy.sizes['expert'] > 1 else dispatches[:1]:
      start = dataclasses.replace(given, strategy=dataclasses.replace(strategy, dispatch=dispatch))
      # Between nodes a ragged all-to-all is dense, and may crash. Only the user can ask for it.
      if start.strategy.asks_for_all_to_all_across_nodes and _EXCHANGE_KNOBS - fixed:
        continue
      starts = [start]
      if tries_prefetching:
        choices = [False, True] if start.may_prefetch else [False]
        starts = [dataclasses.replace(start, prefetches=choice) for choice in choices]
      tuned = (auto.tuned(one, fixed) if auto else tuning.tuned(one, fixed) for one in starts)
      setting = min(tuned, key=lambda option: (not option.fits, option.step_seconds))
      knobs = _mesh_knobs(strategy.mesh, strategy.accumulation_steps, own)
      knobs |= {'MOE_DISPATCH': dispatch} if dispatch else {}
      # An experiment's own value may follow from its mesh, so it is never left to apply.
      if tries_prefetching:
        knobs['PREFETCH_WEIGHTS'] = setting.prefetches
      for name, value in tuning.knobs_of(setting).items():
        knobs |= {} if name in fixed or value == getattr(job.experiment, name) else {name: value}
      found.append(Candidate(knobs, setting))
  if not found:
    raise UserError(
      f'No mesh of {num_devices} devices suits the knobs that are set for {job.name}.'
    )
  return sorted(found, key=operator.attrgetter('setting.step_seconds', 'setting.peak_bytes'))


def _mesh_knobs(mesh: MeshLayout, steps: int, own: MeshLayout) -> dict[str, Any]:
  """The knobs that give a job this mesh in place of its `own`, and so many microbatches."""
  fields = {'DCN_MESH_SHAPE': 'dcn_shape', 'PIPELINE_REPEATS': 'pipeline_repeats', 'ZERO1': 'zero1'}
  changed = (knob for knob, name in fields.items() if getattr(mesh, name) != getattr(own, name))
  others = {knob: getattr(mesh, fields[knob]) for knob in changed}
  return {'ICI_MESH_SHAPE': mesh.ici_shape, **others, 'GRADIENT_ACCUMULATION_STEPS': steps}


def _splits(
  job: Job, blueprint: Blueprint, num_devices: int, fixed: Collection[str]
) -> Iterator[tuple[MeshLayout, int]]:
  """Each mesh that divides the model's sizes, with each valid number of microbatches."""
  own, rows, divisions = job.task.mesh, job.train_input.batch_size, blueprint.divisions
  counts = [job.task.train.accumulation_steps]
  if 'GRADIENT_ACCUMULATION_STEPS' not in fixed:
    counts = [n for n in range(1, _MAX_ACCUMULATION_STEPS + 1) if rows % n == 0]
  for mesh in _meshes(own, blueprint, num_devices, fixed):
    sizes = mesh.axis_sizes
    if mesh.misfit(divisions) or ('ZERO1' in fixed and own.zero1 and sizes['data'] == 1):
      continue
    if 'expert' in mesh.ici_shape and not blueprint.routers:
      continue  # In a dense model, the expert axis would act just as FSDP does.
    mesh = mesh if 'ZERO1' in fixed else dataclasses.replace(mesh, zero1=sizes['data'] > 1)
    for count in counts:
      has_enough_microbatches = mesh.pipeline_repeats == 1 or count >= sizes[PIPELINE]
      if has_enough_microbatches and not mesh.misfit(row_divisions(rows, count)):
        yield mesh, count


def _meshes(
  own: MeshLayout, blueprint: Blueprint, num_devices: int, fixed: Collection[str]
) -> Iterator[MeshLayout]:
  slices, across = count_slices(own.dcn_shape), [own.dcn_shape]
  if slices > 1 and 'DCN_MESH_SHAPE' not in fixed:
    others = ({axis: slices} for axis in _ACROSS_SLICES)
    across += [shape for shape in others if named_sizes(shape) != named_sizes(own.dcn_shape)]
  layers = max((len(stack.kinds) for stack in blueprint.placements.values()), default=1)
  repeats = own.pipeline_repeats if 'PIPELINE_REPEATS' in fixed else 1
  for dcn in across:
    start = dataclasses.replace(own, dcn_shape=dcn, pipeline_repeats=repeats)
    if 'ICI_MESH_SHAPE' in fixed:
      yield start.resolved(num_devices)
    else:
      for stages in range(1, max(min(layers, _MAX_STAGES) // named_sizes(dcn)[PIPELINE], 1) + 1):
        yield from start.reshaped(num_devices, stages)


def _shortlist(options: Iterable[Strategy], own: MeshLayout) -> Iterator[Strategy]:
  """The meshes worth tuning. Of the many with a pipeline or another DCN shape, only the best."""
  groups = collections.defaultdict(list)
  for option in options:
    if option.stages == 1 and option.mesh.dcn_shape == own.dcn_shape:
      yield option
    else:
      groups[str(option.mesh.dcn_shape), option.stages, option.accumulation_steps].append(option)
  for group in groups.values():
    ranked = sorted(map(Setting, group), key=lambda plain: (not plain.fits, plain.step_seconds))
    yield from (setting.strategy for setting in ranked[:_SHORTLIST])


def _with_best_repeats(strategy: Strategy) -> Strategy:
  """Picks the fastest PIPELINE_REPEATS. More repeats shrink the bubble, but add traffic."""
  most = min(len(strategy.placement.kinds) // strategy.stages, _MAX_REPEATS)
  most = most if strategy.accumulation_steps >= strategy.stages else 1
  options = [strategy.with_mesh(pipeline_repeats=count) for count in range(1, max(most, 1) + 1)]
  return min(options, key=lambda option: Setting(option).step_seconds)


def _dispatches(job: Job, chip: Chip, fixed: Collection[str]) -> Iterator[str | None]:
  """The job's MOE_DISPATCH, and then the others that are valid with its settings."""
  yield (own := getattr(job.experiment, 'MOE_DISPATCH', None))
  if own is None or 'MOE_DISPATCH' in fixed:
    return
  # `ring_3d` differs from `ring` only on a TPU.
  alike = {own} if isinstance(chip, Tpu) else {own.removesuffix('_3d'), 'ring_3d'}
  for name in (other for other in _DISPATCHES if other not in alike):
    try:
      Blueprint.of(job.with_knobs({'MOE_DISPATCH': name}).task.model, job.train_input.seq_len)
    except UserError:
      continue
    yield name
