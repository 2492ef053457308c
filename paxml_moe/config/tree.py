"""Reading and editing a tree of Fiddle configs by path, such as `task.model.head_tpl.tied`."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import fiddle as fdl
from fiddle import daglish

from paxml_moe import experiment_registry, templates
from paxml_moe.config import migrations, values
from paxml_moe.errors import UserError, suggest
from paxml_moe.utils.formatting import first_few

_STEP = re.compile(r"""\.([A-Za-z_]\w*)|\[(-?\d+|\*|'[^']*'|"[^"]*"|\w+)\]""")
_CALL = re.compile(r'(?P<name>[^()]+?)(?P<arguments>\(.*\))?', re.DOTALL)


def unshared(node: Any) -> Any:
  """A copy in which no node is shared, so that an override changes only the path it names."""
  return daglish.BasicTraversal.run(lambda value, state: state.map_children(value), node)


def fill_defaults(node: Any) -> None:
  """Sets every default explicitly, so that it can be printed, compared and overridden."""
  if isinstance(node, fdl.Buildable) and not templates.is_praxis(node):
    builder, given = fdl.get_callable(node), fdl.ordered_arguments(node)
    fields = getattr(builder, '__dataclass_fields__', {})
    for name, parameter in _parameters(builder).items():
      if name not in given and parameter.default is not parameter.empty:
        factory: Any = getattr(fields.get(name), 'default_factory', dataclasses.MISSING)
        setattr(node, name, parameter.default if factory is dataclasses.MISSING else factory())
  for _, child in children(node):
    fill_defaults(child)


def flatten(node: Any, path: str = '') -> dict[str, str]:
  """Each setting, and the class of each config, as text by path."""
  flat = {path: label(node)} if path else {}
  for step, child in children(node):
    flat |= flatten(child, (path + step).removeprefix('.'))
  return {key: text for key, text in flat.items() if text}


def outline(node: Any, name: str, indent: str = '') -> Iterator[str]:
  """The tree as indented lines, one for each config."""
  plain = [(step, child) for step, child in children(node) if not _holds_configs(child)]
  settings = ', '.join(f'{step.lstrip(".")}={label(child)}' for step, child in plain)
  if isinstance(node, fdl.Buildable):
    yield f'{indent}{name}: {label(node)}({settings})'
    name, indent = '', indent + '  '
  for step, child in children(node):
    if _holds_configs(child):
      yield from outline(child, (name + step).removeprefix('.'), indent)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
  """A line for each path at which two flattened configs differ, other than by a renamed class."""
  return [
    f'{path}: {old.get(path, "(absent)")} -> {new.get(path, "(absent)")}'
    for path in dict.fromkeys([*old, *new])
    if old.get(path) != new.get(path) and not _is_renamed(old.get(path), new.get(path))
  ]


def _is_renamed(old: Any, new: Any) -> bool:
  return isinstance(old, str) and migrations.with_current_names(old) == new


def abridged(lines: list[str], most: int = 12) -> str:
  return '  ' + first_few(lines, '\n  ', most) if lines else ''


def assign(root: fdl.Buildable, path: str, value: Any) -> None:
  """Sets an existing field or item. `[*]` stands for every item that has the rest of the path."""
  steps = _STEP.findall(f'.{path}')
  if _STEP.sub('', f'.{path}'):
    raise UserError(f'Cannot read the path {path!r}. It should be like task.a.b[0].c.')
  _assign(root, [name or item.strip('\'"') for name, item in steps], value, path)


def parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
  """Splits `name`, or `name(1, key='x')` with literal arguments."""
  try:
    match: Any = _CALL.fullmatch(text.strip())
    call: Any = ast.parse(f'f{match["arguments"] or "()"}', mode='eval').body
    positional = [values.parse(ast.unparse(argument)) for argument in call.args]
    named = {keyword.arg: values.parse(ast.unparse(keyword.value)) for keyword in call.keywords}
  except (SyntaxError, TypeError, AttributeError) as error:
    raise UserError(f'Cannot read {text!r} as a name or a call with literal arguments.') from error
  return match['name'], positional, named


class _NoSuchPathError(UserError):
  pass


def _assign(node: Any, steps: list[str], value: Any, path: str, item_type: Any = Any) -> None:
  step, *rest = steps
  keys = _keys(node)
  if step == '*' and not isinstance(node, fdl.Buildable) and keys:
    misses = []
    for key in keys:
      try:
        _assign(node, [key, *rest], value, path, item_type)
      except _NoSuchPathError as miss:
        misses.append(miss)
    if len(misses) == len(keys):
      raise misses[0]
    return
  if isinstance(node, list) and step.startswith('-'):
    step = str(len(node) + int(step))
  if step not in keys and (rest or not isinstance(node, dict)):
    hint = suggest(step, keys) if keys else 'It has no fields.'
    raise _NoSuchPathError(f'In {path}: {label(node) or "the list"} has no {step}. {hint}')

  place = int(step) if isinstance(node, list) else step
  if isinstance(node, fdl.Buildable):
    annotation, old = _hints(fdl.get_callable(node)).get(step, Any), getattr(node, step, None)
  else:
    annotation, old = item_type, node[place] if step in keys else None
  if rest:
    new = list(old) if isinstance(old, tuple) else old
    _assign(new, rest, value, path, _item_type(annotation))
  else:
    is_template = isinstance(old, fdl.Buildable) or step.endswith('_tpl')
    new = _config_from(value, path) if is_template else value
    new = values.convert(
      path, new, annotation if annotation is not Any or is_template else _like(old)
    )
  if isinstance(node, fdl.Buildable):
    setattr(node, step, new)
  else:
    node[place] = new


def _config_from(value: Any, path: str) -> Any:
  """The value for a template field: None, or `my.module.Class(field=1)` as a config."""
  if not isinstance(value, values.Typed) or values.parse(value) is None:
    return value
  name, positional, named = parse_call(value)
  builder = experiment_registry.import_object(name)
  if not callable(builder):
    raise UserError(f'{path} takes None or a class, as in my.module.Class(field=1), not {value}.')
  config = fdl.Config(builder, *positional)
  for field, setting in named.items():
    _assign(config, [field], setting, f'{path}.{field}')
  fill_defaults(config)
  return config


def _like(old: Any) -> Any:
  return type(old) if isinstance(old, bool | int | float | str) else Any


def _item_type(annotation: Any) -> Any:
  arguments = typing.get_args(annotation)
  return arguments[-1] if typing.get_origin(annotation) in (list, dict) else Any


def _keys(node: Any) -> list[str]:
  if isinstance(node, fdl.Buildable):
    return list(_parameters(fdl.get_callable(node)))
  if isinstance(node, list):
    return list(map(str, range(len(node))))
  return list(node) if isinstance(node, dict) else []


@functools.cache
def _parameters(builder: Any) -> dict[str, inspect.Parameter]:
  linen_own = ('parent', 'name') if hasattr(builder, 'init_with_output') else ()
  return {
    name: parameter
    for name, parameter in inspect.signature(builder).parameters.items()
    if name not in linen_own
    and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
  }


@functools.cache
def _hints(builder: Any) -> dict[str, Any]:
  hints: dict[str, Any] = {}
  for holder in reversed(builder.__mro__) if isinstance(builder, type) else [builder]:
    # If an annotation names a class that is imported only under TYPE_CHECKING, overrides are
    # checked against the type of the field's current value.
    with contextlib.suppress(NameError, TypeError):
      hints |= inspect.get_annotations(holder, eval_str=True)
  return hints


def children(node: Any) -> list[tuple[str, Any]]:
  """A node's children, each with its part of a path, such as `.head_tpl` or `[0]`."""
  if isinstance(node, fdl.Buildable):
    hidden, arguments = migrations.added_fields_at_default(node), fdl.ordered_arguments(node)
    return [(f'.{name}', value) for name, value in arguments.items() if name not in hidden]
  if not _holds_configs(node):
    return []
  items = node.items() if isinstance(node, dict) else enumerate(node)
  return [(f'[{key!r}]', value) for key, value in items]


def _holds_configs(node: Any) -> bool:
  if isinstance(node, dict | list | tuple):
    return any(map(_holds_configs, node.values() if isinstance(node, dict) else node))
  return isinstance(node, fdl.Buildable)


def label(node: Any) -> str:
  """A node as text with no module name or memory address, so that runs can be compared."""
  if isinstance(node, fdl.Buildable):
    node = fdl.get_callable(node)
  elif _holds_configs(node):
    return ''
  return getattr(node, '__qualname__', None) or stable_repr(node)


def stable_repr(value: Any) -> str:
  """`repr` without the memory addresses of functions and objects, which differ in each process."""
  return re.sub(r' at 0x[0-9a-f]+', '', repr(value))
