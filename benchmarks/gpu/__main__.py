"""Checks and times this package on this host's GPUs, offline, and saves each result as it comes.

python -m benchmarks.gpu [--output FOLDER] [--toy] [STAGE ...]
"""

import argparse
import os
import pathlib
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence

from benchmarks.gpu import machine, report, workloads
from benchmarks.gpu.runner import RESULTS_FILE, Runner
from benchmarks.gpu.stages import all_stages, choose, deadline_seconds
from paxml_moe.errors import UserError, check_range


def parse(argv: Sequence[str]) -> argparse.Namespace:
  parser = argparse.ArgumentParser('python -m benchmarks.gpu', description=__doc__.split('\n')[0])
  add = parser.add_argument
  add(
    'stages',
    nargs='*',
    help='selfcheck, sweep, quickstart, granite and qwen3, which are the default; granite-packed, '
    'qwen3-packed, granite-lora, qwen3-lora, kernels, decode or grpo; one part, such as '
    'granite-ours, qwen3-fsdp, qwen3-lora-compiled, kernels-experts or decode-granite; or all',
  )
  folder = time.strftime('runs/gpu-benchmark-%Y%m%d-%H%M%S')
  add('--output', type=pathlib.Path, default=folder, help='a folder for results.json and the logs')
  add('--toy', action='store_true', help='rehearse at toy size on the CPU')
  add('--deadline', type=float, help='seconds for the run: 570, or 1470 with several GPUs')
  add('--limit', type=float, help="seconds for each stage, instead of the stage's own limit")
  add('--rows', type=int, default=workloads.ROWS, help='rows for each GPU in a timed step')
  add('--gpus', type=int, help='how many GPUs to use, if not all; with --toy, how many to simulate')
  add('--remat', action='store_true', help='all sides recompute each layer in the backward pass')
  add('--profile', action='store_true', help='also capture a JAX profile of our steps')
  add('--transformers_python', default=sys.executable, help='a Python with torch and transformers')
  flags = parser.parse_intermixed_args(argv)
  for name in ('deadline', 'limit', 'rows', 'gpus'):
    check_range(f'--{name}', getattr(flags, name), above=0)
  flags.gpus = machine.count_devices(flags.gpus, flags.toy)
  if (python := shutil.which(flags.transformers_python)) is None:
    raise UserError(f'--transformers_python: there is no program {flags.transformers_python}.')
  # Stages run in the repository's root, so paths must be absolute. Symlinks are not resolved,
  # because the path of a virtual environment's Python is what selects that environment.
  flags.transformers_python, flags.output = os.path.abspath(python), flags.output.absolute()
  return flags


def make_output(folder: pathlib.Path) -> None:
  if (folder / RESULTS_FILE).exists():
    raise UserError(f'{folder} holds the results of another run. Name a new --output.')
  try:
    folder.mkdir(parents=True, exist_ok=True)
  except OSError as error:
    raise UserError(f'Cannot make {folder}: {error.strerror}.') from error


def benchmark(flags: argparse.Namespace, scratch: pathlib.Path) -> bool:
  """Whether every chosen stage passed."""
  deadline = time.monotonic() + deadline_seconds(flags)
  stages = all_stages(flags, scratch)
  chosen = choose(stages, flags.stages)
  environment = machine.environment(flags.toy)
  header = {
    'rehearsal': flags.toy,
    'machine': machine.probe(environment, flags.toy) | {'devices': flags.gpus},
    'rows': flags.rows,
    'remat': flags.remat,
  }
  make_output(flags.output)
  print(f'{"Rehearsing" if flags.toy else "Running"} {", ".join(chosen)}.')
  print(f'The results and the logs go to {flags.output}.', flush=True)
  runner = Runner(flags.output, scratch, environment, deadline, header, report.ratios)
  outcomes = runner.run(stages, chosen)
  print(f'\n{report.render(header, outcomes)}')
  return all(outcomes[name].status == 'passed' for name in chosen)


def main(argv: Sequence[str]) -> int:
  """Returns 0 if every chosen stage passed, 2 if the benchmark cannot start, and 1 otherwise."""
  try:
    flags = parse(argv)
    with tempfile.TemporaryDirectory() as scratch:
      return 0 if benchmark(flags, pathlib.Path(scratch)) else 1
  except UserError as error:
    print(f'Error: {error}', file=sys.stderr)
    return 2


if __name__ == '__main__':
  # As Ctrl-C does, these end the stage that is running, and the tables are still printed.
  for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.default_int_handler)
  sys.exit(main(sys.argv[1:]))
