"""Finds out whether a path means the same folder to every process."""

import uuid

from paxml_moe.distributed import processes
from paxml_moe.storage.paths import Path


def first_outsider(folder: Path) -> int | None:
  """The first process that cannot see process 0's `folder`. Every process must call this."""
  if len(names := processes.gather(uuid.uuid4().hex)) == 1:
    return None
  # For a bucket, compare URLs instead of writing a probe file, which a killed job would leave.
  if not folder.is_local:
    urls = processes.gather(str(folder))
    seen = [url == urls[0] for url in urls]
  else:
    probe = folder / f'.probe-{names[0]}'
    processes.from_leader(lambda: probe.write(''))
    seen = processes.gather(probe.exists())
    processes.from_leader(probe.remove)
  return None if all(seen) else seen.index(False)
