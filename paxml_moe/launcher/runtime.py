"""Sets JAX up for a launch: its devices, and the connection to the other processes."""

import argparse
import concurrent.futures
import contextlib
import errno
import ipaddress
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from typing import Any, NoReturn

import jax

from paxml_moe.distributed import clusters
from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware import host, platforms
from paxml_moe.utils.daemon_pool import DaemonPool

_log = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 60  # If a process sends no heartbeat for this long, the others exit.
_SHUTDOWN_SECONDS = 10
_PLACE_FLAGS = ('server_addr', 'num_hosts', 'host_idx')
_BIND_VARIABLE = 'JAX_COORDINATOR_BIND_ADDRESS'
_LOOK_UP_SECONDS = 240  # DNS retries must end before the other processes give up, after 300 s.
_REMEDY = f'Give an IP address of this host in --server_addr, or set {_BIND_VARIABLE}=IP:PORT.'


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
  if all(getattr(flags, name) is None for name in _PLACE_FLAGS):
    if place is None:
      if host.has_tpu() and not is_simulated and not clusters.is_lone_tpu_host():
        _initialize()  # On a TPU pod, JAX finds the other hosts itself.
      return
    if is_simulated:
      _log.warning(
        '%s started %d processes. On simulated devices each runs alone, unless --server_addr is '
        'given.',
        *(place.launcher, place.size),
      )
      return
    flags.server_addr = _detected_address(place)
  if place and flags.num_hosts is flags.host_idx is None:
    flags.num_hosts, flags.host_idx = place.size, place.rank
  _check_place(flags)
  # Without a bind address, JAX's coordinator would listen on every interface, unauthenticated.
  bind_address = os.environ.get(_BIND_VARIABLE) or flags.server_addr
  if flags.host_idx == 0:
    _check_can_listen(bind_address, place is not None and place.local_count == place.size)
  _initialize(
    *(flags.server_addr, flags.num_hosts, flags.host_idx),
    local_device_ids=clusters.own_gpus(place) if place and not is_simulated else None,
    cluster_detection_method='deactivate',
    coordinator_bind_address=bind_address,
  )


def _check_place(flags: argparse.Namespace) -> None:
  if missing := [f'--{name}' for name in _PLACE_FLAGS if getattr(flags, name) is None]:
    raise UserError(f'Several processes need {" and ".join(missing)} too.')
  if not 0 <= flags.host_idx < flags.num_hosts:
    raise UserError(f'--host_idx must be from 0 to {flags.num_hosts - 1}, not {flags.host_idx}.')
  port = re.fullmatch(r'.+:(\d+)', flags.server_addr)
  if not (port and 0 < int(port[1]) < 2**16):
    raise UserError(f'--server_addr must be HOST:PORT, not {flags.server_addr}.')


def _detected_address(place: clusters.Place) -> str:
  """The coordinator's address, as JAX detects it under Slurm or Open MPI."""
  from jax._src.clusters import ClusterEnv

  if not (method := place.jax_method):
    raise UserError(
      f'{place.launcher} started {place.size} processes, and does not tell them where the first '
      'is. Add --server_addr=HOST:PORT, or for separate runs, --num_hosts=1.'
    )
  given = os.environ.get('JAX_COORDINATOR_ADDRESS') or None
  address, *_ = ClusterEnv.auto_detect_unset_distributed_params(given, None, None, [], method, None)
  return str(address)


def _check_can_listen(address: str, is_on_one_node: bool) -> None:
  """Raises unless this host can listen on HOST:PORT, and the other hosts could reach it there.

  JAX would crash on an address that it cannot bind.
  """
  name, _, port = address.rpartition(':')
  found = _look_up(name := name.strip('[]'), int(port))
  is_loopback = all(ipaddress.ip_address(place[0]).is_loopback for _, place in found)
  is_meant_to_be = name == 'localhost' or name in (place[0] for _, place in found)
  # Debian's /etc/hosts maps the host's own name to a loopback address.
  if is_loopback and not (is_meant_to_be or is_on_one_node):
    raise UserError(
      f'On this host, {name} is the loopback address, which no other host can reach. {_REMEDY}'
    )
  failures = []
  for family, place in found:
    try:
      return socket.create_server(place, family=family).close()
    except OSError as error:
      failures.append(error)
  if all(error.errno == errno.EADDRNOTAVAIL for error in failures):
    raise UserError(f'Process 0 is to listen on {address}, which is not this host. {_REMEDY}')
  raise RunError(f'Process 0 cannot listen on {address}: {failures[0].strerror}.')


def _look_up(name: str, port: int) -> list[tuple[socket.AddressFamily, tuple]]:
  """Resolves a host name, with retries: Kubernetes adds a pod to DNS some time after it starts."""
  deadline = time.monotonic() + _LOOK_UP_SECONDS
  while True:
    try:
      found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
      return [(family, place) for family, *_, place in found]
    except socket.gaierror as error:
      if time.monotonic() > deadline:
        raise RunError(f'Process 0 cannot look up its name, {name}: {error}. {_REMEDY}') from None
      time.sleep(1)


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
