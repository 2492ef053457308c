"""Sets JAX up for a launch: its devices, and the connection to the other processes."""

import argparse
import concurrent.futures
import contextlib
import logging
import os
import re
import signal
import sys
import threading
from typing import Any, NoReturn

import jax

from paxml_moe.distributed import clusters, coordinator
from paxml_moe.errors import UserError
from paxml_moe.hardware import host, platforms
from paxml_moe.utils.daemon_pool import DaemonPool

_log = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 60  # If a process sends no heartbeat for this long, the others exit.
_SHUTDOWN_SECONDS = 10
_PLACE_FLAGS = ('server_addr', 'num_hosts', 'host_idx')


def start(simulated: int | None) -> list[Any]:
  """Returns the devices of all processes: `simulated` CPU devices in each, or the real ones."""
  if simulated is None:
    platforms.start_devices()
  else:
    platforms.start_simulated_devices(simulated)
  if jax.process_index():
    logging.getLogger('paxml_moe').setLevel(logging.WARNING)
  return jax.devices()[: None if simulated is None else simulated * jax.process_count()]


def join_processes(flags: argparse.Namespace) -> None:
  """Connects to the run's other processes, if the flags or the cluster say that there are any."""
  if not (is_simulated := flags.mini or flags.cpu_devices):
    platforms.check_tpu_library()  # Reports a missing libtpu before waiting for other hosts.
  if jax.distributed.is_initialized() or (flags.num_hosts == 1 and not flags.host_idx):
    return
  place = clusters.find()
  if place and flags.server_addr is not None and flags.num_hosts is flags.host_idx is None:
    flags.num_hosts, flags.host_idx = place.size, place.rank
  if any(getattr(flags, name) is not None for name in _PLACE_FLAGS):
    _check_place(flags)
    _initialize(
      *(flags.server_addr, flags.num_hosts, flags.host_idx),
      local_device_ids=clusters.own_gpus(place) if place and not is_simulated else None,
      cluster_detection_method='deactivate',
      coordinator_bind_address=_bind_address(flags.server_addr, flags.host_idx, place),
    )
  elif place and is_simulated:
    _log.warning(
      '%s started %d processes. On simulated devices each runs alone, unless --server_addr is '
      'given.',
      *(place.launcher, place.size),
    )
  elif place and place.jax_method:
    address = os.environ.get('JAX_COORDINATOR_ADDRESS') or _detected_address(place.jax_method)
    _initialize(
      address,
      local_device_ids=clusters.own_gpus(place),
      cluster_detection_method=place.jax_method,
      coordinator_bind_address=_bind_address(address, place.rank, place),
    )
  elif place:
    raise UserError(
      f'{place.launcher} started {place.size} processes, and does not tell them where the first '
      'is. Add --server_addr=HOST:PORT, or for separate runs, --num_hosts=1.'
    )
  elif host.has_tpu() and not is_simulated and not clusters.is_lone_tpu_host():
    _initialize()


def _check_place(flags: argparse.Namespace) -> None:
  if missing := [f'--{name}' for name in _PLACE_FLAGS if getattr(flags, name) is None]:
    raise UserError(f'Several processes need {" and ".join(missing)} too.')
  if not 0 <= flags.host_idx < flags.num_hosts:
    raise UserError(f'--host_idx must be from 0 to {flags.num_hosts - 1}, not {flags.host_idx}.')
  port = re.fullmatch(r'.+:(\d+)', flags.server_addr)
  if not (port and 0 < int(port[1]) < 2**16):
    raise UserError(f'--server_addr must be HOST:PORT, not {flags.server_addr}.')


def _detected_address(method: str) -> str:
  """The coordinator's address, as JAX detects it under Slurm or Open MPI."""
  from jax._src.clusters import ClusterEnv

  address, *_ = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, [], method, None)
  return str(address)


def _bind_address(address: str, index: int, place: clusters.Place | None) -> str:
  """The address that process 0 listens on. JAX alone would listen on every interface."""
  address = os.environ.get(coordinator.BIND_VARIABLE) or address
  if index == 0:
    coordinator.check_can_listen(address, place is not None and place.local_count == place.size)
  return address


def _initialize(*place: Any, **options: Any) -> None:
  from jax._src.distributed import global_state

  options['heartbeat_timeout_seconds'] = _HEARTBEAT_SECONDS
  jax.distributed.initialize(*place, **options)
  if global_state.num_processes == 1 and threading.current_thread() is threading.main_thread():
    # JAX has installed a SIGTERM handler to coordinate a stop between processes. With only one, it
    # would swallow the signal, so Python's handler is restored.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def leave_processes(status: int) -> NoReturn:
  """Exits after a failure, without waiting long for processes that may be dead or stuck."""
  with contextlib.suppress(OSError):
    sys.stdout.flush()
  # JAX's shutdown is a barrier. If all processes fail, each can print its error before any exits.
  shutdown = DaemonPool(1, 'shutdown').submit(jax.distributed.shutdown)
  concurrent.futures.wait([shutdown], _SHUTDOWN_SECONDS)
  os._exit(status)
