"""Imports and calls the user's rewards and tools, which may be async, may exit, and may hang."""

import asyncio
import concurrent.futures
import ctypes
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from paxml_moe import experiment_registry
from paxml_moe.errors import UserError

_BLOCKED_SECONDS = 1  # An event loop that runs no new task for this long is taken to be blocked.
_making_loop = threading.Lock()


def imported(knob: str, given: Any) -> list[tuple[str, Callable[..., Any]]]:
  """The name and the function for each item of a knob: a function, `file.py:name`, or a list."""
  found = []
  for item in given if isinstance(given, list | tuple) else [given]:
    function = experiment_registry.import_object(item) if isinstance(item, str) else item
    if not callable(function):
      raise UserError(f'{knob}={item} is no function. Name one as in file.py:function.')
    named = function.func if isinstance(function, functools.partial) else function
    found.append((getattr(named, '__name__', type(named).__name__), function))
  if not found:
    raise UserError(f'{knob} is an empty list.')
  return found


def start(awaitable: Awaitable[Any]) -> Future[Any]:
  """Runs a coroutine on one lasting event loop, since async clients are bound to their loop."""

  async def guarded() -> Any:
    try:
      return await awaitable
    except SystemExit as error:  # An uncaught SystemExit would end the event loop.
      raise RuntimeError('The function called sys.exit().') from error

  with _making_loop:
    return asyncio.run_coroutine_threadsafe(guarded(), _event_loop())


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
  """The result of a plain or async function. Raises `TimeoutError` if it takes too long."""
  outcome = Future[Any]()

  def work() -> None:
    try:
      outcome.set_result(function())
    except BaseException as error:
      outcome.set_exception(error)

  (thread := threading.Thread(target=work, name='tool', daemon=True)).start()
  thread.join(seconds)
  if not outcome.done():
    # Raises SystemExit in the thread, so that an endless Python loop stops competing for the GIL.
    identity = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))
  elif not inspect.isawaitable(result := outcome.result()):
    return result
  elif concurrent.futures.wait([task := _begun(result, seconds)], seconds).done:
    return task.result()
  else:
    task.cancel()
    _replace_blocked_loop()
  raise TimeoutError(f'There was no result after {seconds:g} s.')


def _begun(awaitable: Awaitable[Any], seconds: float) -> Future[Any]:
  """Starts a coroutine, on a new event loop if another coroutine blocks this one for `seconds`."""
  tasks, winners, has_begun = list[Future[Any]](), list[int](), threading.Event()

  async def attempt(number: int) -> Any:
    # A blocked event loop may resume after its replacement starts. Only the first runs `awaitable`.
    winners.append(number)
    has_begun.set()
    return await awaitable if winners[0] == number else None

  while True:
    tasks.append(start(attempt(len(tasks))))
    if has_begun.wait(seconds):
      return tasks[winners[0]]
    _replace_blocked_loop()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
  loop = asyncio.new_event_loop()
  threading.Thread(target=loop.run_forever, name='async', daemon=True).start()
  return loop


def _replace_blocked_loop() -> None:
  """A coroutine that hangs without awaiting cannot be cancelled, and blocks all the others."""
  try:
    start(asyncio.sleep(0)).result(_BLOCKED_SECONDS)
  except TimeoutError:
    _event_loop.cache_clear()
