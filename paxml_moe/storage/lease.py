"""Keeps all but one process out of a folder where locks fail: a bucket, or a network file system.

The lease is a folder of numbered files, and its holder keeps rewriting the highest. A process that
sees that file unchanged for the lease's duration takes over by creating the next number. Creation
is exclusive, so only one process succeeds. Hosts' clocks need not agree.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid

from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware import host
from paxml_moe.storage.paths import Path

_log = logging.getLogger(__name__)
_RENEWALS_IN_A_TERM = 10


class Lease:
  def __init__(self, folder: Path) -> None:
    self._folder, self._file = folder, folder / '1'
    self._term = host.number_in('PAXML_MOE_LEASE_SECONDS', 60, 'a number of seconds')
    self._renewed, self._failure = 0.0, ''
    self._lock, self._released = threading.Lock(), threading.Event()

  def take(self) -> bool:
    """Tries to acquire the lease. Returns False if another process holds it."""
    found = self._read()
    if found and not _has_ended(found[max(found)]):
      _log.info('Waiting up to %g s to see whether the last launcher is still alive.', self._term)
      deadline = time.monotonic() + self._term
      while found and time.monotonic() < deadline:
        time.sleep(self._term / (2 * _RENEWALS_IN_A_TERM))
        if (now := self._read()) and now != found:
          return False
        found = now
    number, content = max(found, default=0) + 1, _content()
    self._file, self._renewed = self._folder / str(number), time.monotonic()
    with contextlib.suppress(FileExistsError):  # Our own retried request may have made the file.
      self._file.write(content, only_if_new=True)
    if (now := self._read()).get(number) != content:
      return False
    if now.keys() - found.keys() != {number}:
      self._file.remove()
      return False
    for earlier in found:
      (self._folder / str(earlier)).remove()
    threading.Thread(target=self._renew_until_released, name='lease', daemon=True).start()
    return True

  def check(self) -> None:
    """Raises if the lease is known to be lost."""
    if self._failure:
      raise RunError(self._failure)

  def confirm(self) -> None:
    """Call before a write: a process that was suspended or offline may have lost the lease."""
    if time.monotonic() - self._renewed > self._term / 2:
      self._renew()
    self.check()

  def release(self) -> None:
    self._released.set()
    with self._lock, contextlib.suppress(RunError, OSError):  # On failure the lease just expires.
      if not self._failure:
        self._file.remove()

  def _renew_until_released(self) -> None:
    while not (self._released.wait(self._term / _RENEWALS_IN_A_TERM) or self._failure):
      self._renew()

  def _renew(self) -> None:
    with self._lock:
      if self._released.is_set() or self._failure:
        return
      try:
        began = time.monotonic()
        if str(max(self._numbers(), default=0)) == self._file.name:
          self._file.write(_content())
          self._renewed = began
        else:
          self._failure = f'Another launcher has taken {self._folder.parent}, so this one stops.'
      except (RunError, UserError, OSError) as error:
        self._failure = str(error)

  def _numbers(self) -> list[int]:
    return [int(file.name) for file in self._folder.children() if file.name.isdecimal()]

  def _read(self) -> dict[int, str]:
    return {number: (self._folder / str(number)).read_text() for number in self._numbers()}


def _content() -> str:
  return json.dumps({'host': _host(), 'pid': os.getpid(), 'renewal': uuid.uuid4().hex})


def _host() -> str:
  """An id of this host and its PID namespace, since containers may share a host's name."""
  processes = ''
  with contextlib.suppress(OSError), open('/proc/sys/kernel/random/boot_id') as boot:
    processes = f' {boot.read().strip()} {os.readlink("/proc/self/ns/pid")}'
  return socket.gethostname() + processes


def _has_ended(content: str) -> bool:
  """Whether the holder was a process of this host, and is gone."""
  try:
    if (holder := json.loads(content))['host'] == _host():
      os.kill(holder['pid'], 0)
  except ProcessLookupError:
    return True
  except (OSError, ValueError, KeyError, TypeError):
    pass
  return False
