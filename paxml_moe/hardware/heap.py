"""Tunes glibc's allocator, so that each step on a CPU reuses the last one's memory pages.

By default glibc returns large buffers to the system, and every step pays page faults for them.
"""

import contextlib
import ctypes
import os
import platform
import time
from collections.abc import Callable, Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_DEFAULT_MMAP_MAX, _USUAL_MMAP_BYTES = 65_536, 32 << 20
_LARGE_BYTES, _TOLERANCE_BYTES = 256 << 20, 64 << 20
_ALIGNMENT_BYTES = 128
_TIMEOUT_SECONDS = 0.05

_libc: ctypes.CDLL | None = None  # None until `reuse_freed_memory` has tuned the allocator.


def reuse_freed_memory() -> None:
  """Keeps freed blocks of up to 256 MiB in the heap. It cannot be undone."""
  global _libc
  if platform.libc_ver()[0] == 'glibc':
    _libc = ctypes.CDLL(None)
    _libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t
    _libc.mallopt(_M_ARENA_MAX, 1)
    # glibc before 2.35 refuses an mmap threshold above 32 MiB, so set 32 MiB first as a fallback.
    for threshold in (_USUAL_MMAP_BYTES, _LARGE_BYTES):
      _libc.mallopt(_M_MMAP_THRESHOLD, threshold)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)  # `free` never returns heap pages to the system.


@contextlib.contextmanager
def reusing_freed_memory(is_wanted: bool) -> Iterator[None]:
  """`reuse_freed_memory` for one block, in a process that is not ours.

  It ends with the thresholds that glibc's own tuning tends to, and returns the freed pages.
  """
  global _libc
  if is_tuned := is_wanted and _libc is None:
    reuse_freed_memory()
  try:
    yield
  finally:
    if is_tuned and _libc:
      _libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_BYTES)
      _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_BYTES)
      _libc.malloc_trim(0)
      _libc = None


@contextlib.contextmanager
def keeping_large_blocks() -> Iterator[None]:
  """Keeps even larger blocks in the heap, since each step asks for the same ones again."""
  if _libc:
    _libc.mallopt(_M_MMAP_MAX, 0)
  try:
    yield
  finally:
    if _libc:
      _libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)


class WorkingMemory:
  """Keeps the heap from holding several resident copies of a step's temporary buffer.

  XLA allocates one buffer of `size` bytes for each step. Once smaller blocks have taken the edges
  of the last step's, the next one goes elsewhere, and the old pages would stay resident.
  `wait` blocks until the steps launched so far are done.
  """

  def __init__(self, size: int, wait: Callable[[], None]) -> None:
    self._libc = _libc if size > _LARGE_BYTES else None
    self._size, self._wait, self._address, self._heap_end = size, wait, 0, 0

  def prepare(self) -> None:
    """Before a step: returns free pages to the system if the buffer will move or the heap grew."""
    if self._libc:
      self._wait()
      # Measure the heap's growth first, because `_next_address` may grow it too.
      growth = self._libc.sbrk(ctypes.c_ssize_t(0)) - self._heap_end
      address = self._next_address(self._libc)
      moved = abs(address - self._address)
      self._address, self._heap_end = address, self._libc.sbrk(ctypes.c_ssize_t(0))
      if max(moved, growth) > _TOLERANCE_BYTES:
        self._libc.malloc_trim(0)

  def release(self) -> None:
    """Returns free pages to the system, before other work that needs much memory."""
    if self._libc:
      self._wait()
      self._next_address(self._libc)
      self._libc.malloc_trim(0)

  def _next_address(self, libc: ctypes.CDLL) -> int:
    """Where the next step's buffer would go, by a trial allocation that touches no pages.

    XLA frees the last step's buffer just after the results are ready, so the trial repeats until it
    gets that address. If another block has taken the address, it times out.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
      address = libc.malloc(ctypes.c_size_t(self._size + _ALIGNMENT_BYTES))
      libc.free(ctypes.c_size_t(address))
      if abs(address - self._address) <= _TOLERANCE_BYTES or time.monotonic() > deadline:
        return address
      os.sched_yield()
