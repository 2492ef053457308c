"""The launcher's console: its log lines, its progress bar, and a heartbeat during long waits."""

import collections
import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from paxml_moe.utils import activity
from paxml_moe.utils.formatting import format_duration

_log = logging.getLogger('paxml_moe')
_QUIET_SECONDS, _POLL_SECONDS, _REDRAW_SECONDS = 4, 0.25, 0.25
_BEATS_PER_LINE = 15  # In a log file, about a minute of heartbeats share one line.
_BAR_WIDTH = 10
_ERASE_LINE = '\r\x1b[K'


def _is_notebook(stream: Any) -> bool:
  return type(stream).__module__.startswith('ipykernel')


def _can_redraw(stream: Any) -> bool:
  return _is_notebook(stream) or stream.isatty()


class _StatusLine:
  """The console's last line, which is left open so that it can be redrawn or extended.

  On a terminal or in a notebook, it is the progress bar or the heartbeat, and the next output
  replaces it. In a file, nothing can be replaced. There an activity's heartbeats are full lines for
  the first minute of waiting. After that they are dots, with one new line a minute, so that the
  file stays short.
  """

  def __init__(self, stream: TextIO) -> None:
    self.lock, self._last_output, self._is_open = threading.RLock(), time.monotonic(), False
    self.move_to(stream)
    # The activity that the unfinished line of output reports.
    self._reported: activity.Activity | None = None
    self._beats, self._width = collections.Counter[str](), 0

  def move_to(self, stream: TextIO) -> None:
    self._stream, self._is_terminal = stream, _can_redraw(stream)

  def close(self) -> None:
    """Makes way for other output."""
    self._last_output = time.monotonic()
    if self._is_open:
      self._is_open, self._reported = False, None
      blanks = f'\r{" " * self._width}\r'  # A notebook knows no escape code that erases.
      erase = blanks if _is_notebook(self._stream) else _ERASE_LINE
      self._write(erase if self._is_terminal else '\n')

  def show(self, text: str) -> None:
    is_notebook = _is_notebook(self._stream)
    if is_notebook and self._is_open and time.monotonic() - self._last_output < _REDRAW_SECONDS:
      return  # Each write is a message to the browser.
    self.close()
    if self._is_terminal and not is_notebook:
      # Cut the text, as a wrapped line cannot be erased. A container's terminal may report width 0.
      text = text[: (os.get_terminal_size(self._stream.fileno()).columns or 100) - 1]
    self._is_open, self._width = True, len(text)
    self._write(text)

  def beat_if_quiet(self) -> None:
    now, work = time.monotonic(), activity.current()
    if now - self._last_output < _QUIET_SECONDS or work.name is None:
      return
    beats, self._last_output = self._beats[work.name], now
    self._beats[work.name] += 1
    if work is self._reported and beats % _BEATS_PER_LINE and not self._is_terminal:
      self._write('.')
      return
    if self._is_open and self._reported is None:  # Keep the progress bar above the heartbeat.
      self._write('\n')
    count = '' if work.total is None else f'{work.done:,} of {work.total:,} done, '
    self.show(f'Still {work.name} ({count}{format_duration(work.seconds)})')
    self._reported = work
    if beats < _BEATS_PER_LINE and not self._is_terminal:
      self.close()

  def _write(self, text: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe is handled at the next log line.
      self._stream.write(text)
      self._stream.flush()


class _SharedStream:
  """Wraps standard output or error, so that any `print` first closes the status line."""

  def __init__(self, stream: TextIO, status: _StatusLine) -> None:
    self.wrapped, self.status = stream, status

  def write(self, text: str) -> int:
    with self.status.lock:
      self.status.close()
      written = self.wrapped.write(text)
      self.wrapped.flush()
    return written

  def __getattr__(self, name: str) -> Any:
    return getattr(self.wrapped, name)


@contextlib.contextmanager
def heartbeat() -> Iterator[None]:
  """Prints the current `activity` whenever the process has been silent for a few seconds."""
  status, stop = _StatusLine(sys.stdout), threading.Event()

  def run() -> None:
    while not stop.wait(_POLL_SECONDS):
      if _log.isEnabledFor(logging.INFO):  # In a cluster, only process 0 logs at INFO level.
        with status.lock:
          status.beat_if_quiet()

  out, err = (_SharedStream(stream, status) for stream in (sys.stdout, sys.stderr))
  (thread := threading.Thread(target=run, name='heartbeat', daemon=True)).start()
  try:
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
      yield
  finally:
    stop.set()
    thread.join()
    status.close()


class _Handler(logging.Handler):
  """Sends warnings to standard error, and the rest to standard output.

  On a terminal, a record with `extra={'progress': fraction}` is shown as a progress bar.
  """

  def __init__(self, only_stderr: bool = False, reword: Callable[[str], str] = str) -> None:
    super().__init__()
    self._only_stderr, self._reword = only_stderr, reword

  def emit(self, record: logging.LogRecord) -> None:
    text, progress = self._reword(record.getMessage()), getattr(record, 'progress', None)
    stream = sys.stderr if self._only_stderr else sys.stdout
    if record.levelno >= logging.WARNING:
      text, stream = f'WARNING: {text}', sys.stderr
    try:
      if progress is not None and isinstance(stream, _SharedStream) and _can_redraw(stream.wrapped):
        bar = ('#' * int(progress * _BAR_WIDTH)).ljust(_BAR_WIDTH)
        with stream.status.lock:
          stream.status.show(text.replace(' | ', f' |{bar}| ', 1))
      else:
        stream.write(text + '\n')
        stream.flush()
    except OSError:
      # Discard further output: Ctrl-C may have ended a `tee` that read it, and the run must save.
      os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show_log() -> None:
  _log.handlers, _log.propagate = [_Handler()], False
  _log.setLevel(logging.INFO)


@contextlib.contextmanager
def borrowed(level: int, reword: Callable[[str], str]) -> Iterator[None]:
  """Shows the log from `level` up for one block, in a process that is not ours.

  If that process has given the package's logger a handler of its own, nothing is changed.
  """
  handlers, propagates, old_level = _log.handlers, _log.propagate, _log.level
  if not all(isinstance(handler, _Handler) for handler in handlers):
    yield
    return
  _log.handlers, _log.propagate = [_Handler(reword=reword)], False
  _log.setLevel(level)
  try:
    is_watched = level <= logging.INFO and not isinstance(sys.stdout, _SharedStream)
    with heartbeat() if is_watched else contextlib.nullcontext():
      yield
  finally:
    _log.handlers, _log.propagate = handlers, propagates
    _log.setLevel(old_level)


def move_to_stderr() -> None:
  """Keeps the log and the heartbeat off standard output, which the mode needs for itself."""
  _log.handlers = [_Handler(only_stderr=True)]
  if isinstance(sys.stderr, _SharedStream):
    sys.stderr.status.move_to(sys.stderr.wrapped)


def command_name() -> str:
  """The launcher as the user called it, for the commands that the log suggests."""
  return 'python main.py' if os.path.basename(sys.argv[0]) == 'main.py' else 'paxml-moe'
