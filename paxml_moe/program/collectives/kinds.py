"""Each kind of collective, with what it must deliver as a formula that needs no communication.

The formulas are for one device. They work in NumPy, and inside a `shard_map` over the whole mesh.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from paxml_moe.expert_parallel import all_to_all

# Values are whole numbers below twice this prime, so float32 sums over 16,384 devices are exact.
_PRIME = 509


@dataclasses.dataclass(frozen=True)
class Group:
  """One device's group along some mesh axes, and the test data that each member holds.

  A value is the sum of a term for its device and a term for its place, so a result is wrong if it
  comes from another device, another group or another row.

  Attributes:
    chunk: The rows for each peer. A full buffer is [size * chunk, width].
    device: This device's index in the flattened mesh. If it is an `int`, the data is in NumPy.
  """

  mesh: jax.sharding.AbstractMesh
  axes: tuple[str, ...]
  chunk: int
  width: int
  device: Any = 0

  @property
  def xp(self) -> Any:
    return np if isinstance(self.device, int) else jnp

  @property
  def size(self) -> int:
    return math.prod(self.mesh.shape[axis] for axis in self.axes)

  @property
  def me(self) -> Any:
    """This device's rank in the group."""
    rank = 0
    for axis in self.axes:
      rank = rank * self.mesh.shape[axis] + self._coordinate(axis)
    return rank

  @property
  def rows(self) -> Array:
    return self.xp.arange(self.size * self.chunk)

  def values(self, member: Any, rows: Array) -> Array:
    """What `member`, a rank or one for each row, holds in these rows: [rows, width]."""
    return self._device_terms()[member][..., None] + self._place_terms(rows)

  def total(self, rows: Array) -> Array:
    """The sum of all members' values."""
    return self._device_terms().sum() + self.size * self._place_terms(rows)

  def _coordinate(self, axis: str) -> Any:
    stride = math.prod(self.mesh.axis_sizes[self.mesh.axis_names.index(axis) + 1 :])
    return self.device // stride % self.mesh.shape[axis]

  def _device_terms(self) -> Array:
    first = tuple(slice(None) if axis in self.axes else 0 for axis in self.mesh.axis_names)
    offsets = self.xp.asarray(
      np.arange(self.mesh.size).reshape(self.mesh.axis_sizes)[first].ravel()
    )
    return (1 + (self.device - offsets[self.me] + offsets) % _PRIME).astype(np.float32)

  def _place_terms(self, rows: Array) -> Array:
    return ((131 * rows[:, None] + self.xp.arange(self.width)) % _PRIME).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Kind:
  """A kind of collective.

  Attributes:
    run: Exchanges a device's input, inside the `shard_map`.
    expected: The result on this device.
    takes_chunk: Whether the input is one chunk, and not a full buffer.
    laps: How many times a ring algorithm passes the buffer around. 0 if it goes straight to peers.
  """

  name: str
  run: Callable[[Group, Array], Array]
  expected: Callable[[Group], Array]
  takes_chunk: bool = False
  laps: int = 0

  def input(self, group: Group) -> Array:
    return group.values(group.me, group.rows[: group.chunk if self.takes_chunk else None])

  def shares_sent(self, size: int, nodes: int) -> tuple[float, float]:
    """How much of a full buffer each of `size` devices sends: in all, and to other nodes."""
    if self is PERMUTE:
      return 1, nodes > 1
    if self.laps:  # Data crosses to another node once, and that node's devices share the work.
      return self.laps * (size - 1) / size, self.laps * (nodes - 1) / size
    return (size - 1) / size, (nodes - 1) / nodes


def _gathered(group: Group) -> Array:
  return group.values(*divmod(group.rows, group.chunk))


def _permute(group: Group, x: Array) -> Array:
  pairs = [(rank, (rank + 1) % group.size) for rank in range(group.size)]
  return jax.lax.ppermute(x, group.axes, pairs)


def _swapped(group: Group) -> Array:
  senders, rows = divmod(group.rows, group.chunk)
  return group.values(senders, group.me * group.chunk + rows)


def _run_sizes(group: Group, sender: Any, receiver: Any) -> Array:
  """Runs are uneven, and one is empty. Those that use a link are nearly full, to time it."""
  return (sender + receiver > 0) * (group.chunk - (sender + 2 * receiver) % 3)


def _send_ragged(group: Group, x: Array) -> Array:
  senders, receivers = np.indices((group.size, group.size))
  sizes = _run_sizes(group, senders, receivers)
  runs = all_to_all.Runs(*map(jnp.asarray, (sizes, receivers * group.chunk, senders * group.chunk)))
  return all_to_all.exchange((len(x), len(x)), x, runs)


def _swapped_ragged(group: Group) -> Array:
  senders, rows = divmod(group.rows, group.chunk)
  return (rows < _run_sizes(group, senders, group.me))[:, None] * _swapped(group)


ALL_GATHER = Kind(
  'all-gather',
  lambda group, x: jax.lax.all_gather(x, group.axes, tiled=True),
  _gathered,
  takes_chunk=True,
  laps=1,
)
REDUCE_SCATTER = Kind(
  'reduce-scatter',
  lambda group, x: jax.lax.psum_scatter(x, group.axes, tiled=True),
  lambda group: group.total(group.me * group.chunk + group.rows[: group.chunk]),
  laps=1,
)
ALL_REDUCE = Kind(
  'all-reduce',
  lambda group, x: jax.lax.psum(x, group.axes),
  lambda group: group.total(group.rows),
  laps=2,
)
PERMUTE = Kind(
  'permute', _permute, lambda group: group.values((group.me - 1) % group.size, group.rows)
)
ALL_TO_ALL = Kind(
  'all-to-all', lambda group, x: jax.lax.all_to_all(x, group.axes, 0, 0, tiled=True), _swapped
)
# The dispatch's own exchange, which is over the expert axis.
RAGGED_ALL_TO_ALL = Kind('ragged all-to-all', _send_ragged, _swapped_ragged)
