"""Orbax, imported when first needed, and without its tracebacks for errors that we explain."""

import functools
import logging
import sys
from types import TracebackType
from typing import Any


@functools.cache
def orbax() -> Any:
  """The module `orbax.checkpoint`."""
  import orbax.checkpoint

  # Orbax logs a failed write and then raises it too.
  logging.getLogger('absl').addFilter(lambda line: not (line.exc_info and 'orbax' in line.pathname))
  show_others = sys.excepthook

  def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    # After one read or write fails, TensorStore reports each of the rest to a loop that has gone.
    is_late_report = trace is not None and trace.tb_frame.f_code.co_name == 'call_soon_threadsafe'
    if not is_late_report:
      show_others(kind, error, trace)

  sys.excepthook = show
  return orbax.checkpoint
