"""Writes results. It needs only the standard library, as transformers' Python may lack ours."""

import json
import pathlib
from typing import Any


def save(file: pathlib.Path, value: Any) -> None:
  """A process that is killed meanwhile leaves the file as it was."""
  (partial := file.with_suffix('.partial')).write_text(json.dumps(value, indent=2) + '\n')
  partial.replace(file)
