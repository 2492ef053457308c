"""Reads a guide as its reader does: files to save, commands to run, and what they print."""

import pathlib
import re
from typing import NamedTuple

ROOT = pathlib.Path(__file__).parents[2]
FOLDER = ROOT / 'docs' / 'guides'
_BLOCK = re.compile(r'(?:\sas\s`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```$', re.MULTILINE | re.DOTALL)


class Step(NamedTuple):
  script: str
  shown: str = ''  # The part of its output that the guide quotes.


class Guide(NamedTuple):
  files: dict[str, str]
  steps: list[Step]


def read(name):
  """A block after 'as `name`:' is a file. An `sh` block is a step, and `text` is its output."""
  guide = Guide({}, [])
  for file, language, text in _BLOCK.findall((FOLDER / f'{name}.md').read_text()):
    if file:
      guide.files[file] = text
    elif language == 'sh':
      guide.steps.append(Step(text))
    else:
      assert language == 'text' and not guide.steps[-1].shown, f'No test would read:\n{text}'
      guide.steps[-1] = guide.steps[-1]._replace(shown=text)
  return guide


def pattern_of(shown):
  """Matches a quoted line whatever its numbers and spacing. An ellipsis stands for any text."""
  parts = re.split(r'(-?\d[\d,.]*\d|\d|…|\s+)', shown.strip())
  loose = [
    r'.*' if one == '…' else r'\s*' if one.isspace() else r'-?[\d,.]+' for one in parts[1::2]
  ]
  return ''.join(re.escape(text) + gap for text, gap in zip(parts[::2], [*loose, ''], strict=True))
