"""Reads what `sample` and `score` are given: one input or many, of any kind."""

import dataclasses
import itertools
import numbers
from collections.abc import Mapping
from typing import Any

from paxml_moe.api import arguments
from paxml_moe.data import examples
from paxml_moe.data.records import Example, ReadOptions
from paxml_moe.launcher.launch import Launch


def listed(inputs: Any) -> tuple[list[Any], bool]:
  """The inputs as a list, and whether they are a single one."""
  if isinstance(inputs, str | Mapping):
    return [inputs], True
  items = list(arguments.records_in('The input', inputs))
  first = items[0] if items else ''
  is_token = isinstance(first, numbers.Number) or getattr(first, 'shape', None) == ()
  is_message = isinstance(first, Mapping) and 'role' in first
  if is_message or (is_token and not isinstance(first, str)):
    return [inputs if hasattr(inputs, 'tolist') else items], True
  return items, False


def encoded(launch: Launch, items: list[Any], purpose: examples.Purpose) -> list[Example]:
  """Records are read as the job reads its data. A bare text or chat has no fields to rename."""
  limits, tokenizer = launch.program.blueprint.limits, launch.tokenizer
  jobs, plain = dataclasses.replace(launch.input, skip_broken_records=False), ReadOptions()
  found: list[Example] = []
  for is_record, group in itertools.groupby(items, lambda item: isinstance(item, Mapping)):
    records, options = list(map(arguments.as_record, group)), jobs if is_record else plain
    found += examples.of_records(records, limits, tokenizer, options, purpose, len(found) + 1)
  return found
