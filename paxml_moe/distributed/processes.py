"""Shares values, errors and stop signals among a run's processes. The leader is process 0.

Those that exchange anything are collective calls: every process must make them in the same order.
Only `send_to_leader` may be called outside the main thread.
"""

import contextlib
import functools
import itertools
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from paxml_moe.distributed import faults
from paxml_moe.errors import RunError, UserError
from paxml_moe.utils import scopes

T = TypeVar('T')
_LARGEST_MESSAGE = 1 << 27  # Broadcasts go in parts of 128 MiB, as each device holds a few copies.
_LONGEST_WAIT_MS = 24 * 3600 * 1000  # JAX requires a timeout. The watchdog catches hangs sooner.
_sendings, _gatherings = itertools.count(), itertools.count()


def is_leader() -> bool:
  """Whether this is the process that writes the run's shared files."""
  return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
  """Returns a list of every process's value, which must be serializable as JSON."""
  if jax.process_count() == 1:
    return [value]
  _check_connection()
  encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
  longest = int(multihost_utils.process_allgather(np.int32(len(encoded))).max())
  size = 1 << longest.bit_length()  # Pad to a power of two, since JAX compiles for each new size.
  padded = np.pad(encoded, (0, size - len(encoded)), constant_values=ord(' '))
  return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def gather_without_devices(value: Any) -> list[Any]:
  """As `gather`, but through JAX's coordination service, which works even if the devices hang."""
  if jax.process_count() == 1:
    return [value]
  client, folder = _coordinator(), f'paxml_moe/gathered/{next(_gatherings)}/'
  client.key_value_set(f'{folder}{jax.process_index()}', json.dumps([jax.process_index(), value]))
  client.wait_at_barrier(folder, _LONGEST_WAIT_MS)
  by_index = dict(json.loads(text) for _, text in client.key_value_dir_get(folder))
  return [by_index[index] for index in range(jax.process_count())]


@functools.cache
def _check_connection() -> None:
  """Gives the run's first collective a time limit. On a broken network, it is the one to hang."""

  def exchange_indices() -> list[int]:
    return multihost_utils.process_allgather(np.int32(jax.process_index())).tolist()

  if not faults.are_checked():
    return
  gather_without_devices(None)  # A process that is late must not look like a hang.
  indices, fault = faults.attempt(exchange_indices)
  if not fault and indices != list(range(jax.process_count())):
    fault = 'gives wrong values'
  if fault := faults.joined(gather_without_devices(fault)):
    cause = faults.likely_cause(is_remote=True)
    raise RunError(f'The first all-gather among the processes {fault}. {cause}')


def _coordinator() -> Any:
  from jax._src.distributed import global_state

  return global_state.client


def send_to_leader(value: Any) -> list[Any]:
  """Every process's JSON-able value in process 0, and an empty list elsewhere.

  It goes through JAX's coordination service, not the devices, so it can run beside a step.
  """
  if jax.process_count() == 1:
    return [value]
  client, folder = _coordinator(), f'paxml_moe/sent/{next(_sendings)}'
  client.key_value_set(f'{folder}/{jax.process_index()}', json.dumps(value))
  if not is_leader():
    return []
  keys = (f'{folder}/{index}' for index in range(jax.process_count()))
  values = [json.loads(client.blocking_key_value_get(key, _LONGEST_WAIT_MS)) for key in keys]
  client.key_value_delete(folder)
  return values


def broadcast(content: Any, size: int) -> np.ndarray:
  """Sends `size` bytes to all processes from the one whose `content` is not None."""
  shared = np.empty(size, np.uint8)
  for start in range(0, size, _LARGEST_MESSAGE):
    part = shared[start : start + _LARGEST_MESSAGE]
    message = np.zeros(max(1 << (len(part) - 1).bit_length(), 1024), np.uint8)
    if content is not None:
      message[: len(part)] = np.frombuffer(content, np.uint8, len(part), start)
    words = multihost_utils.broadcast_one_to_all(message.view(np.uint32), content is not None)
    part[:] = words.view(np.uint8)[: len(part)]
  return shared


def raise_any(error: Exception | None) -> None:
  """If any process has an error, all raise one."""
  for index, told in enumerate(gather(error and [isinstance(error, UserError), str(error)])):
    if told:
      raise error or (UserError if told[0] else RunError)(f'In process {index}: {told[1]}')


def together(call: Callable[[], T]) -> T:
  """Calls `call` in every process. A `UserError` or `RunError` in any is raised in all."""
  try:
    result = call()
  except (UserError, RunError) as error:
    raise_any(error)
    raise
  raise_any(None)
  return result


def from_leader(call: Callable[[], T]) -> T:
  """Calls `call` in process 0 alone. All processes get its JSON-able result or its failure."""
  if jax.process_count() == 1:
    return call()
  encoded = together(lambda: json.dumps(call()).encode() if is_leader() else None)
  return json.loads(broadcast(encoded, gather(len(encoded or b''))[0]).tobytes())


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
  """Turns SIGTERM, SIGINT and SIGHUP into a request to stop after the same step in every process.

  Gives `should_stop()`, to be called once after every step. A second Ctrl-C stops at once.
  """
  received: list[int] = []
  several = jax.process_count() > 1
  # Each process gives JAX's preemption protocol a counter, and after a signal all stop at the
  # highest value so far, plus one. We count calls from 1. With step numbers, a signal before a
  # resumed run's first step would set a stopping point that the run is already past.
  calls = itertools.count(1)

  def on_signal(number: int, _: object) -> None:
    if number == signal.SIGINT and number in received:
      raise KeyboardInterrupt
    received.append(number)
    if several:
      os.kill(os.getpid(), signal.SIGTERM)

  def should_stop() -> bool:
    return multihost_utils.reached_preemption_sync_point(next(calls)) if several else bool(received)

  # With several processes, JAX's coordination service handles SIGTERM and tells all of them.
  numbers = [signal.SIGINT] if several else [signal.SIGINT, signal.SIGTERM]
  if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
    numbers.append(signal.SIGHUP)
  if threading.current_thread() is not threading.main_thread():
    numbers = []
  with scopes.handling_signals(numbers, on_signal):
    yield should_stop
