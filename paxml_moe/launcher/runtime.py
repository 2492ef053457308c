"""Sets JAX up for a launch: its devices, its fellow processes and its compilation cache."""

import argparse
import contextlib
import logging
import os
import pathlib
import re
import sys
import threading
import warnings
from typing import Any, NoReturn

import jax

from paxml_moe.errors import UserError
from paxml_moe.system import host, platforms

_HEARTBEAT_SECONDS = 60  # After this long without a sign of one process, the others exit.
_FAREWELL_SECONDS = 10
_CACHE_WARNING = r"Error (reading|writing) persistent compilation cache entry for '([^']*)'"


def start(simulated: int | None) -> list[Any]:
  """The devices of all joined processes: this many CPU devices in each, or else the real ones."""
  if simulated is None:
    platforms.start_devices()
  else:
    platforms.start_simulated_devices(simulated)
  if jax.process_index():
    logging.getLogger('paxml_moe').setLevel(logging.WARNING)
  return jax.devices()[: None if simulated is None else simulated * jax.process_count()]


def join_processes(flags: argparse.Namespace) -> None:
  """Connects to the run's other processes, if the flags or the cluster say that there are any."""
  if not (flags.mini or flags.cpu_devices):
    platforms.check_tpu_library()  # Before the other hosts are looked for.
  given = {name: getattr(flags, name) for name in ('server_addr', 'num_hosts', 'host_idx')}
  if jax.distributed.is_initialized() or (flags.num_hosts == 1 and not flags.host_idx):
    return
  if any(value is not None for value in given.values()):
    if missing := [f'--{name}' for name, value in given.items() if value is None]:
      raise UserError(f'Several processes need {" and ".join(missing)} too.')
    if not 0 <= flags.host_idx < flags.num_hosts:
      raise UserError(f'--host_idx must be from 0 to {flags.num_hosts - 1}, not {flags.host_idx}.')
    if not re.fullmatch(r'.+:\d{1,5}', flags.server_addr):
      raise UserError(f'--server_addr must be HOST:PORT, not {flags.server_addr}.')
    is_loopback = flags.server_addr.startswith(('127.', 'localhost:'))
    jax.distributed.initialize(
      flags.server_addr,
      flags.num_hosts,
      flags.host_idx,
      cluster_detection_method='deactivate',
      coordinator_bind_address=flags.server_addr if is_loopback else None,
      heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
  elif flags.mini or flags.cpu_devices:
    return
  elif int(os.environ.get('SLURM_STEP_NUM_TASKS', 1)) > 1:
    jax.distributed.initialize(
      cluster_detection_method='slurm', heartbeat_timeout_seconds=_HEARTBEAT_SECONDS
    )
  elif host.has_tpu():
    jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)


def leave_processes(status: int) -> NoReturn:
  """Exits after a failure, without waiting long for processes that may be dead or stuck."""

  def say_farewell() -> None:
    # Where all fail alike, this lets each give its message before the first one's exit ends it.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
      jax.distributed.shutdown()

  with contextlib.suppress(OSError):
    sys.stdout.flush()
  (farewell := threading.Thread(target=say_farewell, daemon=True)).start()
  farewell.join(_FAREWELL_SECONDS)
  os._exit(status)


def keep_compilations() -> None:
  """So that a restart does not compile again. JAX_COMPILATION_CACHE_DIR names another folder."""
  if jax.config.values['jax_compilation_cache_dir'] is None:
    with contextlib.suppress(OSError):
      (folder := host.cache_folder() / 'compiled').mkdir(parents=True, exist_ok=True)
      jax.config.update('jax_compilation_cache_dir', str(folder))
      jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)
      _drop_torn_entries(folder)


def _drop_torn_entries(folder: pathlib.Path) -> None:
  """JAX writes an entry in place, and never replaces one that a kill or a full disk cut short.

  It only warns, before it compiles again. So the warning is the cue to make room for a new entry.
  """
  show_others = warnings.showwarning

  def show(message: Warning | str, *details: Any, **options: Any) -> None:
    if match := re.match(_CACHE_WARNING, str(message)):
      for entry in folder.glob(f'{match[2]}-*'):
        with contextlib.suppress(OSError):
          entry.unlink()
    else:
      show_others(message, *details, **options)

  warnings.filterwarnings('always', _CACHE_WARNING)
  warnings.showwarning = show
