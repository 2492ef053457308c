"""The files in which a job folder keeps the records that Python gave in memory.

A job that is made from another takes its own copies, so that each folder stands alone.
"""

import re
from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import explaining_write_errors
from paxml_moe.jobs.folder import DATA, JobFolder
from paxml_moe.storage import Path
from paxml_moe.utils import nesting

KNOBS = ('TRAIN_DATA', 'EVAL_DATA')
_FILE = re.compile(rf'.*/{DATA}/([0-9a-f]{{16}}\.jsonl)', re.DOTALL)


def file_in(home: Path, digest: str) -> Path:
  """The file for the records with this SHA-256 digest, in the job folder `home`."""
  return home / DATA / f'{digest[:16]}.jsonl'


def renamed(knobs: Mapping[str, Any], folder: JobFolder) -> dict[str, Any]:
  """Those of the knobs that name such files elsewhere, with the files' names in `folder`."""

  def own(name: str) -> str:
    return str(folder.path / DATA / match[1]) if (match := _FILE.fullmatch(name)) else name

  moved = {name: nesting.map_strings(own, knobs[name]) for name in KNOBS if name in knobs}
  return {name: value for name, value in moved.items() if value != knobs[name]}


def homes(knobs: Mapping[str, Any]) -> list[Path]:
  """The job folders that hold the files which the knobs name."""
  given = (knobs.get(name) for name in KNOBS)
  parts = [part for data in given for part in (data if isinstance(data, Mapping) else [data])]
  files = (part for part in parts if isinstance(part, str) and _FILE.fullmatch(part))
  return [Path.of(file).parent.parent for file in files]


def copy(source: Path, folder: JobFolder) -> None:
  """Gives `folder` the files of the job folder `source`. Call it in process 0."""
  for file in (source / DATA).children():
    if (own := folder.path / DATA / file.name).size() != file.size():
      with explaining_write_errors(own):
        file.copy_to(own, may_link=True)
