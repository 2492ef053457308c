"""Times each step of a study, on a small input and on one ten times as large.

  python -m benchmarks.entry_points [NAME ...]

Each case is called twice, with a compilation cache that starts empty. A first call may compile.
"""

import argparse
import contextlib
import functools
import io
import itertools
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import paxml_moe
from paxml_moe import report
from paxml_moe.launcher.main import main as launch
from paxml_moe.utils.formatting import format_table

Call = Callable[[], object]
_QUIET: dict[str, Any] = {'verbose': False, 'SAMPLE_PROMPT': None, 'EVAL_DATA': None}
_WIDTHS = {'MODEL_DIMS': 128, 'HIDDEN_DIMS': 256, 'EXPERT_DIMS': 128, 'DIMS_PER_HEAD': 32}
_TEMPLATE = '{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}'
_numbers = itertools.count()
CASES: dict[str, tuple[str, Callable[[int], Call]]] = {}


def case(small: str) -> Callable[[Callable[[int], Call]], None]:
  """Registers a function that prepares a call at a scale of 1 or 10. `small` is the input at 1."""
  return lambda prepare: CASES.update({prepare.__name__: (small, prepare)})


def new_folder() -> str:
  return f'folder_{next(_numbers)}'


def texts(count: int) -> list[str]:
  """About 100 bytes each, and new at each call, so that no cached index serves them."""
  salt = next(_numbers)
  return [f'{salt}: ' + f'{n} times {n} is {n * n}. ' * 4 for n in range(count)]


def trained(**knobs: Any) -> paxml_moe.Run:
  return paxml_moe.train('Quickstart', new_folder(), **_QUIET | {'NUM_TRAIN_STEPS': 2} | knobs)


def widths(scale: int) -> dict[str, int]:
  return {name: 2 * round(size * scale**0.5 / 2) for name, size in _WIDTHS.items()}


@functools.cache
def model_of(scale: int) -> paxml_moe.Run:
  """Quickstart, or one with about ten times its parameters. It has two checkpoints."""
  return trained(
    **widths(scale), SAVE_INTERVAL_STEPS=1, TRAIN_DATA=texts(100), CHAT_TEMPLATE='chat.jinja'
  )


def launched(*flags: str) -> None:
  with contextlib.redirect_stdout(io.StringIO()):
    if launch(flags):
      sys.exit(f'{flags} failed.')


@case('20 steps')
def train(scale: int) -> Call:
  return lambda: trained(NUM_TRAIN_STEPS=20 * scale)


@case('10,000 records')
def train_on_a_list(scale: int) -> Call:
  return lambda: trained(TRAIN_DATA=texts(10_000 * scale), EVAL_SPLIT=0.001)


@case('10,000 records')
def train_on_a_dataset(scale: int) -> Call:
  import datasets

  return lambda: trained(TRAIN_DATA=datasets.Dataset.from_dict({'text': texts(10_000 * scale)}))


@case('2 evaluations')
def keep_best(scale: int) -> Call:
  return lambda: trained(NUM_TRAIN_STEPS=2 * scale, EVAL_DATA=texts(10), EVAL_INTERVAL_STEPS=1)


@case('1M parameters')
def branch(scale: int) -> Call:
  knobs = {'branch_from': model_of(scale), 'NUM_TRAIN_STEPS': 3, 'MIN_LR': 4e-3, 'verbose': False}
  return lambda: paxml_moe.train(None, new_folder(), **knobs)


@case('1M parameters')
def load(scale: int) -> Call:
  return functools.partial(paxml_moe.load, model_of(scale))


@case('1M parameters')
def average(scale: int) -> Call:
  return functools.partial(paxml_moe.load, list(model_of(scale).checkpoints.values()))


@case('1M parameters')
def edit(scale: int) -> Call:
  weights, name = paxml_moe.load(model_of(scale)).weights, 'layers.1.ffn.experts.down'
  return lambda: weights.__setitem__(name, weights[name] / 2) or weights[name].block_until_ready()


@case('1M parameters')
def save(scale: int) -> Call:
  model = paxml_moe.load(model_of(scale))
  return lambda: model.save(new_folder())


@case('1M parameters')
def export(scale: int) -> Call:
  model = paxml_moe.load(model_of(scale))
  return lambda: model.export(new_folder())


@case('1M parameters')
def prune(scale: int) -> Call:
  use, run = model_of(scale).experts(texts(10)), model_of(scale)
  knobs = {'INIT_FROM': run, 'KEEP_EXPERTS': use, 'NUM_EXPERTS': 6, 'TRAIN_DATA': texts(100)}
  return lambda: trained(**widths(scale), **knobs, NUM_TRAIN_STEPS=1)


@case('16 prompts')
def sample(scale: int) -> Call:
  prompts = [text[:30] for text in texts(16 * scale)]
  return lambda: model_of(1).sample(prompts, MAX_DECODE_STEPS=32, STOP_TOKENS=[])


@case('32 tokens')
def chat(scale: int) -> Call:
  return lambda: model_of(1).chat('Hello', MAX_DECODE_STEPS=32 * scale, STOP_TOKENS=[])


@case('100 texts')
def score(scale: int) -> Call:
  return lambda: model_of(1).score(texts(100 * scale))


@case('100 texts')
def evaluate(scale: int) -> Call:
  return lambda: model_of(1).evaluate(texts(100 * scale))


@case('100 texts')
def experts(scale: int) -> Call:
  return lambda: model_of(1).experts(texts(100 * scale))


@case('2 checkpoints')
def every_checkpoint(scale: int) -> Call:
  knobs = {'SAVE_INTERVAL_STEPS': 1, 'SAVE_MAX_TO_KEEP': None, 'EVAL_DATA': texts(10)}
  run = trained(NUM_TRAIN_STEPS=2 * scale, **knobs)
  return lambda: launched('--mode=eval', '--every_checkpoint', f'--job_log_dir={run.job_log_dir}')


@case('1 run')
def grid(scale: int) -> Call:
  rates = ','.join(str(0.001 * (n + 1)) for n in range(scale))
  flags = ['--exp=Quickstart', '--fdl.NUM_TRAIN_STEPS=2', '--fdl.EVAL_DATA=None']
  flags += ['--fdl.SAMPLE_PROMPT=None', f'--grid.LEARNING_RATE={rates}']
  return lambda: in_a_process(*flags, f'--job_log_dir={new_folder()}')


@case('4 runs')
def write_report(scale: int) -> Call:
  run, home = trained(NUM_TRAIN_STEPS=20, EVAL_DATA=texts(10)), new_folder()
  for number in range(4 * scale):
    shutil.copytree(run, f'{home}/{number}', ignore=shutil.ignore_patterns('checkpoints'))
  return functools.partial(report.write, home)


def in_a_process(*flags: str) -> None:
  subprocess.run([sys.executable, '-m', 'paxml_moe', *flags], check=True, stdout=subprocess.DEVNULL)


def step_ratio(steps: int = 100) -> float:
  """The median step time of `paxml_moe.train` over the launcher's, in turns."""
  flags = ['--exp=Quickstart', f'--fdl.NUM_TRAIN_STEPS={steps}', '--fdl.SAMPLE_PROMPT=None']
  ours, theirs = [], []
  for _ in range(2):
    in_a_process(*flags, f'--job_log_dir={(folder := new_folder())}')
    theirs += paxml_moe.train(None, folder, verbose=False).metrics
    ours += trained(NUM_TRAIN_STEPS=steps).metrics
  first, second = (statistics.median(row['step_seconds'] for row in it) for it in (ours, theirs))
  return first / second


def seconds_of(call: Call) -> float:
  began = time.perf_counter()
  call()
  return time.perf_counter() - began


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('names', nargs='*', metavar='NAME', help=', '.join(CASES))
  names = parser.parse_args().names
  if unknown := set(names) - CASES.keys():
    parser.error(f'There is no case {min(unknown)}.')
  rows = [('Case', 'Small input', 'First call', 'Again', 'Ten times: first', 'Again')]
  logging.getLogger('paxml_moe').addHandler(logging.NullHandler())  # The toy runs earn warnings.
  os.environ['PYTHONPATH'] = os.getcwd()
  with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    os.environ['PAXML_MOE_CACHE'] = os.path.abspath('cache')
    with open('chat.jinja', 'w') as file:
      file.write(_TEMPLATE)
    for name in names or CASES:
      small, prepare = CASES[name]
      times = [seconds_of(call) for call in map(prepare, (1, 10)) for _ in range(2)]
      rows.append((name, small, *(f'{seconds:.2f}' for seconds in times)))
      print(*rows[-1], file=sys.stderr)
    print(format_table(rows))
    if 'train' in (names or CASES):
      print(f"A step from Python takes {step_ratio():.2f} times the launcher's.")


if __name__ == '__main__':
  main()
