"""Where process 0's coordination service listens. The service has no authentication."""

import errno
import ipaddress
import socket
import time

from paxml_moe.errors import RunError, UserError

BIND_VARIABLE = 'JAX_COORDINATOR_BIND_ADDRESS'
_LOOK_UP_SECONDS = 240  # DNS retries must end before the other processes give up, after 300 s.
_REMEDY = f'Give an IP address of this host in --server_addr, or set {BIND_VARIABLE}=IP:PORT.'


def check_can_listen(address: str, is_on_one_node: bool) -> None:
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
