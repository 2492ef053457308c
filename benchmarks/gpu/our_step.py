"""Times our training step on the devices that it is shown, and estimates it.

python -m benchmarks.gpu.our_step SETTINGS.json --json=FILE [--mesh=JSON] [--profile=FOLDER]
"""

import argparse
import json
import logging
import math
import pathlib
from typing import Any

from paxml_moe.hardware import heap, platforms

# isort: split
import jax

from benchmarks.gpu.files import save
from benchmarks.gpu.kernel_times import profile_options
from benchmarks.gpu.kernels import describe_kernels
from benchmarks.gpu.measure import time_steps
from benchmarks.timing import TrainingStep
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.planning import estimates
from paxml_moe.utils.formatting import format_table

_PROFILED_STEPS = 3


def measure(step: TrainingStep) -> dict[str, Any]:
  program = step.program
  program.verify_kernels()  # As the launcher does. A wrong kernel's time means nothing.
  program.log_kernels()
  timing = time_steps(step, program.batch_size * program.seq_len)
  flops_per_second = program.flops_per_step / timing['step_seconds'] / program.mesh.size
  trained = program.task.train.learner.trained(program.blueprint)
  # A rehearsal on the CPU gets a stand-in GPU's estimate. A GPU whose specs we lack gets none.
  is_known = program.chip or program.backend.name == 'cpu'
  setting = estimates.of_program(step.job, program, step.fields) if is_known else None
  print(format_table(estimates.as_rows(setting)), flush=True)
  peaks = [(device.memory_stats() or {}).get('peak_bytes_in_use') for device in jax.devices()]
  return timing | {
    **estimates.as_json(setting),
    'devices': program.mesh.size,
    'parameters': program.blueprint.parameters,
    'trained_parameters': sum(math.prod(spec.stacked_shape) for spec in trained.values()),
    'documents_per_row': int(step.batch.segment_ids.max()),
    'auto_policy': program.auto_policy and str(program.auto_policy.choice),
    'flops_per_step': program.flops_per_step,
    'mfu': flops_per_second / program.chip.flops_per_second if program.chip else None,
    'peak_bytes': max(filter(None, peaks), default=None),
    **describe_kernels(program.implementations, program.kernel_failures, program.backend),
  }


def profile(step: TrainingStep, folder: str) -> None:
  with jax.profiler.trace(folder, profiler_options=profile_options()):
    for number in range(_PROFILED_STEPS):
      with jax.profiler.StepTraceAnnotation('train', step_num=number):
        step()
  print(f'The profile is in {folder}.')


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('settings', type=pathlib.Path)
  parser.add_argument('--json', type=pathlib.Path, required=True)
  parser.add_argument('--mesh', type=json.loads, help='ICI_MESH_SHAPE')
  parser.add_argument('--cpu_devices', type=int, help='how many devices to simulate')
  parser.add_argument('--profile')
  flags = parser.parse_args()
  logging.basicConfig(format='%(message)s')
  logging.getLogger('paxml_moe').setLevel(logging.INFO)
  if flags.cpu_devices:
    platforms.start_simulated_devices(flags.cpu_devices)
  if platforms.start_devices()[0].platform == 'cpu':
    heap.reuse_freed_memory()  # As training does.
  mesh = {'ICI_MESH_SHAPE': flags.mesh} if flags.mesh else {}
  step = TrainingStep(HuggingFace, json.loads(flags.settings.read_text()) | mesh)
  save(flags.json, measure(step))
  if flags.profile:  # Last, so that it neither slows the timed steps nor can lose their figures.
    profile(step, flags.profile)


if __name__ == '__main__':
  main()
