"""Ring attention: a sequence is sharded over C devices, none of which holds all its keys.

With a sliding window, a device just fetches the keys that precede its own. Otherwise the keys pass
round a ring. To balance the causal work, the sequence is cut into 2C chunks, and device i takes
chunks i and 2C - 1 - i (the zigzag layout). At each hop, every device then has exactly two pairs of
a query chunk and an earlier key chunk to compute.

All functions are for use inside `per_shard`, on arrays [B, T, ...].
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from paxml_moe import sharding

UNMASKED_SCOPE = 'every_pair'  # Tells the HLO FLOP counter that a kernel has no causal mask.
_TILE = 512  # The number of fetched keys is rounded up to this, to fill the kernels' tiles.
_add = functools.partial(jax.tree.map, jnp.add)


class KeyValues(NamedTuple):
  key: Array  # [B, S, K, H]
  value: Array  # [B, S, K, V]
  groups: Array  # [B, S]


class Inputs(NamedTuple):
  """What a `Kernel` takes: one device's queries, and the keys that they may see."""

  query: Array  # [B, T, N, H]
  groups: Array  # [B, T]
  keys: KeyValues
  first_query: Any = 0  # The index of query 0 among the keys.
  window: int | None = None

  @property
  def causal(self) -> bool:
    """Whether a causal mask is needed. It is not if all the keys precede all the queries."""
    return self.first_query < self.keys.key.shape[1]


class Softmax(NamedTuple):
  """The result of attention over a subset of the keys, which `merge` can combine with others."""

  output: Array  # [B, T, N, V]
  normalizer: Array  # [B, T, N] float32: the log-sum-exp. Very low if a query sees no key.

  def delta(self, grad: Array) -> Array:
    """Flash attention's delta, [B, T, N] float32: the dot product of the output and `grad`."""
    return (grad.astype(jnp.float32) * self.output).sum(-1)


class Kernel(Protocol):
  """An implementation of attention on one device.

  Ring attention calls it on parts, each of which has equally many queries and keys. The keys of a
  part are either the queries' own tokens, or all precede the queries.
  """

  @property
  def max_autodiff_length(self) -> int:
    """A ring over at most this many tokens uses no custom VJP, and so has a forward mode."""
    return 0

  def attend(self, inputs: Inputs, sinks: Array | None) -> Array:
    """The differentiable output [B, T, N, V], if `inputs` has every key that its queries see."""

  def attend_part(self, part: Inputs) -> Softmax:
    """Attention over the part's keys alone."""

  def part_gradients(self, part: Inputs, final: Softmax, grad: Array) -> tuple[Array, ...]:
    """The part's terms of the query, key and value gradients. `final` covers all keys and sinks."""


def attend(
  kernel: Kernel, length: int, query: Array, keys: KeyValues, sinks: Array | None
) -> Array:
  """Causal self-attention over a sequence of `length`, from this device's shard. T is even."""
  run = _output if length <= kernel.max_autodiff_length else _attend
  query, keys = jax.tree.map(_to_zigzag, (query, keys))
  return _from_zigzag(run(kernel, query, keys, sinks))


def peaks(of_part: Callable[[Inputs], Array], query: Array, keys: KeyValues) -> Array:
  """Each query's maximum of `of_part` over all the parts of the ring."""
  return _from_zigzag(_over_parts(of_part, jnp.maximum, *jax.tree.map(_to_zigzag, (query, keys))))


def with_window(keys: KeyValues, window: int) -> KeyValues:
  """Prepends the other devices' keys that are within `window` of this device's first query.

  Positions before the start of the sequence get the group -1.
  """
  length, count = keys.groups.shape[1], sharding.num_shards('length')
  unit = math.gcd(length, _TILE)
  wanted = min(-(-(window - 1) // unit) * unit, (count - 1) * length)
  # Send the segment ids plus 1, so that the zeros that a device receives when it has no sender
  # decode to -1, which no query attends to.
  shards = [keys := keys._replace(groups=keys.groups + 1)]
  for distance, held in enumerate(range(0, wanted, length), 1):
    tail = jax.tree.map(lambda x, size=wanted - held: x[:, -size:], keys)
    shards.insert(0, _send(tail, [(at, at + distance) for at in range(count - distance)]))
  keys = jax.tree.map(lambda *each: jnp.concatenate(each, 1), *shards)
  return keys._replace(groups=keys.groups - 1)


def merge(left: Softmax, right: Softmax) -> Softmax:
  """Combines the attention over two sets of keys by their log-sum-exps, in float32."""
  total = jnp.logaddexp(left.normalizer, right.normalizer)
  first, second = (x.output * jnp.exp(x.normalizer - total)[..., None] for x in (left, right))
  return Softmax(first + second, total)


def finish(final: Softmax, sinks: Array | None, dtype: Any) -> Softmax:
  """Adds any attention sinks [N] to the softmax's normalizer, and casts the output to `dtype`."""
  if sinks is not None:
    final = merge(final, Softmax(jnp.zeros(()), sinks))
  return final._replace(output=final.output.astype(dtype))


def sink_gradient(sinks: Array | None, final: Softmax, grad: Array) -> Array | None:
  """The sinks' gradient [N], from the result of `finish` and its output's gradient."""
  if sinks is None:
    return None
  return -(jnp.exp(sinks - final.normalizer) * final.delta(grad)).sum((0, 1))


def _output(kernel: Kernel, query: Array, keys: KeyValues, sinks: Array | None) -> Array:
  return _forward(kernel, query, keys, sinks)[0]


def _forward(
  kernel: Kernel, query: Array, keys: KeyValues, sinks: Array | None
) -> tuple[Array, Any]:
  def in_float32(part: Inputs) -> Softmax:
    return jax.tree.map(lambda x: x.astype(jnp.float32), kernel.attend_part(part))

  final = finish(_over_parts(in_float32, merge, query, keys), sinks, keys.value.dtype)
  final = checkpoint_name(final, 'attention_context')
  return final.output, (query, keys, sinks, final)


def _backward(kernel: Kernel, saved: Any, grad: Array) -> tuple[Array, KeyValues, Array | None]:
  query, keys, sinks, final = saved

  # The keys' gradients follow the keys round the ring one hop behind, so that sending them overlaps
  # the next hop's work.
  def visit(carry: Any, hop: Array) -> tuple[Any, None]:
    (visiting, d_query, d_visiting), late = carry, _is_late(hop)
    part = _part(query, keys.groups, visiting, late)
    by_query, *by_keys = kernel.part_gradients(part, *_chunks((final, grad), 1, late))
    d_query = _merged_into(d_query, by_query, 1, late, _add)
    d_visiting = _merged_into(_pass_on(d_visiting), by_keys, 0, late, _add)
    return (_pass_on(visiting), d_query, d_visiting), None

  own = kernel.part_gradients(Inputs(query, keys.groups, keys), final, grad)
  d_query, *d_keys = (term.astype(jnp.float32) for term in own)
  (_, d_query, d_keys), _ = jax.lax.scan(visit, (_pass_on(keys), d_query, d_keys), _hops())
  d_key, d_value = _pass_on([d_keys[0].astype(keys.key.dtype), d_keys[1].astype(keys.value.dtype)])
  d_sinks = sink_gradient(sinks, final, grad)
  return d_query.astype(query.dtype), KeyValues(d_key, d_value, None), d_sinks  # type: ignore[arg-type]


_attend = jax.custom_vjp(_output, nondiff_argnums=(0,))
_attend.defvjp(_forward, _backward)


def _over_parts(
  of_part: Callable[..., Any], combine: Callable[[Any, Any], Any], query: Array, keys: KeyValues
) -> Any:
  def visit(carry: Any, hop: Array) -> tuple[Any, None]:
    (visiting, so_far), late = carry, _is_late(hop)
    found = of_part(_part(query, keys.groups, visiting, late))
    return (_pass_on(visiting), _merged_into(so_far, found, 1, late, combine)), None

  start = _pass_on(keys), of_part(Inputs(query, keys.groups, keys))
  return jax.lax.scan(visit, start, _hops())[0][1]


def _hops() -> Array:
  return jnp.arange(1, sharding.num_shards('length'))


def _is_late(hop: Array) -> Array:
  """1 if the keys that arrive at this hop come from a later device in the ring, and else 0.

  The second local query chunk always sees the first visiting key chunk. If the keys come from an
  earlier device, so does the first query chunk. If they come from a later one, the second query
  chunk also sees the second key chunk.
  """
  return (hop > sharding.shard_index('length')).astype(jnp.int32)


def _part(query: Array, groups: Array, visiting: KeyValues, late: Array) -> Inputs:
  """A hop's two pairs of a query chunk and an earlier key chunk, stacked along the batch axis."""
  query, groups = _chunks((query, groups), 1, late)
  return Inputs(query, groups, _chunks(visiting, 0, late), first_query=query.shape[1])


def _chunks(arrays: Any, first: int, second: Array) -> Any:
  """Stacks chunks `first` and `second` (each 0 or 1) of arrays [B, T, ...] as [2B, T / 2, ...]."""
  return jax.tree.map(lambda x: jnp.concatenate([_chunk(x, first), _chunk(x, second)]), arrays)


def _chunk(x: Array, index: Any) -> Array:
  return jax.lax.dynamic_slice_in_dim(x, index * (x.shape[1] // 2), x.shape[1] // 2, 1)


def _merged_into(
  arrays: Any, found: Any, first: int, second: Array, combine: Callable[[Any, Any], Any]
) -> Any:
  """Combines `found`, which is shaped as `_chunks` gives, into those chunks of `arrays`."""

  def put(index: Any, x: Array, chunk: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(x, chunk, index * chunk.shape[1], 1)

  for half, index in enumerate((first, second)):
    old = jax.tree.map(functools.partial(_chunk, index=index), arrays)
    new = jax.tree.map(lambda x, half=half: jnp.split(x, 2)[half], found)
    arrays = jax.tree.map(functools.partial(put, index), arrays, combine(old, new))
  return arrays


def _send(arrays: Any, pairs: list[tuple[int, int]]) -> Any:
  return jax.lax.ppermute(arrays, sharding.mesh_axes('length'), pairs)


def _pass_on(arrays: Any) -> Any:
  count = sharding.num_shards('length')
  return _send(arrays, [(at, (at + 1) % count) for at in range(count)])


def _owners(parity: int) -> list[tuple[int, int]]:
  """For each even or odd chunk: its device in sequence order, and in the zigzag layout."""
  count = 2 * sharding.num_shards('length')
  return [(chunk // 2, min(chunk, count - 1 - chunk)) for chunk in range(parity, count, 2)]


def _to_zigzag(x: Array) -> Array:
  """Exchanges this device's contiguous shard of the sequence for its two zigzag chunks."""
  even, odd = (_send(half, _owners(parity)) for parity, half in enumerate(jnp.split(x, 2, 1)))
  return jnp.concatenate(_swapped_on_odd_devices(even, odd), 1)


def _from_zigzag(x: Array) -> Array:
  """The inverse of `_to_zigzag`."""
  halves = enumerate(_swapped_on_odd_devices(*jnp.split(x, 2, 1)))
  back = (_send(half, [pair[::-1] for pair in _owners(parity)]) for parity, half in halves)
  return jnp.concatenate(list(back), 1)


def _swapped_on_odd_devices(left: Array, right: Array) -> tuple[Array, Array]:
  is_odd = sharding.shard_index('length') % 2 == 1
  return jnp.where(is_odd, right, left), jnp.where(is_odd, left, right)
