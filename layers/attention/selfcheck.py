"""Checks this host's attention kernel against the plain formula, and times it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe.context import Context
from paxml_moe.kernels.selfcheck import Check
from paxml_moe.layers.attention.dot_product import DotProductAttention


def plain_attention(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  ctx: Context,
  window: int | None = None,
  chunk_size: int | None = None,
) -> jax.Array:
  """`DotProductAttention` with the whole [B, N, T, T] array of logits."""

  def equal(numbers: jax.Array) -> jax.Array:
    return numbers[:, :, None] == numbers[:, None, :]

  distance = ctx.positions[:, :, None] - ctx.positions[:, None, :]
  visible = equal(ctx.segment_ids) & (distance >= 0) & (distance < (window or np.inf))
  if chunk_size:
    visible &= equal(ctx.positions // chunk_size)
  key, value = (x.repeat(query.shape[2] // key.shape[2], 2) for x in (key, value))
  logits = jnp.einsum('btnh,bsnh->bnts', query, key, precision='highest') / query.shape[-1] ** 0.5
  weights = jax.nn.softmax(jnp.where(visible[:, None], logits, -jnp.inf))
  return jnp.einsum('bnts,bsnh->btnh', weights, value, precision='highest')


def run() -> list[dict[str, Any]]:
  on_cpu = jax.default_backend() == 'cpu'
  length, dtype, tolerance = (384, 'float32', 1e-5) if on_cpu else (2048, 'bfloat16', 2e-2)
  places = np.arange(length, dtype=np.int32)[None]
  second = length // 3 + 5  # Where the second document starts, inside a tile.
  ctx = Context(places, 1 + (places >= second), np.where(places < second, places, places - second))  # type: ignore[arg-type]
  rng = np.random.default_rng(0)
  arrays = tuple(rng.normal(size=(1, length, heads, 128)).astype(dtype) for heads in (4, 2, 2))

  def with_gradients(attend: Callable[..., Any], *arrays: jax.Array) -> Any:
    y, pull_back = jax.vjp(lambda *x: attend(*x, ctx), *arrays)
    return y, *pull_back(arrays[0])

  masks: dict[str, dict[str, Any]] = {
    'global': {},
    'windowed': {'window': length // 4},
    'chunked': {'chunk_size': length // 4},
  }
  results = []
  for name, mask in masks.items():
    plain = functools.partial(with_gradients, functools.partial(plain_attention, **mask))
    expected = jax.device_get(jax.jit(plain)(*(x.astype(np.float32) for x in arrays)))
    ours = functools.partial(
      with_gradients, functools.partial(DotProductAttention(**mask).apply, {})
    )
    results.append(Check(f'attention, {name}', ours, arrays, expected, tolerance).run())
  return results
