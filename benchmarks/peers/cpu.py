"""Training steps on the CPU, by transformers and by us: float32, AdamW with clipping, no remat."""

import json
import pathlib
import subprocess
import time
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.peers.environments import Bench
from benchmarks.peers.inputs import write_inputs
from benchmarks.timing import TrainingStep, seconds_of, take_turns
from paxml_moe.config.job import Job, Overrides
from paxml_moe.experiments.huggingface.experiment import HuggingFace

_HERE = pathlib.Path(__file__).parent
_ROWS, _LENGTH, _REPEATS = 4, 512, 7
_MATRIX = 2048
# Each is a config file and changes to it.
WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
  'moe': ('bench-moe.json', {}),
  'qwen35': ('bench-qwen35.json', {}),
  'many_experts': ('bench-moe.json', {'num_experts': 256}),
}


def compare(bench: Bench, name: str) -> Iterator[tuple[str, float, float]]:
  """(measure, the peer's figure, ours)."""
  settings = _settings(bench, name, _ROWS, _LENGTH)
  ours = TrainingStep(HuggingFace, settings)
  command = [bench.python('transformers'), str(_HERE / 'transformers_side.py')]
  command += [settings['HF_MODEL'], settings['TRAIN_DATA'], str(_ROWS)]
  square, matmul = jax.numpy.ones((_MATRIX, _MATRIX)), jax.jit(jax.numpy.matmul)
  with (
    (bench.folder / f'{name}.transformers.log').open('w') as log,
    subprocess.Popen(command, 1, None, subprocess.PIPE, subprocess.PIPE, log, text=True) as peer,
  ):

    def theirs() -> float:
      print(file=peer.stdin, flush=True)
      if not (line := peer.stdout and peer.stdout.readline()):
        raise SystemExit(f'transformers failed. See {log.name}.')
      time.sleep(0.3)  # Its threads spin for a while after their work.
      return float(line)

    timers = [theirs, ours, lambda: seconds_of(matmul, square, square)]
    their_seconds, our_seconds, matmul_seconds = take_turns(timers, _REPEATS)
  yield 'step, s', their_seconds, our_seconds
  limit = matmul_seconds * ours.program.flops_per_step / (2 * _MATRIX**3)
  yield 'step against its FLOPs as one dense matmul, s', limit, our_seconds


def scale(bench: Bench, name: str) -> Iterator[tuple[str, float, float]]:
  """(measure, our figure at the usual size, at ten times that)."""
  steps = [TrainingStep(HuggingFace, _settings(bench, name, n * _ROWS, _LENGTH)) for n in (1, 10)]
  usual, larger = take_turns(steps, 3)
  yield 'step with 10 times the rows, s', usual, larger

  def working_mib(length: int) -> float:
    job = Job.create(HuggingFace, Overrides(_settings(bench, name, _ROWS, length)))
    program = job.program(jax.devices())
    step = program.train_step.lower(program.abstract_state, program.abstract_batch()).compile()
    return step.memory_analysis().temp_size_in_bytes / 2**20

  yield 'memory with 10 times the length, MiB', working_mib(_LENGTH), working_mib(10 * _LENGTH)


def _settings(bench: Bench, name: str, rows: int, length: int) -> dict[str, Any]:
  file, changes = WORKLOADS[name]
  config = json.loads((_HERE / 'configs' / file).read_text()) | changes
  inputs = write_inputs(bench.folder, name, config, rows, length)
  return inputs | {'FPROP_DTYPE': 'float32', 'CHECKPOINT_POLICY': 'save_everything'}
