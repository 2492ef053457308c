"""Every valid way to run a job on its topology, fastest first by estimate."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from paxml_moe.config.job import Job
from paxml_moe.errors import UserError
from paxml_moe.hardware.chips import Chip, Tpu
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.planning import advice, tuning
from paxml_moe.planning.setting import Setting
from paxml_moe.sharding.axes import TABLE
from paxml_moe.sharding.mesh import Division

_DISPATCHES = ('ring', 'ring_3d', 'all_to_all')
_MAX_ACCUMULATION_STEPS = 64


@dataclasses.dataclass(frozen=True)
class Candidate:
  knobs: Mapping[str, Any]
  setting: Setting


def candidates(job: Job, num_devices: int, chip: Chip, fixed: Collection[str]) -> list[Candidate]:
  """The knobs in `fixed` stay as they are, and so does the global batch."""
  mesh, data = job.task.mesh, job.train_input
  blueprint = Blueprint.of(job.task.model, data.seq_len)
  steps = [job.task.train.accumulation_steps]
  if 'GRADIENT_ACCUMULATION_STEPS' not in fixed:
    steps = [n for n in range(1, _MAX_ACCUMULATION_STEPS + 1) if data.batch_size % n == 0]

  def shapes_for(count: int) -> list[dict[str, int]]:
    rows = Division('the rows of a microbatch', data.batch_size // count, TABLE['batch'])
    shapes = mesh.working_shapes(num_devices, [*blueprint.divisions, rows])
    if 'ICI_MESH_SHAPE' in fixed:
      shapes = [shape for shape in shapes if sizes_of(shape) == mesh.sizes(num_devices)]
    if 'ZERO1' in fixed and mesh.zero1:
      shapes = [shape for shape in shapes if sizes_of(shape)['data'] > 1]
    # With no experts, that axis would only be a second name for FSDP.
    return [shape for shape in shapes if blueprint.routers or 'expert' not in shape]

  def sizes_of(shape: dict[str, int]) -> dict[str, int]:
    return dataclasses.replace(mesh, ici_shape=shape).sizes(num_devices)

  settings: list[dict[str, Any]] = [
    {'ICI_MESH_SHAPE': shape, 'GRADIENT_ACCUMULATION_STEPS': count}
    for count in steps
    for shape in shapes_for(count)
  ]
  if not settings:
    job.program(num_devices)  # Its error names the size that the mesh does not divide.
    raise UserError(f'No mesh of {num_devices} devices suits {job.name}.')
  fixed = {*fixed, *(name for name in tuning.KNOBS if name not in job.knobs_in_use)}
  # The experiment's own chunks of experts may not suit this mesh.
  free = {} if 'MOE_CHUNK_EXPERTS' in fixed else {'MOE_CHUNK_EXPERTS': None}
  first = job.with_knobs(settings[0] | free)
  program = first.program(num_devices)
  given = advice.setting_of(first, program, data.batch_fields(program.limits))
  dispatches = [None] if not blueprint.routers else list(_dispatches(job, chip, fixed))

  found = []
  for knobs, dispatch in itertools.product(settings, dispatches):
    sizes = sizes_of(knobs['ICI_MESH_SHAPE'])
    if sizes['expert'] == 1 and dispatch != dispatches[0]:
      continue  # No token leaves its device, so they are all alike.
    zero1 = sizes['data'] > 1 and (mesh.zero1 or 'ZERO1' not in fixed)
    layout = dataclasses.replace(
      given.layout,
      chip=chip,
      sizes=sizes,
      accumulation_steps=knobs['GRADIENT_ACCUMULATION_STEPS'],
      zero1=zero1,
      dispatch=dispatch,
    )
    if layout.own_experts > (chunk := given.chunk_experts or 1) and layout.own_experts % chunk:
      continue
    setting = tuning.tuned(dataclasses.replace(given, layout=layout), fixed)
    knobs = knobs | ({'ZERO1': zero1} if zero1 != mesh.zero1 else {})
    knobs |= {'MOE_DISPATCH': dispatch} if dispatch else {}
    for name, value in tuning.knobs_of(setting).items():
      knobs |= {} if name in fixed or value == getattr(job.experiment, name) else {name: value}
    found.append(Candidate(knobs, setting))
  return sorted(found, key=lambda one: (one.setting.step_seconds, one.setting.peak_bytes))


def _dispatches(job: Job, chip: Chip, fixed: Collection[str]) -> Iterator[str | None]:
  """Its own, and then the others that its further settings allow."""
  yield (own := getattr(job.experiment, 'MOE_DISPATCH', None))
  if own is None or 'MOE_DISPATCH' in fixed:
    return
  # Off a TPU, the two rings are one.
  alike = {own} if isinstance(chip, Tpu) else {own.removesuffix('_3d'), 'ring_3d'}
  for name in (other for other in _DISPATCHES if other not in alike):
    try:
      Blueprint.of(job.with_knobs({'MOE_DISPATCH': name}).task.model, job.train_input.seq_len)
    except UserError:
      continue
    yield name
