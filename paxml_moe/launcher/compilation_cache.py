"""Keeps compiled programs, so that a restart does not compile again."""

import contextlib
import logging
import os
import pathlib
import re
import warnings
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from paxml_moe.distributed import processes
from paxml_moe.hardware import host
from paxml_moe.storage import Path, sharing

_log = logging.getLogger(__name__)
_WARNING = r"Error (reading|writing) persistent compilation cache entry for '([^']*)'"


def keep_compilations() -> None:
  """Turns on JAX's cache, in JAX_COMPILATION_CACHE_DIR if set. All processes must call this."""
  folder = theirs = jax.config.values['jax_compilation_cache_dir']
  if theirs is None:
    folder = str(host.cache_folder() / 'compiled')
  if jax.process_count() > 1 and not _is_shared(folder):
    # Only process 0 writes the cache. GPU processes split XLA's autotuning between them, so if only
    # process 0 had a cache hit, the others would wait forever for its results.
    _log.info(
      'Compiled programs are not kept, because the processes do not all share %s. To keep them, '
      'set JAX_COMPILATION_CACHE_DIR to a folder that they do.',
      folder or 'a cache',
    )
    jax.config.update('jax_enable_compilation_cache', False)
  elif theirs is None and _can_be_written(Path.of(folder)):
    jax.config.update('jax_compilation_cache_dir', folder)
    jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)
    _drop_torn_entries(pathlib.Path(folder))
  else:
    return
  compilation_cache.reset_cache()  # JAX otherwise keeps the cache settings that it first read.


def _is_shared(folder: str) -> bool:
  is_usable = bool(folder) and _can_be_written(Path.of(folder))
  return all(processes.gather(is_usable)) and sharing.first_outsider(Path.of(folder)) is None


def _can_be_written(folder: Path) -> bool:
  with contextlib.suppress(OSError):
    folder.make_dir()
  return not folder.is_local or os.access(folder.key, os.W_OK)


def _drop_torn_entries(folder: pathlib.Path) -> None:
  """Deletes a truncated cache entry when JAX warns of it, so that a good one can be written.

  A kill or a full disk can truncate an entry. JAX then compiles again, but never replaces the file.
  """
  show_others = warnings.showwarning

  def show(message: Warning | str, *details: Any, **options: Any) -> None:
    if match := re.match(_WARNING, str(message)):
      for entry in folder.glob(f'{match[2]}-*'):
        with contextlib.suppress(OSError):
          entry.unlink()
    else:
      show_others(message, *details, **options)

  warnings.filterwarnings('always', _WARNING)
  warnings.showwarning = show
