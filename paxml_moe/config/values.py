"""Reads values as people type them, and checks them against an annotation."""

import ast
import collections.abc
import contextlib
import numbers
import re
import sys
import types
import typing
from typing import Annotated, Any, Literal, Union

from paxml_moe.errors import MAX_INT32, UserError, check_range, suggest

_WORDS = {'true': True, 'false': False, 'none': None, 'null': None}
_SEQUENCES = (list, tuple, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)
_PLAIN = (str, bool, types.NoneType)
_BRACKETS = {'[': ']', '(': ')', '{': '}'}
_TOKEN = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[][(){},:])""")


# Types for knobs with a range: Annotated[type, minimum] or Annotated[type, minimum, maximum].
Size = Annotated[int, 1, MAX_INT32]
Count = Annotated[int, 0, MAX_INT32]
Amount = Annotated[float, 0]


class Typed(str):
  """Text from the command line, which still has to be parsed."""


class _MismatchError(Exception):
  pass


def parse(text: str) -> Any:
  """A Python literal. A bare word or path, also inside a list or dict, is a string."""
  text = text.strip()
  if text.lower() in _WORDS:
    return _WORDS[text.lower()]
  with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
    value = ast.literal_eval(text)
    return text if isinstance(value, bytes | complex | set | types.EllipsisType) else value
  if not text or _BRACKETS.get(text[0]) != text[-1] or (items := split(text[1:-1])) is None:
    return text
  if text[0] != '{':
    return [parse(item) for item in items]
  pairs = [item.rpartition(':') for item in items]
  if not all(colon for _, colon, _ in pairs):
    return text
  return {str(parse(key)): parse(value) for key, _, value in pairs}


def convert(name: str, value: Any, annotation: Any) -> Any:
  """`value` as the annotated type, or a `UserError`. `Typed` text is parsed first."""
  candidates = [value]
  if isinstance(value, Typed):
    # Text that parses as a number, such as the folder name 2024, is also valid as a string.
    parsed = parse(value)
    candidates = [parsed, str(value)] if isinstance(parsed, int | float) else [parsed]
  for candidate in candidates:
    with contextlib.suppress(_MismatchError):
      return _convert(name, candidate, annotation)
  choices = _choices(annotation)
  hint = f' {suggest(str(candidates[0]), choices)}' if choices else ''
  raise UserError(f'{name} takes {describe_type(annotation)}, not {candidates[0]!r}.{hint}')


def describe_type(annotation: Any) -> str:
  origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
  if origin in (Union, types.UnionType):
    return ' or '.join(map(describe_type, arguments))
  if origin is Annotated:
    return describe_type(arguments[0])
  if origin is Literal:
    return ' or '.join(map(repr, arguments))
  if annotation is types.NoneType:
    return 'None'
  return str(annotation) if origin else getattr(annotation, '__name__', str(annotation))


def split(text: str, separator: Literal[',', ':'] = ',') -> list[str] | None:
  """The items between top-level separators. None if the brackets do not pair up."""
  items, depth = [''], 0
  for token in _TOKEN.split(text):
    depth += (token in _BRACKETS) - (token in _BRACKETS.values())
    if depth < 0:
      return None
    if token == separator and depth == 0:
      items.append('')
    else:
      items[-1] += token
  return None if depth else [item for item in items if item.strip()]


def _choices(annotation: Any) -> list[str]:
  if typing.get_origin(annotation) is Literal:
    return list(map(str, typing.get_args(annotation)))
  return [choice for argument in typing.get_args(annotation) for choice in _choices(argument)]


def _convert(name: str, value: Any, annotation: Any) -> Any:
  kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
  if kind is Any:
    return value
  if kind is Annotated:
    number, (least, most, *_) = _convert(name, value, arguments[0]), (*arguments[1:], None)
    check_range(name, number, at_least=least, at_most=most)
    return number
  if kind in (Union, types.UnionType):
    for option in arguments:
      with contextlib.suppress(_MismatchError):
        return _convert(name, value, option)
  elif kind is Literal:
    if value in arguments:
      return value
  elif kind in (int, float):
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and abs(value) <= sys.float_info.max and (kind is float or value == int(value)):
      return kind(value)
  elif kind in _SEQUENCES:
    if isinstance(value, list | tuple):
      items = [_convert(name, item, arguments[0] if arguments else Any) for item in value]
      return tuple(items) if kind is tuple else items
  elif kind in _MAPPINGS:
    if isinstance(value, collections.abc.Mapping):
      key_type, item_type = arguments or (Any, Any)
      return {
        _convert(name, key, key_type): _convert(name, item, item_type)
        for key, item in value.items()
      }
  elif isinstance(kind, type) and kind in type(value).__mro__:
    return value
  elif kind not in _PLAIN and not isinstance(value, (*_PLAIN, int, float, list, tuple, dict)):
    return value  # Configs and other objects from Python code are not type-checked.
  raise _MismatchError
