"""The launcher's entry points. They import JAX late, so that the console starts at once."""

import contextlib
import importlib
import json
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from paxml_moe.config import trust
from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware import heap, host
from paxml_moe.launcher import console
from paxml_moe.launcher import flags as flags_lib
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import finite_or_none

_log = logging.getLogger('paxml_moe')


def main(argv: Sequence[str]) -> int:
  """Runs one command line. Returns 0 when done, 2 for the user's mistake, and 1 otherwise."""
  try:
    run(argv)
  except (UserError, RunError) as error:
    print(f'Error: {error}' if isinstance(error, UserError) else error, file=sys.stderr)
    return 2 if isinstance(error, UserError) else 1
  return 0


@contextlib.contextmanager
def _owning_the_process() -> Iterator[None]:
  """Tunes the allocator and takes over the console, which a library call should not do."""
  if not (host.has_tpu() or host.has_gpu()):
    heap.reuse_freed_memory()
  with console.heartbeat():
    yield


def run_and_exit() -> NoReturn:
  try:
    with _owning_the_process():
      status = main(sys.argv[1:])
  except KeyboardInterrupt:
    print('Interrupted.', file=sys.stderr)
    status = 1
  except BrokenPipeError:  # The output's reader has quit, as in `--mode=describe | head`.
    os._exit(1)
  except Exception:
    traceback.print_exc()
    status = 1
  if status and _has_joined():
    from paxml_moe.launcher import runtime

    runtime.leave_processes(status)
  sys.exit(status)


def train_grid_point(argv: list[str], sender: Connection) -> None:
  """Runs in a grid's child process. Sends the result, with `error` set if it failed."""
  host.exit_with_parent()
  try:
    with _owning_the_process():
      outcome = {**run(argv), 'error': None}
    if differences := outcome.pop('differences', None):
      outcome['error'] = f'It was trained with other settings: {differences[0]}'
  except (UserError, RunError) as error:
    _log.warning('This point failed: %s', error)
    outcome = {'error': str(error)}
  except KeyboardInterrupt:
    return
  sender.send(outcome)


def run(argv: Sequence[str]) -> Any:
  """Returns the mode's result."""
  began = time.time()
  console.show_log()
  flags = flags_lib.parse(argv)
  if flags.mode == 'chat':
    console.move_to_stderr()
  with trust.granted(flags.trust_code), explaining_crashes():
    return run_mode(launch_of(flags, began))


@contextlib.contextmanager
def explaining_crashes() -> Iterator[None]:
  try:
    yield
  except SystemExit as error:  # A sys.exit(0) in a user's code must not look like success.
    raise RunError(f'The run was ended early:\n{traceback.format_exc()}') from error
  except (MemoryError, RuntimeError) as error:  # JAX reports a full device as a RuntimeError.
    if not (isinstance(error, MemoryError) or 'RESOURCE_EXHAUSTED: Out of memory' in str(error)):
      raise
    raise RunError(
      f'The run is out of memory. Make the model or the batch smaller.\n{error}'.strip()
    ) from error


def launch_of(flags: Any, began: float | None = None) -> Any:
  # Imported late, so that --help and a mistyped flag need not wait for JAX.
  from paxml_moe.launcher import outputs
  from paxml_moe.launcher.launch import Launch

  outputs.check_overwrites(flags)
  outputs.check_writable(flags)
  return Launch(flags, began)


def run_mode(launch: Any) -> Any:
  from paxml_moe.launcher import outputs

  flags = launch.flags
  if launch.mode.devices == 'all':
    launch.join()
  elif flags.server_addr is not None and flags.mode != 'grid':
    _log.warning(
      '--mode=%s runs in this process alone, so --server_addr has no effect.', flags.mode
    )
  if outputs.named_by(flags) and 'exp' in launch.mode.needs and flags.mode != 'grid':
    outputs.check_overwrites(flags, launch.job, None if launch.starts_afresh else launch.folder)
  name = flags.mode or _default_mode(launch)
  mode = importlib.import_module(f'paxml_moe.launcher.modes.{name}')
  result = None
  try:
    with launch.explaining_failures(), activity.doing(f'running --mode={name}'):
      result = mode.run(launch)
  except RunError as error:
    result = error.result
    raise
  finally:
    result = launch.partial_result if result is None else result
    if flags.json and result is not None:
      outputs.write(flags.json, json.dumps(finite_or_none(result), indent=2, default=str) + '\n')
  return result


def _has_joined() -> bool:
  return 'jax' in sys.modules and sys.modules['jax'].distributed.is_initialized()


def _default_mode(launch: Any) -> str:
  target = launch.job.task.mesh.target
  # With accelerators or in a cluster, the default mode is always to train. A launch that only
  # compiled would exit with status 0, which a scheduler would take for a finished run.
  is_meant_to_train = host.has_gpu() or host.has_tpu() or _has_joined()
  if target is None or launch.flags.mini or is_meant_to_train or launch.has_accelerator:
    return 'train'
  mode, done = ('compile', 'compiled') if target.has_compiler else ('lower', 'lowered')
  _log.info(
    'This host has no accelerator, so nothing will be trained: %s is only %s, for %s.\n'
    'To train a toy version of it here:\n  %s --exp=%s --mini',
    *(launch.job.name, done, target.name, console.command_name()),
    launch.flags.exp or launch.job.name,
  )
  return mode
