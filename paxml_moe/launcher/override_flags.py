"""Parses the flags that change an experiment: --fdl.NAME=, Pax's --fdl=set: forms, and --grid."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from paxml_moe.config import tree, values
from paxml_moe.config.job import Overrides, is_path
from paxml_moe.errors import UserError, check_choice

_OVERRIDE = re.compile(r'--(fdl\.[^=]*|fdl|fdl_set|fdl_config|fiddler)(?:=(.*))?', re.DOTALL)

Point = dict[str, values.Typed]


class Grid(dict[str, list[values.Typed]]):
  """The values of each knob. `axes` has each flag's choices, which set all of that flag's knobs."""

  def __init__(self, axes: Sequence[list[Point]]) -> None:
    super().__init__({knob: [at[knob] for at in axis] for axis in axes for knob in axis[0]})
    self.axes = axes

  @property
  def size(self) -> int:
    return math.prod(map(len, self.axes))

  def points(self) -> list[Point]:
    """Every combination of one choice from each flag."""
    combinations = itertools.product(*self.axes)
    return [{knob: at[knob] for at in chosen for knob in at} for chosen in combinations]


def take_grid(argv: Sequence[str]) -> tuple[list[str], Grid]:
  """Splits off each `--grid.NAME=A,B`, also written `=[A, B]`, and each `--grid.X,Y=A:B,C:D`."""
  axes, seen = [], list[str]()
  for argument in (word for word in argv if word.startswith('--grid.')):
    flag, _, text = argument.partition('=')
    names = [name.strip() for name in flag.removeprefix('--grid.').split(',')]
    items = values.split(text)
    if items and len(items) == 1 and text.strip().startswith('['):
      inner = values.split(text.strip()[1:-1])
      items = items if inner is None else inner
    if not items:
      example = ','.join(':'.join(letter * len(names)) for letter in 'AB')
      raise UserError(f'{flag} needs values, as in {flag}={example}.')
    axis = [_choice(flag, names, item) for item in items]
    seen += names
    distinct = {repr([values.parse(text) for text in choice.values()]) for choice in axis}
    if len(set(seen)) < len(seen) or len(distinct) < len(axis):
      raise UserError(f'{flag} must be given once, with each value once.')
    axes.append(axis)
  return [word for word in argv if not word.startswith('--grid.')], Grid(axes)


def _choice(flag: str, names: list[str], item: str) -> Point:
  parts = [item] if len(names) == 1 else values.split(item, ':') or []
  if len(parts) != len(names):
    raise UserError(
      f'{flag} takes {len(names)} values at a time, joined by colons, and not {item.strip()}. '
      'Put a value that has a colon of its own in quotes.'
    )
  return {name: values.Typed(part.strip()) for name, part in zip(names, parts, strict=True)}


def as_flags(overrides: Overrides) -> list[str]:
  def flag(name: str, value: Any) -> str:
    return f'--fdl.{name}={value if isinstance(value, values.Typed) else repr(value)}'

  return [
    f'--fiddler={edit}' if isinstance(edit, str) else flag(*edit)
    for edit in (*overrides.knobs.items(), *overrides.edits)
  ]


def take_overrides(argv: Sequence[str]) -> tuple[list[str], list[str], Overrides]:
  """Splits off Fiddle's flags. Returns the other arguments, the experiments, and the overrides."""
  rest, configs = [], []
  knobs: dict[str, Any] = {}
  edits: list[tuple[str, Any] | str] = []
  arguments = iter(argv)
  for argument in arguments:
    if not (match := _OVERRIDE.fullmatch(argument)):
      rest.append(argument)
      continue
    flag, value = match[1], match[2]
    if value is None and (value := next(arguments, '--')).startswith('--'):
      raise UserError(f'--{flag} needs a value, as in --{flag}=VALUE.')
    if flag == 'fdl':
      command, _, value = value.partition(':')
      check_choice('--fdl command', command, ('config', 'set', 'fiddler'))
    elif flag.startswith('fdl.'):
      command, value = 'set', f'{flag.removeprefix("fdl.")}={value}'
    else:
      command = flag.removeprefix('fdl_')

    if command == 'fiddler':
      edits.append(value)
    elif command == 'config':
      name, positional, named = tree.parse_call(value)
      if positional:
        raise UserError(f'Give {name} its knobs by name, as in {name}(NUM_LAYERS=2).')
      configs.append(name)
      knobs = named | knobs
    else:
      name, equals, text = value.partition('=')
      if not equals:
        raise UserError(f'set:{value} needs a value, as in set:{value}=VALUE.')
      if is_path(name := name.strip()):
        edits.append((name, values.Typed(text)))
      else:
        knobs[name] = values.Typed(text)
  return rest, configs, Overrides(knobs, edits)
