"""Finds the fields of a record that matter, and checks those of a tokenized one."""

import collections
import contextlib
import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, records, routes

# A record is what the first of these fields makes it, and the fields beside that go with it.
KINDS = {
  'input_ids': (
    *('loss_mask', 'advantages', 'logprobs', 'routed_experts', 'routed_experts_mask'),
    *('labels', 'attention_mask'),
  ),
  'messages': ('tools',),
  'text': (),
}
_METADATA_NAME = re.compile(
  r'(.*[_ ])?(id|uuid|idx|index|url|uri|date|timestamp|lang|language)|source|unnamed.*|'
)
_NOT_WORDS = re.compile(r'[\W\d]*([eE][-+]?\d+)?')
_MEDIA = ('image', 'images', 'pixel_values', 'video', 'videos', 'audio')
_IGNORED_LABEL = -100


def has_known_kind(value: Any) -> bool:
  return not isinstance(value, Mapping) or any(records.field_key(key) in KINDS for key in value)


def find_text_field(sample: Sequence[Mapping[str, Any]]) -> str:
  """The one field that holds words, in records that have none of the usual names."""
  names = list(dict.fromkeys(name for record in sample for name in record))
  votes: collections.Counter[str] = collections.Counter()
  for record in sample:
    for name, value in record.items():
      # A column of numbers may hold a few words, such as N/A.
      if _is_given(value) and not _METADATA_NAME.fullmatch(records.field_key(name)):
        votes[records.field_key(name)] += 1 if _holds_words(value) else -1
  candidates = [key for key, balance in votes.items() if balance > 0]
  if len(candidates) == 1:
    return candidates[0]
  if candidates:
    raise errors.UserError(
      f'the text could be in any of the fields {", ".join(map(repr, candidates))}. Name '
      "one with TEXT_FIELD, or call it 'text'."
    )
  raise errors.UserError(
    f"no field holds text. Expected 'text', 'messages' or 'input_ids', or the name of another "
    f'as TEXT_FIELD, but found {", ".join(map(repr, names)) or "no fields"}.'
  )


def select(value: Any, text_field: str | None, extra: Sequence[str] = ()) -> dict[str, Any]:
  """The fields of a record that matter, under the names in `KINDS` and the `extra` ones."""
  if isinstance(value, str):
    return {'text': value}
  if not isinstance(value, Mapping):
    raise records.BrokenRecordError(f'expected an object with fields, not {value!r:.40}.')
  found = {records.field_key(name): item for name, item in value.items() if item is not None}
  if not text_field and (media := [name for name in _MEDIA if _is_given(found.get(name))]):
    raise records.BrokenRecordError(
      f'the field {media[0]!r} holds an image or other media, and only text is supported. To train '
      'on the text alone, name its field with TEXT_FIELD.'
    )
  for key in (text_field,) if text_field else KINDS:
    if key not in found:
      continue
    if len(found) < len(value):
      _check_named_once(key, value)
    kind = _kind_of(found[key]) if text_field else key
    beside = (*KINDS[kind], *map(records.field_key, extra))
    return {kind: found[key]} | {name: found[name] for name in beside if name in found}
  wanted = repr(text_field) if text_field else "'text', 'messages' or 'input_ids'"
  raise records.BrokenRecordError(
    f'the record has no value for {wanted}. Its fields are: {", ".join(map(str, value))}.'
  )


def misspellings(record: Mapping[str, Any]) -> list[str]:
  """Warnings about the fields of a tokenized record that nearly have a name with a meaning."""
  known = ['input_ids', *KINDS['input_ids']]
  keys = [records.field_key(name) for name in record]
  return [
    f'the field {key!r} is ignored. Did you mean {match}?'
    for key in keys
    if 'input_ids' in keys and key not in known
    for match in difflib.get_close_matches(key, set(known) - set(keys), n=1, cutoff=0.8)
  ]


def tokenized_example(
  fields: Mapping[str, Any], limits: batch.ModelLimits, route_layers: str | None
) -> records.Example:
  """The example in a record with `input_ids`, checked against the model."""
  ids = _token_ids(fields['input_ids'], limits.vocab_size)
  if len(fields) == 1:
    return records.Example(ids)
  if 'attention_mask' in fields and not _mask(fields, 'attention_mask', len(ids)).all():
    raise records.BrokenRecordError('attention_mask marks padding. Remove it: rows are packed.')
  loss_mask = _loss_mask(fields, ids)
  counted = _targets(ids, loss_mask)
  routed_experts = None
  if 'routed_experts' in fields:
    payload = fields['routed_experts']
    routed_experts = routes.decode_routes(payload, len(ids), limits.routes, route_layers)
    if 'routed_experts_mask' in fields:
      routed_experts[_mask(fields, 'routed_experts_mask', len(ids)) == 0] = batch.ROUTE_LIVE
  advantages, logprobs = (_finite(fields, name, counted) for name in ('advantages', 'logprobs'))
  return records.Example(ids, loss_mask, advantages, logprobs, routed_experts)


def extras(
  fields: Mapping[str, Any], names: Sequence[str], tokenized: records.Example | None
) -> dict[str, np.ndarray]:
  """The fields that a task declares. Only a `tokenized` record can have a value for each token."""
  found = {}
  for name, key in zip(names, map(records.field_key, names), strict=True):
    if key not in fields:
      raise records.BrokenRecordError(
        f'the record has no value for {name!r}, which the task needs.'
      )
    is_list = isinstance(fields[key], list | tuple) or np.ndim(fields[key]) > 0
    if is_list and tokenized:
      found[name] = cast(
        np.ndarray, _finite(fields, key, _targets(tokenized.input_ids, tokenized.loss_mask))
      )
    elif is_list:
      raise records.BrokenRecordError(f'{name} must be one number, in a record without input_ids.')
    else:
      found[name] = np.asarray(_number(name, fields[key]), np.float32)
  return found


def _number(name: str, value: Any) -> float:
  with contextlib.suppress(TypeError, ValueError, OverflowError):
    if abs(number := float(value)) <= float(np.finfo(np.float32).max):
      return number
  raise records.BrokenRecordError(f'{name} must be a finite number, not {value!r:.40}.')


def _targets(ids: np.ndarray, loss_mask: np.ndarray | None) -> np.ndarray:
  counted = np.ones(len(ids), bool) if loss_mask is None else loss_mask > 0
  counted[:1] = False
  return counted


def _is_given(value: Any) -> bool:
  return bool(value) if isinstance(value, str) else value is not None


def _holds_words(value: Any) -> bool:
  if isinstance(value, str):
    return not _NOT_WORDS.fullmatch(value)
  return isinstance(value, bytes) or _kind_of(value) == 'messages'


def _kind_of(value: Any) -> str:
  if not isinstance(value, list) or not value:
    return 'text'
  return 'messages' if isinstance(value[0], Mapping) and 'role' in value[0] else 'input_ids'


def _check_named_once(key: str, record: Mapping[str, Any]) -> None:
  names = [n for n, item in record.items() if records.field_key(n) == key and item is not None]
  if len(names) > 1:
    raise records.BrokenRecordError(f'the fields {names} have the same name. Rename all but one.')


def _token_ids(value: Any, vocab_size: int) -> np.ndarray:
  try:
    ids = np.asarray(value)
  except ValueError:
    ids = np.asarray(None)
  is_whole = ids.dtype.kind in 'iu' or (ids.dtype.kind == 'f' and (np.modf(ids)[0] == 0).all())
  if ids.ndim != 1 or not is_whole:
    raise records.BrokenRecordError(f'input_ids must be a list of integers, not {value!r:.60}.')
  for extreme in (ids.max(), ids.min()) if ids.size else ():
    if not 0 <= extreme < vocab_size:
      raise records.BrokenRecordError(
        f'token id {extreme} is outside the vocabulary of {vocab_size} (VOCAB_SIZE). Expected 0 '
        f'to {vocab_size - 1}.'
      )
  return ids.astype(np.int32)


def _per_token(fields: Mapping[str, Any], name: str, length: int) -> np.ndarray:
  """[length] float64, with NaN for null."""
  try:
    values = np.asarray(fields[name], np.float64)
  except (TypeError, ValueError, OverflowError):
    raise records.BrokenRecordError(f'{name} must be a list of numbers.') from None
  if values.shape != (length,):
    raise records.BrokenRecordError(
      f'{name} has shape {list(values.shape)}, but [{length}] was expected: one value per token.'
    )
  return values


def _mask(fields: Mapping[str, Any], name: str, length: int) -> np.ndarray:
  mask = _per_token(fields, name, length)
  wrong = mask[(mask != 0) & (mask != 1)]
  if wrong.size:
    raise records.BrokenRecordError(f'{name} must hold only 0 and 1, not {wrong[0]:g}.')
  return mask.astype(np.float32)


def _loss_mask(fields: Mapping[str, Any], ids: np.ndarray) -> np.ndarray | None:
  if 'loss_mask' in fields:
    return _mask(fields, 'loss_mask', len(ids))
  if not isinstance(fields.get('labels'), list | np.ndarray):
    return None
  labels = _per_token(fields, 'labels', len(ids))
  counted = labels != _IGNORED_LABEL
  if (labels != ids)[counted].any():
    raise records.BrokenRecordError(
      f'labels must repeat input_ids, with {_IGNORED_LABEL} for the tokens that have no loss.'
    )
  return counted.astype(np.float32)


def _finite(fields: Mapping[str, Any], name: str, counted: np.ndarray) -> np.ndarray | None:
  """Engines write null for the tokens that they did not sample. Those become 0."""
  if name not in fields:
    return None
  values = _per_token(fields, name, len(counted))
  finite = np.abs(values) <= np.finfo(np.float32).max
  if not finite[counted].all():
    token = np.flatnonzero(counted & ~finite)[0]
    raise records.BrokenRecordError(f'{name}[{token}] is not a finite number.')
  return np.where(finite, values, 0).astype(np.float32)
