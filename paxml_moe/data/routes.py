"""Decodes and checks the expert choices that inference engines record."""

import base64
import io
import math
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, records

_NPY_MAGIC = b'\x93NUMPY'
_DENSE_MODEL = (
  'routes were given, but only an MoE model can replay them. A dense model cannot, and a tokenized '
  'folder does not keep them.'
)
UNCAPTURED = (
  'holds routes whose expert ids are all zero, which an engine leaves where it captured none. '
  f'Capture them again, or give those tokens rows of {batch.ROUTE_LIVE}, which the router fills.'
)
_TOO_MANY_FOR_CHANCE = 64  # In top-1 routing, this many ids, all 0, mean none were recorded.


def decode_routes(
  payload: Any, num_tokens: int, shape: batch.RouteShape | None, layers: str | None = None
) -> np.ndarray:
  """The routes of one example as [T, M, K] int32.

  Args:
    payload: [T or T-1, L or M, K] ids: nested lists, a .npy file or flat int32, the last two as
      bytes or in base64.
    num_tokens: T. With T-1 rows, the router chooses the last token's experts.
    shape: What the model needs.
    layers: 'all' or 'moe': which layers a flat payload holds if it fits both.
  """
  if shape is None:
    raise errors.UserError(_DENSE_MODEL)
  ids = _as_array(payload)
  num_moe_layers = len(shape.moe_layers)
  accepted = {
    (rows, depth, shape.top_k)
    for rows in (num_tokens, num_tokens - 1)
    for depth in (shape.num_layers, num_moe_layers)
  }
  fitting = [s for s in accepted if s == ids.shape or (math.prod(s),) == ids.shape]
  if len(fitting) > 1 and ids.size:
    if layers is None:
      raise errors.UserError(
        f'the flat routed_experts of {ids.size} ids fits both {list(min(fitting))} and '
        f"{list(max(fitting))}. Say which is meant: set ROUTE_LAYERS to 'all' if it holds all "
        f"{shape.num_layers} layers, or to 'moe' if it holds only the {num_moe_layers} MoE layers."
      )
    fitting.sort(key=lambda s: s[1], reverse=layers == 'all')
  if not fitting:
    raise records.BrokenRecordError(
      f'routed_experts has shape {list(ids.shape)}, but {num_tokens} tokens need '
      f'{" or ".join(str(list(s)) for s in sorted(accepted, reverse=True))}: T or T-1 rows, all '
      'layers or the MoE layers, and top-K ids.'
    )
  ids = ids.reshape(fitting[0])
  if ids.shape[1] != num_moe_layers:
    ids = ids[:, list(shape.moe_layers)]
  _check_ids('routed_experts', ids, shape)
  routes = np.full((num_tokens, num_moe_layers, shape.top_k), batch.ROUTE_LIVE, np.int32)
  routes[: len(ids)] = ids
  # Inference engines leave the last token's expert ids as zeros.
  if shape.top_k > 1 and not routes[-1:].any():
    routes[-1:] = batch.ROUTE_LIVE
  return routes


def check_routes(
  routes: np.ndarray, shape: batch.RouteShape | None, real_tokens: np.ndarray
) -> np.ndarray:
  """Checks [B, T, M, K] routes for the tokens that `real_tokens` [B, T] marks; returns int32."""
  name = records.ROUTES_FIELD
  if shape is None:
    raise errors.UserError(f'{name}: {_DENSE_MODEL}')
  expected = [*real_tokens.shape, len(shape.moe_layers), shape.top_k]
  if list(routes.shape) != expected:
    raise errors.UserError(
      f'{name} has shape {list(routes.shape)}, but {expected} was expected: rows, tokens, MoE '
      'layers and top-K ids.'
    )
  _check_ids(name, routes, shape)
  if looks_uncaptured(routes[real_tokens.astype(bool)]):
    raise errors.UserError(f'{name} {UNCAPTURED}')
  return routes.astype(np.int32)


def looks_uncaptured(routes: np.ndarray) -> bool:
  """Whether one of the routes [..., K] is an engine's zeroed buffer; no top-K repeats an id."""
  if routes.shape[-1] > 1:
    return not routes.any(axis=-1).all()
  return (routes == 0).sum() >= _TOO_MANY_FOR_CHANCE and not (routes > 0).any()


def _check_ids(name: str, ids: np.ndarray, shape: batch.RouteShape) -> None:
  if not ids.size:
    return
  if ids.dtype.kind not in 'iu':
    raise records.BrokenRecordError(f'{name} must hold integers, not {ids.dtype.name}.')
  for extreme in (int(ids.max()), int(ids.min())):
    if not batch.ROUTE_LIVE <= extreme < shape.num_experts:
      raise records.BrokenRecordError(
        f'{name} holds expert id {extreme}, out of range for {shape.num_experts} experts. '
        f'Expected 0 to {shape.num_experts - 1}, {batch.NO_EXPERT} for no weight, or a row of '
        f'{batch.ROUTE_LIVE} to let the router choose.'
      )
  live = ids == batch.ROUTE_LIVE
  if live.any() and (live.any(axis=-1) != live.all(axis=-1)).any():
    raise records.BrokenRecordError(
      f'{name} mixes {batch.ROUTE_LIVE} with other ids in one row. A whole row of '
      f'{batch.ROUTE_LIVE} lets the router choose; {batch.NO_EXPERT} gives one slot no weight.'
    )


def _as_array(payload: Any) -> np.ndarray:
  try:
    if isinstance(payload, str):
      payload = base64.b64decode(''.join(payload.split()), validate=True)
    if not isinstance(payload, bytes):
      return np.asarray(payload)
    if payload.startswith(_NPY_MAGIC):
      return np.load(io.BytesIO(payload))
    return np.frombuffer(payload, '<i4')
  except Exception as error:  # np.load raises many types of error for a damaged header.
    raise records.BrokenRecordError(
      'routed_experts is not a rectangular [tokens, layers, top-K] list of integers, base64 of a '
      f'.npy file, or base64 of flat int32 ({error}).'
    ) from None
