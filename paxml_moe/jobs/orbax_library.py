"""Orbax, imported when first needed, and without its tracebacks for errors that we explain."""

import functools
import inspect
import logging
import sys
import warnings
from typing import Any


@functools.cache
def orbax() -> Any:
  """The module `orbax.checkpoint`."""
  import orbax.checkpoint

  # Orbax logs a failed write and then raises it too.
  logging.getLogger('absl').addFilter(lambda line: not (line.exc_info and 'orbax' in line.pathname))
  # It abandons the other reads or writes, and each complains whenever Python collects it.
  logging.getLogger('asyncio').addFilter(
    lambda line: 'orbax' not in logging.Formatter().format(line)
  )
  warnings.filterwarnings('ignore', 'coroutine .* was never awaited', module='orbax|asyncio')
  show_others = sys.unraisablehook

  def show(unraisable: Any) -> None:
    is_abandoned = inspect.iscoroutine(task := unraisable.object) and (
      'orbax' in task.cr_code.co_filename
    )
    if not is_abandoned and str(unraisable.exc_value) != 'Event loop is closed':
      show_others(unraisable)

  sys.unraisablehook = show
  return orbax.checkpoint
