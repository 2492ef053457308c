"""A lock on a file, which the system releases however its holder ends."""

import contextlib
import fcntl

from paxml_moe.storage import paths
from paxml_moe.storage.paths import Path

# Local file systems, where flock is reliable. A shared one may be mounted so that locks only apply
# within one client (NFS's `nolock`, Lustre's `localflock`), which one host cannot detect.
_ONE_HOST_ONLY = ('ext2', 'ext3', 'ext4', 'xfs', 'btrfs', 'zfs', 'f2fs', 'tmpfs', 'overlay')


def take(file: Path, held: contextlib.ExitStack) -> bool:
  """Locks the file until `held` closes. Returns whether that keeps every other process out.

  Raises:
    BlockingIOError: Another process has the lock.
  """
  first, second = (held.enter_context(file.open('ab')) for _ in range(2))
  try:
    fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
  except BlockingIOError:
    raise
  except OSError:  # The file system has no locks.
    return False
  # Closing the file would not release the lock while a forked child shares the descriptor.
  held.callback(fcntl.flock, first, fcntl.LOCK_UN)
  try:
    fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
  except BlockingIOError:
    return paths.file_system_type(file) in (*_ONE_HOST_ONLY, None)
  return False  # The second lock was granted too, so this file system does not enforce locks.
