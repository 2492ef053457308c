"""Logs of a job in a bucket. Objects cannot be appended to, so local copies are uploaded."""

import contextlib
import hashlib
import pathlib
import shutil
import threading
import time
from collections.abc import Callable

from paxml_moe.errors import explaining_write_errors
from paxml_moe.hardware import host
from paxml_moe.storage.paths import Path
from paxml_moe.utils.daemon_pool import DaemonPool

_LEAST_PAUSE_SECONDS = 60
# Each upload resends entire files. A pause of this many upload durations bounds the overhead.
_PAUSE_IN_UPLOADS = 50


class Mirror(contextlib.ExitStack):
  """A local copy of the folder `remote`, uploaded periodically. `confirm` runs before each one."""

  def __init__(self, remote: Path, confirm: Callable[[], None]) -> None:
    super().__init__()
    self._remote, self._confirm, self._lock = remote, confirm, threading.Lock()
    self._uploaded: dict[pathlib.Path, tuple[int, int]] = {}
    name = hashlib.sha256(str(remote).encode()).hexdigest()[:24]
    self.local = host.cache_folder() / 'outgoing' / name
    shutil.rmtree(self.local, ignore_errors=True)  # A killed process may have left an old copy.
    self.local.mkdir(parents=True)
    self.callback(shutil.rmtree, self.local, ignore_errors=True)
    self.callback((closed := threading.Event()).set)
    thread = self.enter_context(contextlib.closing(DaemonPool(1, 'mirror')))
    self._background = thread.submit(lambda: self._upload_periodically(closed))

  def upload(self) -> None:
    """Uploads each file that has changed. Hidden files are drafts, and are left out."""
    with self._lock, explaining_write_errors(self._remote):
      self._confirm()
      for file in filter(pathlib.Path.is_file, self.local.rglob('[!.]*')):
        facts = file.stat()
        if self._uploaded.get(file) != (version := (facts.st_size, facts.st_mtime_ns)):
          (self._remote / str(file.relative_to(self.local))).write(file.read_bytes())
          self._uploaded[file] = version

  def check(self) -> None:
    """Raises if an upload in the background has failed."""
    if self._background.done():
      self._background.result()

  def _upload_periodically(self, closed: threading.Event) -> None:
    seconds = 0.0
    while not closed.wait(max(_LEAST_PAUSE_SECONDS, _PAUSE_IN_UPLOADS * seconds)):
      began = time.monotonic()
      self.upload()
      seconds = time.monotonic() - began
