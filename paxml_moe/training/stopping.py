"""Turns SIGTERM and Ctrl-C into a stop, after the same step in every process."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], bool]]:
  """Gives `should_stop(step)`, to be called after every step. A second Ctrl-C stops at once."""
  requested = threading.Event()
  several = jax.process_count() > 1

  def on_signal(number: int, _: object) -> None:
    if number == signal.SIGINT and requested.is_set():
      raise KeyboardInterrupt
    requested.set()
    if several:
      os.kill(os.getpid(), signal.SIGTERM)

  def should_stop(step: int) -> bool:
    return multihost_utils.reached_preemption_sync_point(step) if several else requested.is_set()

  # With several processes SIGTERM belongs to JAX's coordination service, which tells all of them.
  numbers = [signal.SIGINT] if several else [signal.SIGINT, signal.SIGTERM]
  if threading.current_thread() is not threading.main_thread():
    numbers = []
  previous = {number: signal.signal(number, on_signal) for number in numbers}
  try:
    yield should_stop
  finally:
    for number, handler in previous.items():
      signal.signal(number, handler)
