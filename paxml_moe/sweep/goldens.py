"""Golden files: one for each experiment, as plain text in named sections."""

import dataclasses
import difflib
import inspect
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from paxml_moe.sweep.compare import Mismatch


@dataclasses.dataclass(frozen=True)
class Golden:
  path: pathlib.Path
  update: bool = False

  @classmethod
  def of(cls, experiment: type, folder: str | None = None, update: bool = False) -> 'Golden':
    """The golden file of an experiment.

    It is in `folder` if one is given. Otherwise it is in the nearest existing `goldens/` of the
    experiment's package, or else in a `goldens/` beside the experiment's module.
    """
    home = pathlib.Path(inspect.getfile(experiment)).parent
    packages = [parent for parent in (home, *home.parents) if (parent / '__init__.py').exists()]
    nearest = next((parent for parent in packages if (parent / 'goldens').is_dir()), home)
    return cls(pathlib.Path(folder or nearest / 'goldens') / f'{experiment.__name__}.txt', update)

  def expected(self, section: str, current: str) -> str:
    """The recorded text of a section. When updating, `current` is recorded first."""
    stored = self.path.read_text() if self.path.exists() else ''
    _, *parts = re.split(r'^# (.+)\n', stored, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
    if self.update:
      sections[section] = current
      self.path.parent.mkdir(parents=True, exist_ok=True)
      self.path.write_text('\n'.join(f'# {name}\n{sections[name]}\n' for name in sorted(sections)))
    if section not in sections:
      raise Mismatch(f'{self.path} has no golden {section}. Write it with --update_goldens.')
    return sections[section]

  def expected_series(self, section: str, current: Mapping[str, Any]) -> dict[str, list[float]]:
    """As `expected`, for a section that has a name and its numbers on each line."""
    rows = (f'{name}: {" ".join(f"{x:.9g}" for x in values)}' for name, values in current.items())
    lines = (line.partition(': ') for line in self.expected(section, '\n'.join(rows)).splitlines())
    return {name: list(map(float, values.split())) for name, _, values in lines}

  def check_text(self, section: str, current: str) -> None:
    expected = self.expected(section, current)
    sides = (expected.splitlines(), current.splitlines(), self.path.name, 'now')
    if diff := list(difflib.unified_diff(*sides, lineterm='', n=1)):
      raise Mismatch('\n'.join(diff))
