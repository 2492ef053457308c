"""For a step that does not fit: where its memory goes, and what would help."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any

from paxml_moe.config.job import Job
from paxml_moe.execution.program import Program
from paxml_moe.planning.layout import Layout
from paxml_moe.planning.workload import Workload
from paxml_moe.sharding.axes import TABLE
from paxml_moe.sharding.mesh import named_sizes
from paxml_moe.system.tables import format_bytes, format_table

_PARTS = {
  'weights': 'Weights',
  'optimizer': 'Optimizer state',
  'gradients': 'Gradients',
  'saved_activations': 'Activations kept for the backward pass',
  'one_block': "One block's gathered weights and activations",
}


def layout_of(job: Job, program: Program, batch_fields: Collection[str]) -> Layout:
  """The job as it is configured."""
  task = program.task
  return Layout(
    Workload.of(program, batch_fields),
    dict(program.mesh.shape),
    task.train.accumulation_steps,
    task.mesh.zero1,
    getattr(job.experiment, 'MOE_DISPATCH', None),
    named_sizes(task.mesh.dcn_shape),
  )


def explain(job: Job, program: Program, batch_fields: Collection[str]) -> str:
  layout = layout_of(job, program, batch_fields)
  parts = [(_PARTS[name], format_bytes(size)) for name, size in layout.memory._asdict().items()]
  sections = {"Where a device's memory goes, by estimate": parts}
  remedies = sorted(_remedies(job, layout), reverse=True)
  sections['What would help, by estimate'] = [
    *((change, f'saves {format_bytes(saved)}') for saved, change in remedies if saved > 0),
    ('--mode=plan', 'tries every mesh and accumulation'),
  ]
  return '\n'.join(f'{title}:\n{format_table(rows, "  ")}' for title, rows in sections.items())


def _remedies(job: Job, layout: Layout) -> Iterator[tuple[float, str]]:
  """The bytes that each change would save, and the change."""
  memory, sizes, work = layout.memory, layout.sizes, layout.workload

  def saved_by(**changes: Any) -> float:
    return sum(memory) - sum(dataclasses.replace(layout, **changes).memory)

  def knob(name: str) -> object:
    return getattr(job.experiment, name, None)

  if sizes['data'] > 1:
    yield saved_by(zero1=True), '--fdl.ZERO1=True'
    merged = {**sizes, 'data': 1, 'fsdp': sizes['fsdp'] * sizes['data']}
    yield saved_by(sizes=merged), "Give the data axis's devices to fsdp"
  doubled = {**sizes, 'fsdp': 2 * sizes['fsdp']}
  larger = dataclasses.replace(work, rows=2 * work.rows)
  yield saved_by(sizes=doubled, workload=larger), 'A TOPOLOGY twice as large, with twice the fsdp'
  steps = 2 * layout.accumulation_steps
  if work.rows % (steps * math.prod(sizes[axis] for axis in TABLE['batch'])) == 0:
    yield saved_by(accumulation_steps=steps), f'--fdl.GRADIENT_ACCUMULATION_STEPS={steps}'
  if knob('CHECKPOINT_POLICY') not in (None, 'save_nothing'):
    inputs_only = work.num_layers * work.seq_len * work.token_bytes
    lean = dataclasses.replace(work, saved_bytes_per_row=inputs_only)
    yield saved_by(workload=lean), '--fdl.CHECKPOINT_POLICY=save_nothing'
  if knob('OPTIMIZER') in ('adamw', 'muon') and knob('MOMENT_DTYPE') == 'float32':
    yield memory.optimizer / 2, '--fdl.MOMENT_DTYPE=bfloat16'
