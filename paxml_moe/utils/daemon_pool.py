"""A thread pool whose stalled tasks cannot keep the process from exiting."""

import atexit
import concurrent.futures
import contextlib
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar('T')
_EXIT_WAIT_SECONDS = 3


class DaemonPool:
  """Like `ThreadPoolExecutor`, but with daemon threads, which Python does not wait for at exit."""

  def __init__(self, size: int, name: str) -> None:
    self._size, self._name, self._is_closed = size, name, False
    self._tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
    self._threads: list[threading.Thread] = []
    _pools.add(self)

  def submit(self, task: Callable[[], T]) -> Future[T]:
    self._tasks.put((future := Future[T](), task))
    if len(self._threads) < self._size:
      name = f'{self._name}_{len(self._threads)}'
      (thread := threading.Thread(target=self._work, name=name, daemon=True)).start()
      self._threads.append(thread)
    return future

  def close(self) -> None:
    """Cancels the tasks that have not begun, and does not wait for the others."""
    self._is_closed = True
    for _ in self._threads:
      self._tasks.put(None)

  def _work(self) -> None:
    while item := self._tasks.get():
      self._run(*item)
      del item  # An idle thread must not keep its last result alive.

  def _run(self, future: Future[T], task: Callable[[], T]) -> None:
    if self._is_closed:
      future.cancel()
    if future.set_running_or_notify_cancel():
      try:
        future.set_result(task())
      except BaseException as error:
        future.set_exception(error)


class Hang(Exception):
  """A call has passed its time limit, and is still running."""


def call_within(seconds: float, task: Callable[[], T]) -> T:
  """Returns the result of a task that waits for devices, or raises `Hang` after so many seconds.

  The program goes on after a `Hang`. Only if the task is still stuck when Python exits is the
  process ended by force, since JAX would wait for the devices for ever.
  """
  with contextlib.closing(DaemonPool(1, 'timed')) as thread:
    if concurrent.futures.wait([outcome := thread.submit(task)], seconds).done:
      return outcome.result()
  atexit.register(_exit_if_stuck, outcome)
  raise Hang


def _exit_if_stuck(outcome: Future[Any]) -> None:
  if not outcome.done():
    with contextlib.suppress(OSError, ValueError):
      sys.stdout.flush()
    os._exit(1)


_pools = weakref.WeakSet[DaemonPool]()


@atexit.register
def _let_tasks_finish() -> None:
  """Waits briefly, since a thread that is in native code as Python ends can abort the process."""
  deadline = time.monotonic() + _EXIT_WAIT_SECONDS
  for pool in list(_pools):
    pool.close()
    for thread in pool._threads:
      thread.join(max(deadline - time.monotonic(), 0))
