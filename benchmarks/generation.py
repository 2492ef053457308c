"""Times decoding, or a whole GRPO step, on one device with random weights.

python -m benchmarks.generation decode|grpo moe|granite|qwen3 [--toy] [--json=FILE]
"""

import argparse
import functools
import logging
import pathlib
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paxml_moe.hardware import heap, platforms

# isort: split
import jax
import numpy as np

from benchmarks.gpu import measure, report, workloads
from benchmarks.gpu.files import save
from benchmarks.gpu.kernels import describe_kernels
from benchmarks.peers.inputs import write_inputs
from benchmarks.timing import TrainingStep, seconds_of, take_turns
from paxml_moe.config.job import Job, Overrides
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.inference.sampling import Sampler
from paxml_moe.program import Program
from paxml_moe.training.loop import feed, rollouts


class Shape(NamedTuple):
  rows: int
  start: int  # The prompts' length.
  end: int  # The length of a finished sequence.


_CPU_MODEL, _CPU_CONFIG = 'moe', pathlib.Path(__file__).parent / 'peers/configs/bench-moe.json'
_SHAPES = {
  ('decode', 'gpu'): (Shape(1, 128, 512), Shape(64, 128, 512), Shape(256, 512, 1024)),
  ('decode', 'cpu'): (Shape(1, 32, 128), Shape(16, 32, 128), Shape(64, 128, 256)),
  ('decode', 'toy'): (Shape(4, 4, 24),),
  ('grpo', 'gpu'): (Shape(8, 128, 256), Shape(64, 128, 512)),
  ('grpo', 'cpu'): (Shape(8, 32, 64), Shape(32, 32, 128)),
  ('grpo', 'toy'): (Shape(8, 4, 8),),
}
_REPEATS = 3
_PROMPTS_PER_ROW = 8  # When lengths vary, this many prompts pass through each slot.


def time_decoding(settings: Mapping[str, Any], shape: Shape) -> tuple[Program, dict[str, Any]]:
  job = Job.create(HuggingFace, Overrides.of(settings), num_devices=1)
  program = job.program(jax.devices()[:1])
  program.verify_kernels()
  weights, steps = program.initial_weights(), shape.end - shape.start
  sampler, random = Sampler(program, shape=(shape.rows, shape.start)), np.random.default_rng(0)

  def seconds(lengths: Sequence[int]) -> float:
    prompts = random.integers(program.blueprint.vocab_size, size=(len(lengths), shape.start))
    pairs = zip(sampler.requests(prompts), lengths, strict=True)
    requests = [request._replace(max_tokens=length) for request, length in pairs]
    return seconds_of(lambda: sum(1 for _ in sampler.stream(weights, requests)))

  timers = [functools.partial(seconds, [length] * shape.rows) for length in (steps, 1)]
  whole, first = take_turns(timers, _REPEATS)
  varied = np.linspace(steps // 10, steps, _PROMPTS_PER_ROW * shape.rows).round().astype(int)
  sampler.engine.live_slots = sampler.engine.decoded_slots = 0
  varied_seconds = seconds(random.permutation(varied).tolist())
  return program, {
    'token_seconds': (whole - first) / (steps - 1),
    'first_token_seconds': first,
    'varied_tokens_per_second': sampler.engine.live_slots / varied_seconds,
    'live_share': sampler.engine.live_slots / sampler.engine.decoded_slots,
  }


def even_share(completion_ids: list[list[int]]) -> list[float]:
  """A reward that costs almost nothing, and differs within a group."""
  return [statistics.fmean(token % 2 == 0 for token in ids) for ids in completion_ids]


class GrpoStep(TrainingStep):
  """Each call samples, rewards and trains, as the trainer does, and returns the seconds."""

  def __init__(self, settings: Mapping[str, Any]) -> None:
    grpo = {'OBJECTIVE': 'grpo', 'REWARD': f'{__file__}:even_share'}
    super().__init__(HuggingFace, {**settings, **grpo})
    self.program.verify_kernels()
    self._sample = rollouts.RolloutMaker(self.program, self._data)
    self.sampling_seconds: list[float] = []

  def __call__(self) -> float:
    prompts, step = next(self._batches), len(self.sampling_seconds) + 1
    start = time.perf_counter()
    inputs = self._sample(self._state.weights, step, feed.InputBatch(prompts, {}, 0, 0, start))
    self.sampling_seconds.append(inputs.ready - start)
    return self.sampling_seconds[-1] + self._train_on(inputs.batch)


def time_grpo(settings: Mapping[str, Any], shape: Shape) -> tuple[Program, dict[str, Any]]:
  step = GrpoStep(settings)
  timing = measure.time_steps(step, shape.rows * (shape.end - shape.start))
  sampling = statistics.median(step.sampling_seconds[measure.WARM_UP_STEPS :])
  return step.program, timing | {'sampling_seconds': sampling}


_TIMERS = {'decode': time_decoding, 'grpo': time_grpo}


def time_case(kind: str, config: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
  with tempfile.TemporaryDirectory() as folder:
    settings = write_inputs(pathlib.Path(folder), kind, config, shape.rows, shape.start - 1)
    # With no stop token, a sample's length does not depend on the random weights.
    settings |= {'MAX_SEQ_LEN': shape.end, 'MAX_DECODE_STEPS': shape.end - shape.start}
    program, figures = _TIMERS[kind](settings | {'STOP_TOKENS': []}, shape)
  kernels = describe_kernels(program.implementations, program.kernel_failures, program.backend)
  return {'rows': shape.rows, 'positions': [shape.start, shape.end], **figures, **kernels}


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('kind', choices=_TIMERS)
  parser.add_argument('model', choices=[_CPU_MODEL, *workloads.CONFIGS], help='moe suits a CPU')
  parser.add_argument('--toy', action='store_true', help='rehearse at toy size')
  parser.add_argument('--json', type=pathlib.Path)
  flags = parser.parse_args()
  logging.basicConfig(format='%(message)s')
  if platforms.start_devices()[0].platform == 'cpu':
    heap.reuse_freed_memory()  # As the launcher does.
  if flags.model == _CPU_MODEL:
    size, config = 'cpu', workloads.read_config(_CPU_CONFIG, flags.toy)
  else:
    size, config = 'gpu', workloads.config_of(flags.model, flags.toy)
  cases = []
  for shape in _SHAPES[flags.kind, 'toy' if flags.toy else size]:
    cases.append({'model': flags.model, **time_case(flags.kind, config, shape)})
    if flags.json:
      save(flags.json, cases)
  print(report.generation_table(cases))


if __name__ == '__main__':
  main()
