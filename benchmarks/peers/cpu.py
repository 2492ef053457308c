"""Steps on the CPU, by transformers and by us: float32, AdamW with clipping, and no remat."""

import contextlib
import functools
import json
import pathlib
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from benchmarks.launching import GRANITE
from benchmarks.peers.environments import Bench
from benchmarks.peers.inputs import write_inputs, write_text
from benchmarks.timing import TrainingStep, seconds_of, take_turns
from paxml_moe.base_task import Decode
from paxml_moe.config.job import Job, Overrides
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.inference.sampling import Sampler

_HERE = pathlib.Path(__file__).parent
_ROWS, _LENGTH, _REPEATS = 4, 512, 7
_MATRIX, _FEW_REPEATS = 2048, 3
_PLAIN = {'FPROP_DTYPE': 'float32', 'CHECKPOINT_POLICY': 'save_everything'}
_LORA = (2, 256, 16)  # Rows, their length, and the rank.
_DECODED_ROWS, _PROMPT, _NEW_TOKENS = (1, 16), 15, 24
# Each is a config file and changes to it.
WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
  'moe': ('bench-moe.json', {}),
  'other_moe': (
    'bench-moe.json',
    {'hidden_size': 448, 'num_experts': 24, 'num_experts_per_tok': 3},
  ),
  'qwen35': ('bench-qwen35.json', {}),
  'many_experts': ('bench-moe.json', {'num_experts': 256}),
}


def compare(bench: Bench, name: str) -> Iterator[tuple[str, float, float]]:
  """(measure, the peer's figure, ours)."""
  settings = _settings(bench, name, _ROWS, _LENGTH)
  ours = TrainingStep(HuggingFace, settings)
  square, matmul = jax.numpy.ones((_MATRIX, _MATRIX)), jax.jit(jax.numpy.matmul)
  with _peer(bench, name, 'train', settings['HF_MODEL'], settings['TRAIN_DATA'], _ROWS) as theirs:
    timers = [theirs, ours, lambda: seconds_of(matmul, square, square)]
    their_seconds, our_seconds, matmul_seconds = take_turns(timers, _REPEATS)
  yield 'step, s', their_seconds, our_seconds
  limit = matmul_seconds * ours.program.flops_per_step / (2 * _MATRIX**3)
  yield 'step against its FLOPs as one dense matmul, s', limit, our_seconds


def lora(bench: Bench, name: str) -> Iterator[tuple[str, float, float]]:
  """On Granite's attention and experts. PEFT takes over 12 GiB, so the sides do not alternate."""
  rows, length, rank = _LORA
  data = write_text(bench.folder, GRANITE, rows, length)
  settings = {'HF_MODEL': GRANITE, 'TRAIN_DATA': data, 'LORA_RANK': rank, **_PLAIN}
  with _peer(bench, name, 'lora', GRANITE, data, rows, rank) as theirs:
    (their_seconds,) = take_turns([theirs], _FEW_REPEATS)
  ours = TrainingStep(HuggingFace, settings | {'GLOBAL_BATCH_SIZE': rows, 'MAX_SEQ_LEN': length})
  yield 'step, s', their_seconds, take_turns([ours], _FEW_REPEATS)[0]


def decode(bench: Bench, name: str) -> Iterator[tuple[str, float, float]]:
  """Greedy decoding with Granite. The prefill is timed separately and subtracted."""
  data = write_text(bench.folder, GRANITE, max(_DECODED_ROWS), _PROMPT)
  prompts = [json.loads(line)['input_ids'] for line in pathlib.Path(data).read_text().splitlines()]
  program = Job.create(HuggingFace, Overrides({'HF_MODEL': GRANITE, **_PLAIN})).program(
    jax.devices()
  )
  weights = program.initial_weights()
  short, long = (
    Sampler(program, settings=Decode(max_steps=count, temperature=0, stop_tokens=[]))
    for count in (1, 1 + _NEW_TOKENS)
  )

  def ours(rows: int) -> float:
    spent = [seconds_of(sampler, weights, prompts[:rows]) for sampler in (long, short)]
    return (spent[0] - spent[1]) / _NEW_TOKENS

  for rows in _DECODED_ROWS:
    with _peer(bench, name, 'decode', GRANITE, data, rows, _NEW_TOKENS) as theirs:
      their_seconds, our_seconds = take_turns([theirs, functools.partial(ours, rows)], _FEW_REPEATS)
    yield f'token at batch {rows}, s', their_seconds, our_seconds


def scale(bench: Bench, name: str) -> Iterator[tuple[str, float, float]]:
  """(measure, our figure at the usual size, at ten times that)."""
  steps = [TrainingStep(HuggingFace, _settings(bench, name, n * _ROWS, _LENGTH)) for n in (1, 10)]
  usual, larger = take_turns(steps, 3)
  yield 'step with 10 times the rows, s', usual, larger

  def working_mib(length: int) -> float:
    job = Job.create(HuggingFace, Overrides(_settings(bench, name, _ROWS, length)))
    program = job.program(jax.devices())
    step = program.lower().compile()
    return step.memory_analysis().temp_size_in_bytes / 2**20

  yield 'memory with 10 times the length, MiB', working_mib(_LENGTH), working_mib(10 * _LENGTH)


@contextlib.contextmanager
def _peer(bench: Bench, name: str, *arguments: Any) -> Iterator[Callable[[], float]]:
  """transformers in a process of its own. Each call has it take a step, and gives the seconds."""
  command = [bench.python('transformers'), _HERE / 'transformers_side.py', *map(str, arguments)]
  with (
    (bench.folder / f'{name}.transformers.log').open('w') as log,
    subprocess.Popen(command, 1, None, subprocess.PIPE, subprocess.PIPE, log, text=True) as peer,
  ):

    def step() -> float:
      print(file=peer.stdin, flush=True)
      if not (line := peer.stdout and peer.stdout.readline()):
        raise SystemExit(f'transformers failed. See {log.name}.')
      time.sleep(0.3)  # Its threads spin for a while after their work.
      return float(line)

    yield step


def _settings(bench: Bench, name: str, rows: int, length: int) -> dict[str, Any]:
  file, changes = WORKLOADS[name]
  config = json.loads((_HERE / 'configs' / file).read_text()) | changes
  inputs = write_inputs(bench.folder, name, config, rows, length)
  return inputs | _PLAIN
