"""Changes to the process that last only for a `with` block."""

import contextlib
import contextvars
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar('T')


class Scoped(Generic[T]):
  """A value that a `with` block sets for the code that it calls, in this thread only."""

  def __init__(self, default: T) -> None:
    self._variable = contextvars.ContextVar('scoped', default=default)

  def get(self) -> T:
    return self._variable.get()

  @contextlib.contextmanager
  def set_to(self, value: T) -> Iterator[T]:
    token = self._variable.set(value)
    try:
      yield value
    finally:
      self._variable.reset(token)


@contextlib.contextmanager
def handling_signals(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
  previous = {number: signal.signal(number, handler) for number in numbers}
  try:
    yield
  finally:
    for number, earlier in previous.items():
      signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
