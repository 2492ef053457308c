"""Orbax, imported when first needed, and without its tracebacks for errors that we explain."""

import functools
import logging
import sys
from typing import Any


@functools.cache
def orbax() -> Any:
  """The module `orbax.checkpoint`."""
  import orbax.checkpoint

  # Orbax logs a failed write and then raises it too.
  logging.getLogger('absl').addFilter(lambda line: not (line.exc_info and 'orbax' in line.pathname))
  show_others = sys.unraisablehook

  def show(unraisable: Any) -> None:
    # After one read or write fails, TensorStore reports each of the rest to a loop that has gone.
    if str(unraisable.exc_value) != 'Event loop is closed':
      show_others(unraisable)

  sys.unraisablehook = show
  return orbax.checkpoint
