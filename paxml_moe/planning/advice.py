"""For a step that does not fit: where its memory goes, and what would help."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from paxml_moe.base_layer.remat import NOTHING
from paxml_moe.config.job import Job
from paxml_moe.cost_model import tuning
from paxml_moe.cost_model.auto_policy import AutoPolicy
from paxml_moe.cost_model.setting import Setting
from paxml_moe.cost_model.strategy import Strategy
from paxml_moe.kernels import block_formats
from paxml_moe.program import Program
from paxml_moe.sharding.mesh import named_sizes, row_divisions
from paxml_moe.utils.formatting import format_bytes, format_table

_PARTS = {
  'weights': 'Weights',
  'optimizer': 'Optimizer state',
  'gradients': 'Gradients',
  'saved_activations': 'Activations kept for the backward pass',
  'one_block': "One block's gathered weights and activations",
}


def setting_of(job: Job, program: Program, batch_fields: Collection[str]) -> Setting:
  """The planner's description of the job as it is configured."""
  if isinstance(program.auto_policy, AutoPolicy):
    return program.auto_policy.setting
  return Setting.of(program, job.experiment, batch_fields)


def explain(job: Job, program: Program, batch_fields: Collection[str]) -> str:
  setting = setting_of(job, program, batch_fields)
  parts = [(_PARTS[name], format_bytes(size)) for name, size in setting.memory._asdict().items()]
  sections = {"Where a device's memory goes, by estimate": parts}
  remedies = sorted([*_remedies(job, setting), *_narrower_formats(job, program)], reverse=True)
  sections['What would help, by estimate'] = [
    *((change, f'saves {format_bytes(saved)}') for saved, change in remedies if saved > 0),
    ('--mode=plan', 'searches all meshes, and combines these changes'),
  ]
  return '\n'.join(f'{title}:\n{format_table(rows, "  ")}' for title, rows in sections.items())


def as_flag(knob: str, value: Any) -> str:
  return f'--fdl.{knob}={value}'.replace("'", '')


def _remedies(job: Job, setting: Setting) -> Iterator[tuple[float, str]]:
  """Possible changes to the job, each as (estimated bytes saved, flag or description)."""
  strategy, ici = setting.strategy, named_sizes(setting.strategy.mesh.ici_shape)

  def saved_by(other: Strategy, **changes: Any) -> float:
    changed = dataclasses.replace(setting, strategy=dataclasses.replace(other, **changes))
    return setting.peak_bytes - changed.peak_bytes

  def divides(other: Strategy) -> bool:
    return not other.mesh.misfit(strategy.workload.blueprint.divisions)

  if strategy.sizes['data'] > 1:
    yield saved_by(strategy.with_mesh(zero1=True)), '--fdl.ZERO1=True'
    merged = strategy.with_mesh(ici_shape=ici | {'data': 1, 'fsdp': ici['fsdp'] * ici['data']})
    if divides(merged):
      yield saved_by(merged), "Give the data axis's devices to fsdp"
  doubled, rows = strategy.with_mesh(ici_shape=ici | {'fsdp': 2 * ici['fsdp']}), strategy.rows
  if divides(doubled):
    yield saved_by(doubled, rows=2 * rows), 'A TOPOLOGY twice as large, with twice the fsdp'
  steps = 2 * strategy.accumulation_steps
  if rows % steps == 0 and not strategy.mesh.misfit(row_divisions(rows, steps)):
    yield saved_by(strategy, accumulation_steps=steps), f'--fdl.GRADIENT_ACCUMULATION_STEPS={steps}'
  has_moments = getattr(job.experiment, 'OPTIMIZER', None) in ('adamw', 'muon')
  if has_moments and getattr(job.experiment, 'MOMENT_DTYPE', None) == 'float32':
    yield setting.memory.optimizer / 2, '--fdl.MOMENT_DTYPE=bfloat16'

  lean, own, best = setting.with_policy(NOTHING), tuning.knobs_of(setting), {}
  # For each knob, offer only the value that saves the most memory.
  for other in sorted([lean, *tuning.savings(setting)], key=lambda option: -option.peak_bytes):
    for name, value in tuning.knobs_of(other).items():
      if value != own[name] and hasattr(job.experiment, name):
        kind = str(value) if name == 'OFFLOAD' else name
        best[kind] = setting.peak_bytes - other.peak_bytes, as_flag(name, value)
  yield from best.values()


def _narrower_formats(job: Job, program: Program) -> Iterator[tuple[float, str]]:
  """What each quantized FROZEN_DTYPE would save, if the job has frozen weights."""
  if not (program.blueprint.adapters or program.model.frozen):
    return
  for name in block_formats.BY_NAME if 'FROZEN_DTYPE' in job.knobs_in_use else ():
    other = job.with_knobs({'FROZEN_DTYPE': name}).program(program.mesh.size)
    yield (
      program.state_bytes_per_device - other.state_bytes_per_device,
      as_flag('FROZEN_DTYPE', name),
    )
