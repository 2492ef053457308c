"""Ends a process whose step or save takes far too long, so that a scheduler can restart it."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import jax

from paxml_moe.storage import Path
from paxml_moe.utils.daemon_pool import DaemonPool

_log = logging.getLogger(__name__)
_SLOWDOWN_FACTOR = 10
# The watchdog times each kind of wait (a train step, a save...). The first 3 of a kind get 6 times
# the hang timeout, since their usual length is not yet known. It is 3 because the host dispatches
# two steps ahead, and so first blocks on the third.
_WARMUP_WAITS, _WARMUP_FACTOR = 3, 6
_COMPILING = '/jax/core/compile/'
_REPORT_TIMEOUT_SECONDS = 10


@dataclasses.dataclass(eq=False)
class _Watch:
  kind: str
  seconds: float = 0  # The wait so far, without time spent compiling or suspended.


class Watchdog(contextlib.ExitStack):
  """Detects a hang, writes every thread's stack to `folder`, and exits.

  A wait is a hang once it exceeds both `seconds` and ten times the longest earlier wait of the same
  kind. If `seconds` is None, nothing is watched.
  """

  def __init__(self, seconds: float | None, folder: Path) -> None:
    super().__init__()
    self._folder, self._watches = folder, set[_Watch]()
    self._longest: dict[str, float] = collections.defaultdict(float)
    self._counts = collections.Counter[str]()
    self._compiling, self._longest_compile = 0, 0.0
    if seconds is None:
      return
    monitoring, closed = jax.monitoring, threading.Event()
    monitoring.register_scalar_listener(self._began)
    monitoring.register_event_duration_secs_listener(self._ended)
    self.callback(monitoring.unregister_scalar_listener, self._began)
    self.callback(monitoring.unregister_event_duration_listener, self._ended)
    self.callback(closed.set)
    threading.Thread(target=self._run, args=(seconds, closed), name='watchdog', daemon=True).start()

  @contextlib.contextmanager
  def watching(self, kind: str) -> Iterator[None]:
    """Times the block. `kind` completes the sentence 'it has waited for …'."""
    self._watches.add(watch := _Watch(kind))
    try:
      yield
    finally:
      self._watches.remove(watch)
      self._longest[kind] = max(self._longest[kind], watch.seconds)
      self._counts[kind] += 1

  def note_progress(self) -> None:
    """Restarts the timers, for work that is long by design and is seen to make progress."""
    for watch in self._watches.copy():
      watch.seconds = 0

  def _began(self, event: str, *_: Any, **__: Any) -> None:
    self._compiling += event.startswith(_COMPILING)

  def _ended(self, event: str, duration_secs: float, **_: Any) -> None:
    if event.startswith(_COMPILING):
      self._compiling = max(self._compiling - 1, 0)
      self._longest_compile = max(self._longest_compile, duration_secs)

  def _run(self, least: float, closed: threading.Event) -> None:
    tick = min(least / 10, 1)
    # Time is counted in ticks, since a clock would keep running while Ctrl-Z suspends the process.
    while not closed.wait(tick):
      for watch in () if self._compiling else self._watches.copy():
        watch.seconds += tick
        limit = max(least, _SLOWDOWN_FACTOR * self._longest[watch.kind])
        if self._counts[watch.kind] < _WARMUP_WAITS:
          # At first, this process may be waiting for another host to compile, so allow extra time.
          limit = max(limit, _WARMUP_FACTOR * least + self._longest_compile)
        if watch.seconds > limit:
          self._end_process(watch)

  def _end_process(self, watch: _Watch) -> None:
    index = jax.process_index()
    file = self._folder / f'{time.strftime("%Y%m%d-%H%M%S")}-process-{index}.txt'
    verdict = f'Process {index} has hung: it has waited {watch.seconds:.0f} s for {watch.kind}.'
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = ''.join(
      f'\nThread {names.get(ident, ident)}:\n{"".join(traceback.format_stack(frame))}'
      for ident, frame in sys._current_frames().items()
    )
    advice = 'The same command resumes. If that was no hang, raise HANG_SECONDS.'
    told = f'{verdict}\n{stacks}\n{verdict} These stacks are in {file}. {advice}'
    # The report is written in threads with a timeout, since storage or the console may hang too.
    writers = [lambda: _log.warning('%s', told), lambda: file.write(f'{verdict}\n{stacks}')]
    concurrent.futures.wait(map(DaemonPool(2, 'hang').submit, writers), _REPORT_TIMEOUT_SECONDS)
    os._exit(1)
