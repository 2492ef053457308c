"""Parses the flags that change an experiment: --fdl.NAME=, Pax's --fdl=set: forms, and --grid."""

import re
from collections.abc import Sequence
from typing import Any

from paxml_moe.config import tree, values
from paxml_moe.config.job import Overrides, is_path
from paxml_moe.errors import UserError, check_choice

_OVERRIDE = re.compile(r'--(fdl\.[^=]*|fdl|fdl_set|fdl_config|fiddler)(?:=(.*))?', re.DOTALL)


def take_grid(argv: Sequence[str]) -> tuple[list[str], dict[str, list[values.Typed]]]:
  """Splits off each `--grid.NAME=A,B`, which may also be written `=[A, B]`."""
  grid = {}
  for argument in (word for word in argv if word.startswith('--grid.')):
    name, _, text = argument.removeprefix('--grid.').partition('=')
    items = values.split(text)
    if items and len(items) == 1 and text.strip().startswith('['):
      items = values.split(text.strip()[1:-1])
    if not items:
      raise UserError(f'--grid.{name} needs values, as in --grid.{name}=A,B.')
    if name in grid or len({repr(values.parse(item)) for item in items}) < len(items):
      raise UserError(f'--grid.{name} must be given once, with each value once.')
    grid[name] = [values.Typed(item.strip()) for item in items]
  return [word for word in argv if not word.startswith('--grid.')], grid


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
