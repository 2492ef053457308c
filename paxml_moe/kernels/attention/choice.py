"""The attention kernel for a back end."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.kernels.attention import flash, ring
from paxml_moe.kernels.attention.blocked import blocked_attention, blocked_parts
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.paths import Case, Path, Use

_SMALL_BLOCK, _PLAIN_BLOCK = 128, 512
_TRIAL_LENGTH = 1024  # Of a device's queries. It spans several tiles of every kernel.
_path = functools.partial(Path, 'attention')


class Kernel(NamedTuple):
  """For one device's arrays.

  Attributes:
    attend: Takes `attend`'s five arrays and its `sinks`, and `first_query`, the place of the first
      query among the keys.
    parts: For a row whose keys go round a ring.
  """

  attend: Callable[..., jax.Array]
  parts: ring.Parts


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
  is_windowed: bool = False  # Whether the window is shorter than the row.

  def path(self, target: Backend) -> Path:
    path = self._path(target)
    notes = ('with sinks',) * self.has_sinks + path.notes
    if self._goes_round:
      notes += ('keys go round a ring, and every device has the same work',)
    elif sharding.num_shards('length') > 1:
      notes += (f'each device also holds the keys of the {self.window} tokens before its own',)
    return dataclasses.replace(path, notes=notes)

  @property
  def _goes_round(self) -> bool:
    return sharding.num_shards('length') > 1 and not self.is_windowed

  def _path(self, target: Backend) -> Path:
    if 'attention' in target.plain:
      return self._plain()
    if target.failed & {'splash kernel', "tokamax's flash attention"}:
      return self._plain('the tuned kernel failed its check')
    if target.name == 'gpu':
      return self._on_gpu(target)
    if target.name == 'cpu' or self.decoding:
      return _path('a loop over live tiles', self._blocked(_SMALL_BLOCK, fixed_loops=False))
    attend, part, gradients = (
      functools.partial(_splash, name, block_size=self.block_size, target=target)
      for name in ('splash_attention', 'attend_part', 'part_gradients')
    )
    code = Kernel(functools.partial(attend, window=self.window), ring.Parts(part, gradients))
    return _path('splash kernel', code, is_tuned=True, notes=('decoding is plain JAX',))

  def case(self, target: Backend) -> Case:
    """Two rows of three documents, whose edges lie inside tiles."""
    first, goes_round = _TRIAL_LENGTH * (sharding.num_shards('length') > 1), self._goes_round
    length = first + _TRIAL_LENGTH
    edges = np.array([[0.1, 0.7], [0.55, 0.97]]) * length
    groups: Any = np.asarray(1 + np.sum(np.arange(length) > edges[..., None], axis=1), np.int32)
    window = self.window and min(self.window, _TRIAL_LENGTH // 3)

    def job(code: Kernel, *arrays: jax.Array) -> Any:
      query, key, value, grad = arrays[:4]
      where = {'query_groups': groups[:, first:], 'key_groups': groups, 'window': window}

      def attend(inputs: tuple[jax.Array, ...], sinks: jax.Array | None) -> jax.Array:
        return code.attend(*inputs, **where, first_query=first, sinks=sinks)

      query *= self.head_dims**-0.5
      sinks = 4 + arrays[4] if self.has_sinks else None  # As heavy as some hundred keys.
      if goes_round:
        return _in_two_parts(code.parts, query, ring.Keys(key, value, groups), sinks, grad)
      mixed, pullback = jax.vjp(attend, (query, key, value), sinks)
      return mixed, pullback(grad)

    queries, keys = (2, _TRIAL_LENGTH, 2 * self.heads_per_key), (2, length, 2)
    widths = (self.head_dims, self.head_dims, self.value_dims, self.value_dims)
    shapes = [(*x, width) for x, width in zip((queries, keys, keys, queries), widths, strict=True)]

    def draw(random: np.random.Generator) -> list[np.ndarray]:
      arrays = [random.standard_normal(shape).astype(self.dtype) for shape in shapes]
      return arrays + [random.standard_normal(queries[2:], np.float32)] * self.has_sinks

    op, formula = (functools.partial(job, path.code) for path in (self.path(target), self._plain()))
    return Case(op, formula, draw, self.dtype)

  def _on_gpu(self, target: Backend) -> Path:
    widest = max(self.head_dims, self.value_dims)
    obstacle = flash.obstacle(target.device_kind, self.dtype, widest)
    if obstacle or self.decoding:
      return self._plain(obstacle)
    notes = ['decoding is plain JAX']
    if self.block_size is not None:
      notes.append(f'it picks its own tiles, so block_size={self.block_size} is for decoding only')
    kind = target.device_kind
    attend = functools.partial(flash.flash_attention, window=self.window, device_kind=kind)
    code = Kernel(attend, flash.flash_parts(kind))
    return _path("tokamax's flash attention", code, is_tuned=True, notes=tuple(notes))

  def _plain(self, obstacle: str | None = None) -> Path:
    return _path('plain tiles', self._blocked(_PLAIN_BLOCK, fixed_loops=True), obstacle=obstacle)

  def _blocked(self, default_block: int, fixed_loops: bool) -> Kernel:
    tiles: Any = {'block_size': self.block_size or default_block, 'fixed_loops': fixed_loops}
    attend = functools.partial(blocked_attention, window=self.window, **tiles)
    return Kernel(attend, blocked_parts(**tiles))


def _splash(name: str, *args: Any, **options: Any) -> Any:
  from paxml_moe.kernels.attention import splash  # Pallas is slow to import.

  return getattr(splash, name)(*args, **options)


def _in_two_parts(
  parts: ring.Parts, query: jax.Array, keys: ring.Keys, sinks: jax.Array | None, grad: jax.Array
) -> Any:
  """A ring's work on one device, for queries that have the second half of the keys."""
  before, own = (jax.tree.map(lambda x, at=at: jnp.split(x, 2, 1)[at], keys) for at in (0, 1))
  calls = [(query, own.groups, own, True), (query, own.groups, before, False)]
  whole = ring.finish(ring.merge(*(parts.attend(*call) for call in calls)), sinks, query.dtype)
  return whole.mixed, [parts.gradients(*call, whole, grad) for call in calls]
