"""Runs a collective that may hang or fail, and puts what went wrong into words."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from paxml_moe.errors import one_line
from paxml_moe.hardware import host
from paxml_moe.utils.daemon_pool import Hang, call_within
from paxml_moe.utils.formatting import first_few

T = TypeVar('T')
LIMIT_VARIABLE = 'PAXML_MOE_COLLECTIVE_SECONDS'
_LIMIT_SECONDS = 300  # NCCL can take minutes to connect a large cluster.


def are_checked() -> bool:
  return os.environ.get(LIMIT_VARIABLE) != '0'


def attempt(task: Callable[[], T]) -> tuple[T | None, str | None]:
  """The task's result, or else its fault, as a phrase that follows a collective's name."""
  limit = host.number_in(LIMIT_VARIABLE, _LIMIT_SECONDS, 'a number of seconds, or 0 for no check')
  try:
    return call_within(limit, task), None
  except Hang:
    return None, f'hangs: it did not end within {limit:g} s'
  except (RuntimeError, ValueError) as error:  # JAX raises either for an error of the runtime.
    return None, f'fails with "{one_line(error)}"'


def joined(faults: Sequence[str | None]) -> str | None:
  """Each process's fault, or None, as one phrase. Equal faults are told once."""
  if len(faults) == 1:
    return faults[0]
  places: dict[str, list[str]] = {}
  for index, fault in enumerate(faults):
    if fault:
      places.setdefault(fault, []).append(str(index))
  told = [f'{fault} (in process {first_few(indices)})' for fault, indices in places.items()]
  return first_few(told, '; it ', most=3) if told else None


def likely_cause(is_remote: bool) -> str:
  """Why a collective may have failed. `is_remote` is whether it leaves a node."""
  if jax.default_backend() == 'gpu':
    cause = (
      'a firewall, a wrong NCCL_SOCKET_IFNAME or NCCL_IB_HCA, or a faulty node'
      if is_remote
      else 'a faulty GPU or link, or peer-to-peer copies that ACS or an IOMMU breaks'
    )
    return f"The likely cause is {cause}. NCCL_DEBUG=INFO logs NCCL's connections."
  cause = 'the network between the hosts' if is_remote else 'a faulty device'
  return f'The likely cause is {cause}, or a fault in XLA that another JAX release may not have.'
