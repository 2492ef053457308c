"""Walks over nested values, and a limit on their depth, so that no walk overflows the stack."""

import json
from collections.abc import Callable, Mapping
from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f'it is nested more than {MAX_DEPTH} levels deep'


def is_too_deep(value: Any) -> bool:
  level = [value]
  for _ in range(MAX_DEPTH):
    holders = [node for node in level if isinstance(node, dict | list)]
    level = [item for node in holders for item in (node.values() if type(node) is dict else node)]
    if not level:
      return False
  return True


def parse_json(content: str | bytes) -> Any:
  """`json.loads`, which also raises a `ValueError` past the limit."""
  try:
    value = json.loads(content)
  except RecursionError:
    raise ValueError(TOO_DEEP) from None
  if is_too_deep(value):
    raise ValueError(TOO_DEEP)
  return value


def map_strings(change: Callable[[str], str], value: Any) -> Any:
  """A copy of nested lists, tuples and dicts, with `change` applied to every string and key."""
  if isinstance(value, str):
    return change(value)
  if isinstance(value, Mapping):
    return {map_strings(change, key): map_strings(change, item) for key, item in value.items()}
  if isinstance(value, list) or type(value) is tuple:
    return type(value)([map_strings(change, item) for item in value])
  return value
