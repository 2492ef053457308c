"""The attention kernel for a back end.

Each takes `attend`'s five arrays and its `sinks` as one device has them, and `first_query`, the
place of its first query among the keys.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.kernels.attention import flash
from paxml_moe.kernels.attention.blocked import blocked_attention
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.paths import Path, Use

_SMALL_BLOCK, _PLAIN_BLOCK = 128, 512
_TRIAL_LENGTH = 1024  # Of a device's queries. It spans several tiles of every kernel.
_path = functools.partial(Path, 'attention')


@dataclasses.dataclass(frozen=True)
class AttentionUse(Use):
  dtype: str
  heads_per_key: int
  head_dims: int
  value_dims: int
  window: int | None
  block_size: int | None
  decoding: bool = False
  has_sinks: bool = False

  def path(self, target: Backend) -> Path:
    path = self._path(target)
    return dataclasses.replace(path, name=f'{path.name}, with sinks') if self.has_sinks else path

  def _path(self, target: Backend) -> Path:
    if 'attention' in target.plain:
      return self._plain()
    if target.name == 'gpu':
      return self._on_gpu(target)
    if target.name == 'cpu' or self.decoding:
      return _path('a loop over live tiles', self._blocked(_SMALL_BLOCK, fixed_loops=False))
    code = functools.partial(_splash, window=self.window, block_size=self.block_size, target=target)
    return _path('splash kernel', code, is_tuned=True, notes=('decoding is plain JAX',))

  def trial(self, target: Backend) -> tuple[Callable[..., Any], list[tuple[int, ...]]]:
    """Two rows of three documents, whose edges lie inside tiles."""
    # A TPU finds its piece of a split row from the mesh, so it is tried on whole rows.
    first = _TRIAL_LENGTH * (target.name == 'gpu' and sharding.num_shards('length') > 1)
    length = first + _TRIAL_LENGTH
    edges = np.array([[0.1, 0.7], [0.55, 0.97]]) * length
    groups = np.asarray(1 + np.sum(np.arange(length) > edges[..., None], axis=1), np.int32)
    window = self.window and min(self.window, _TRIAL_LENGTH // 3)

    def job(code: Callable[..., jax.Array], *arrays: jax.Array) -> Any:
      query, key, value, grad = (x.astype(self.dtype) for x in arrays[:4])
      where = {'query_groups': groups[:, first:], 'key_groups': groups, 'window': window}

      def attend(inputs: tuple[jax.Array, ...], sinks: jax.Array | None) -> jax.Array:
        return code(*inputs, **where, first_query=jnp.int32(first), sinks=sinks)

      sinks = 4 + arrays[4] if self.has_sinks else None  # As heavy as some hundred keys.
      mixed, pullback = jax.vjp(attend, (query * self.head_dims**-0.5, key, value), sinks)
      return mixed, pullback(grad)

    queries, keys = (2, _TRIAL_LENGTH, 2 * self.heads_per_key), (2, length, 2)
    widths = (self.head_dims, self.head_dims, self.value_dims, self.value_dims)
    shapes = [(*x, width) for x, width in zip((queries, keys, keys, queries), widths, strict=True)]
    return job, [*shapes, *[queries[2:]] * self.has_sinks]

  def _on_gpu(self, target: Backend) -> Path:
    widest = max(self.head_dims, self.value_dims)
    obstacle = flash.obstacle(target.device_kind, self.dtype, widest)
    if obstacle or self.decoding:
      return self._plain(obstacle)
    notes = ['decoding is plain JAX']
    if sharding.num_shards('length') > 1:
      notes.append('on a split row its gradient visits every key')
    if self.block_size is not None:
      notes.append(f'it picks its own tiles, so block_size={self.block_size} is for decoding only')
    code = functools.partial(
      flash.flash_attention, window=self.window, device_kind=target.device_kind
    )
    return _path("tokamax's flash attention", code, is_tuned=True, notes=tuple(notes))

  def _plain(self, obstacle: str | None = None) -> Path:
    return _path('plain tiles', self._blocked(_PLAIN_BLOCK, fixed_loops=True), obstacle=obstacle)

  def _blocked(self, default_block: int, fixed_loops: bool) -> Callable[..., jax.Array]:
    block = self.block_size or default_block
    return functools.partial(
      blocked_attention, window=self.window, block_size=block, fixed_loops=fixed_loops
    )


def _splash(*args: Any, first_query: jax.Array, **options: Any) -> jax.Array:
  from paxml_moe.kernels.attention.splash import splash_attention  # Pallas is slow to import.

  return splash_attention(*args, **options)
