"""Checks the fields of a tokenized record."""

import contextlib
import difflib
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from paxml_moe.data import batch, records, routes

TRL_MASKS = ('completion_mask', 'assistant_masks')
_PER_TOKEN = (
  *('loss_mask', 'labels', *TRL_MASKS, 'attention_mask'),
  *('advantages', 'logprobs', 'routed_experts', 'routed_experts_mask', 'tempered_logprobs'),
)
_TEMPERATURE = 'sampling_temperature'
_BOUNDARIES = ('seq_lengths', 'position_ids', 'segment_ids')
BESIDE_INPUT_IDS = (*_PER_TOKEN, *_BOUNDARIES, _TEMPERATURE)
_IGNORED_LABEL = -100


def misspellings(keys: Collection[str]) -> list[str]:
  """Warnings about the fields of a tokenized record that nearly have a name with a meaning."""
  known = ['input_ids', *BESIDE_INPUT_IDS]
  return [
    f'the field {key!r} is ignored. Did you mean {match}?'
    for key in keys
    if key not in known
    for match in difflib.get_close_matches(key, set(known) - set(keys), n=1, cutoff=0.8)
  ]


def unpacked(fields: dict[str, Any]) -> list[dict[str, Any]]:
  """The fields of each document in a record, which may be a packed row."""
  if fields.keys().isdisjoint(_BOUNDARIES):
    return [fields]
  length = len(_token_ids(fields['input_ids'], np.iinfo(np.int32).max))
  first, *others = (_documents(fields, name, length) for name in _BOUNDARIES if name in fields)
  if any(other != first for other in others):
    given = ' and '.join(name for name in _BOUNDARIES if name in fields)
    raise records.BrokenRecordError(f'{given} put the boundaries of documents in different places.')
  rest = {name: value for name, value in fields.items() if name not in _BOUNDARIES}
  if first == [(0, length)]:
    return [rest]
  per_token = [name for name, value in rest.items() if isinstance(value, list | np.ndarray)]
  uneven = [name for name in per_token if len(rest[name]) != length]
  if uneven := uneven or [name for name in _PER_TOKEN if name in rest and name not in per_token]:
    raise records.BrokenRecordError(f'in a packed row, {uneven[0]} must list a value per token.')
  return [rest | {name: rest[name][start:end] for name in per_token} for start, end in first]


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
  routed_experts = None
  if 'routed_experts' in fields:
    payload = fields['routed_experts']
    routed_experts = routes.decode_routes(payload, len(ids), limits.routes, route_layers)
    if 'routed_experts_mask' in fields:
      routed_experts[_mask(fields, 'routed_experts_mask', len(ids)) == 0] = batch.ROUTE_LIVE
  elif 'routed_experts_mask' in fields:
    raise records.BrokenRecordError('routed_experts_mask means nothing without routed_experts.')
  rollout = _rollout_fields(fields, records.Example(ids, loss_mask).is_target())
  return records.Example(ids, loss_mask, routed_experts=routed_experts, **rollout)


def _rollout_fields(fields: Mapping[str, Any], counted: np.ndarray) -> dict[str, Any]:
  """Those of the advantages, log-probabilities and temperatures that a record has, each [T]."""
  both = (_TEMPERATURE, 'tempered_logprobs')
  if len(fields.keys() & both) == 1:
    raise records.BrokenRecordError(f'{" and ".join(both)} mean something only together.')
  if not isinstance(temperature := fields.get(_TEMPERATURE, []), list | np.ndarray):
    fields = {**fields, _TEMPERATURE: [_number(_TEMPERATURE, temperature)] * len(counted)}
  names = ('advantages', 'logprobs', *both)
  found = {name: _finite(fields, name, counted) for name in names if name in fields}
  if _TEMPERATURE in found and not (found[_TEMPERATURE][counted] > 0).all():
    raise records.BrokenRecordError(f'{_TEMPERATURE} must be above 0.')
  return found


def extras(fields: Mapping[str, Any], names: Sequence[str], content: Any) -> dict[str, np.ndarray]:
  """The task's `extra_fields`. They can have a value per token only if `content` is an Example."""
  found = {}
  for name, key in zip(names, map(records.field_key, names), strict=True):
    if key not in fields:
      raise records.BrokenRecordError(
        f'the record has no value for {name!r}, which the task needs.'
      )
    is_list = isinstance(fields[key], list | tuple) or np.ndim(fields[key]) > 0
    if is_list and isinstance(content, records.Example):
      found[name] = _finite(fields, key, content.is_target())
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


def _documents(fields: Mapping[str, Any], name: str, length: int) -> list[tuple[int, int]]:
  """The start and the end of each document, according to one of the `_BOUNDARIES`."""
  if name == 'seq_lengths':
    sizes = fields[name] if isinstance(fields[name], list | np.ndarray) else [fields[name]]
    sizes = _per_token({name: sizes}, name, len(sizes))
    if (sizes < 0).any() or (sizes % 1).any() or sizes.sum() != length:
      raise records.BrokenRecordError(f'seq_lengths must be counts that add up to {length}.')
    edges = np.unique([0, *sizes.cumsum()]).astype(int).tolist()
    return list(zip(edges, edges[1:], strict=False))
  values = _per_token(fields, name, length)
  steps = np.diff(values, prepend=np.nan)
  starts = np.flatnonzero(steps != (1 if name == 'position_ids' else 0))
  if name == 'position_ids' and (values[starts] != 0).any():
    raise records.BrokenRecordError('position_ids must count up from 0 in each document.')
  spans = zip(starts.tolist(), [*starts[1:].tolist(), length], strict=False)
  is_padded = name == 'segment_ids' and length and values[0] and not values[-1]
  return list(spans)[: -1 if is_padded else None]


def _token_ids(value: Any, vocab_size: int) -> np.ndarray:
  try:
    ids = np.asarray(value)
  except ValueError:
    ids = np.asarray(None)
  is_whole = ids.dtype.kind in 'iu' or (ids.dtype.kind == 'f' and (np.modf(ids)[0] == 0).all())
  if ids.ndim != 1 or not is_whole:
    raise records.BrokenRecordError(f'input_ids must be a list of integers, not {value!r:.60}.')
  for extreme in (int(np.maximum.reduce(ids)), int(np.minimum.reduce(ids))) if ids.size else ():
    if not 0 <= extreme < vocab_size:
      raise records.BrokenRecordError(
        f'token id {extreme} is outside the vocabulary of {vocab_size} (VOCAB_SIZE). Expected 0 '
        f'to {vocab_size - 1}.'
      )
  return ids.astype(np.int32)


def _per_token(fields: Mapping[str, Any], name: str, length: int) -> np.ndarray:
  """The field as [length] float64, with NaN for null."""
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
  """The product of the record's masks, as [T] float32. `labels` may stand in for `loss_mask`."""
  masks = [_mask(fields, name, len(ids)) for name in ('loss_mask', *TRL_MASKS) if name in fields]
  if 'loss_mask' not in fields and isinstance(fields.get('labels'), list | np.ndarray):
    labels = _per_token(fields, 'labels', len(ids))
    if ((labels != ids) & (labels != _IGNORED_LABEL)).any():
      raise records.BrokenRecordError(
        f'labels must repeat input_ids, with {_IGNORED_LABEL} for the tokens that have no loss.'
      )
    masks.append((labels == ids).astype(np.float32))
  return functools.reduce(np.multiply, masks) if masks else None


def _finite(fields: Mapping[str, Any], name: str, counted: np.ndarray) -> np.ndarray:
  """The field as [T] float32, which must be finite where `counted`. Elsewhere null becomes 0."""
  values = _per_token(fields, name, len(counted))
  finite = np.abs(values) <= np.finfo(np.float32).max
  if not finite[counted].all():
    token = np.flatnonzero(counted & ~finite)[0]
    raise records.BrokenRecordError(f'{name}[{token}] is not a finite number.')
  return np.where(finite, values, 0).astype(np.float32)
