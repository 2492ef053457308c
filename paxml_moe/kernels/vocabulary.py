"""Embedding lookup and logits for a table [V, D], one slice of the vocabulary at a time.

Each slice is all-gathered, used and freed, and its gradient is reduce-scattered at once. So no
device holds the unsharded table, its gradient, or all the logits.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from paxml_moe import sharding
from paxml_moe.context import HIDDEN_AXES, TOKEN_AXES
from paxml_moe.errors import UserError, check_range
from paxml_moe.kernels import precision
from paxml_moe.kernels.segment_sum import gather_rows
from paxml_moe.sharding import Stored, ops
from paxml_moe.sharding.axes import as_spec, mesh_size
from paxml_moe.sharding.storage import map_weights, weight_split

_MAX_GATHERED_ENTRIES = 2**27
MAX_LOGITS = 2**25  # The default number of logits that are computed at once.
LANES = 128


def look_up(table: Stored, ids: jax.Array) -> jax.Array:
  """The embeddings [B, T, D] of token ids [B, T]."""

  def local(table: Stored, ids: jax.Array) -> jax.Array:
    width = table.shape[1] * mesh_size(table.fsdp_split[1])
    ids = local_ids(ids, table)

    def add_rows(found: jax.Array, rows: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
      index = jnp.where(ids >= start, ids - start, len(rows))
      return found + gather_rows(rows, index), None

    nothing = jnp.zeros((*ids.shape, width), table.value.dtype)
    max_rows = _MAX_GATHERED_ENTRIES // width if any(table.fsdp_split) else table.shape[0]
    found, _ = _scan_slices(add_rows, nothing, table, max_rows)
    return jax.lax.psum(found, sharding.mesh_axes('vocab'))

  return sharding.per_shard(local, (None, TOKEN_AXES), HIDDEN_AXES)(table, ids)


@struct.dataclass
class RowDeltas:
  """What is added to a few rows of a frozen table. No table-sized sum or gradient is ever made."""

  values: Stored  # [n, D]
  ids: tuple[int, ...] = struct.field(pytree_node=False)  # [n]

  def look_up(self, ids: jax.Array) -> jax.Array:
    """What is added to the embeddings [B, T, D] of token ids [B, T]."""

    def local(values: Stored, ids: jax.Array) -> jax.Array:
      matches = ids[..., None] == jnp.array(self.ids)
      index = jnp.where(matches.any(-1), matches.argmax(-1), len(self.ids))
      return gather_rows(values.gather(), index)

    return sharding.per_shard(local, (None, TOKEN_AXES), HIDDEN_AXES)(self.values, ids)


@struct.dataclass
class Readout:
  """The next-token distribution at each of [B, T] positions. Its float32 logits are lazy."""

  hidden: jax.Array  # [B, T, D]
  table: Stored  # [V, D]
  scale: float = struct.field(pytree_node=False)
  cap: float | None = struct.field(pytree_node=False)
  max_logits: int | None = struct.field(pytree_node=False)
  # Multi-token prediction's readouts, for the tokens after the next.
  further: tuple['Readout', ...] = ()
  temperatures: jax.Array | None = None  # [B, T, 1]
  # Set by `sum_over_vocabulary`: the softmax covers only the token ids below this.
  _size: int | None = struct.field(pytree_node=False, default=None)
  deltas: RowDeltas | None = None  # Under LoRA, what is added to some rows of `table`.

  def at_temperatures(self, temperatures: jax.Array) -> 'Readout':
    """Divides the logits by `temperatures` [B, T]. A 0, as in padding, counts as 1."""
    divisors = jnp.where(temperatures > 0, temperatures, 1)
    return dataclasses.replace(self, temperatures=divisors[..., None])

  def logprobs(self, labels: jax.Array) -> jax.Array:
    """log p(labels), [B, T]."""
    return self.logprobs_and_normalizer(labels)[0]

  def log_normalizer(self) -> jax.Array:
    """The log-sum-exp of the logits, [B, T]."""
    labels = sharding.zeros(self.hidden.shape[:2], jnp.int32, TOKEN_AXES)
    return self.logprobs_and_normalizer(labels)[1]

  def logprobs_and_normalizer(self, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """log p(labels) and the logits' log-sum-exp, both [B, T], in one pass over the vocabulary."""
    score = sharding.per_shard(Readout._local_scores, (HIDDEN_AXES, TOKEN_AXES), [TOKEN_AXES] * 2)
    return score(dataclasses.replace(self, further=()), labels)

  def likeliest(self) -> jax.Array:
    """The id [B, T] with the highest logit."""

    def local(readout: Readout) -> jax.Array:
      def best(ids: jax.Array, logits: jax.Array) -> Any:
        logits = jnp.where(readout._is_real(ids), logits, -jnp.inf)
        first = sharding.shard_index('vocab') * readout.table.shape[0] + ids[0]
        return logits.max(-1), first + logits.argmax(-1)

      bests = _over_slices(best, [readout])
      if names := sharding.mesh_axes('vocab'):
        bests = jax.lax.all_gather(bests, names, tiled=True)
      logits, ids = bests
      return jnp.take_along_axis(ids, logits.argmax(0)[None], 0).reshape(readout.hidden.shape[:2])

    return sharding.per_shard(local, (HIDDEN_AXES,), TOKEN_AXES)(self)

  def sum_over_vocabulary(
    self, term: Callable[..., jax.Array], *others: 'Readout', size: int | None = None
  ) -> jax.Array:
    """[B, T]: the sum of `term(logprobs, *others' logprobs)`, which works elementwise.

    It sees one slice of the vocabulary at a time. `lambda p: -jnp.exp(p) * p` gives the entropy.
    With `size`, each distribution is over that many first ids, and the tables' sizes may differ.
    """
    readouts = [self, *others]
    sizes = sorted({readout.table.shape[0] for readout in readouts})
    if size is None and len(sizes) > 1:
      raise UserError(f'The models have vocabularies of different sizes: {sizes}.')
    if size is not None:
      check_range('The vocabulary that the models share', size, at_least=1, at_most=sizes[0])
      rows = self.table.shape[0]  # Tables of equal size shard the token ids identically.
      readouts = [
        dataclasses.replace(readout, table=_with_rows(readout.table, rows), _size=size)
        for readout in readouts
      ]

    def local(readouts: list[Readout], normalizers: list[jax.Array]) -> jax.Array:
      def summarize(ids: jax.Array, *logits: jax.Array) -> jax.Array:
        real, pairs = readouts[0]._is_real(ids), zip(logits, normalizers, strict=True)
        logprobs = (jnp.where(real, x - total.reshape(-1, 1), -1) for x, total in pairs)
        return jnp.where(real, term(*logprobs), 0).sum(-1)

      sums = _over_slices(summarize, readouts).reshape(-1, *normalizers[0].shape)
      return jax.lax.psum(sums.sum(0), sharding.mesh_axes('vocab'))

    normalizers = [readout.log_normalizer() for readout in readouts]
    return sharding.per_shard(local, (HIDDEN_AXES, TOKEN_AXES), TOKEN_AXES)(readouts, normalizers)

  def with_aligned_table(self) -> 'Readout':
    """Pads the table with zero rows, as XLA would before each matmul on a GPU's tensor cores."""
    rows, unit = self.table.shape[0], 8 * sharding.num_shards('vocab')
    return dataclasses.replace(self, table=_with_rows(self.table, rows + -rows % unit))

  def last_logits(self) -> jax.Array:
    """The logits [B, V] at each sequence's last position. The length must not be sharded."""

    def local(hidden: jax.Array, table: Stored, deltas: RowDeltas | None) -> jax.Array:
      return dataclasses.replace(self, table=table, deltas=deltas)._logits(hidden, table.gather())

    logits = sharding.per_shard(local, (('batch',), None, None), ('batch', 'vocab'))
    return sharding.constrain(logits(self.hidden[:, -1], self.table, self.deltas), ('batch',))

  def logits_from(self, products: jax.Array) -> jax.Array:
    """The logits [B * T, v], given the products of the hidden states and v rows of the table."""
    logits = products * self.scale
    logits = logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)
    return logits if self.temperatures is None else logits / self.temperatures.reshape(-1, 1)

  def _logits(self, hidden: jax.Array, rows: jax.Array, start: jax.Array | int = 0) -> jax.Array:
    """The logits [n, v] of hidden [n, D], for this device's rows [v, D] from `start` on."""
    products = precision.einsum('nd,vd->nv', hidden, rows)
    if self.deltas is not None:
      columns = local_ids(jnp.array(self.deltas.ids), self.table) - start
      more = precision.einsum('nd,vd->nv', hidden, self.deltas.values.gather())
      products = products.at[:, columns].add(more, mode='drop', wrap_negative_indices=False)
    return self.logits_from(products)

  def _is_real(self, ids: jax.Array) -> jax.Array:
    """False for those of this device's `ids` that pad its last slice or are beyond `_size`."""
    rows = self.table.shape[0]
    if self._size is None:
      return ids < rows
    return ids < jnp.minimum(rows, self._size - sharding.shard_index('vocab') * rows)

  def _local_scores(self, labels: jax.Array) -> Any:
    shape, labels = labels.shape, local_ids(labels, self.table).reshape(-1, 1)

    def summarize(ids: jax.Array, logits: jax.Array) -> Any:
      chosen = jnp.where(ids == labels, logits, 0).sum(-1)
      return chosen, jax.nn.logsumexp(logits, -1, where=self._is_real(ids))

    chosen, normalizers = _over_slices(summarize, [self])
    chosen = chosen.sum(0)
    if names := sharding.mesh_axes('vocab'):
      chosen = jax.lax.psum(chosen, names)
      normalizers = jax.lax.all_gather(normalizers, names, tiled=True)
    normalizer = jax.nn.logsumexp(normalizers, 0)
    return (chosen - normalizer).reshape(shape), normalizer.reshape(shape)


def _with_rows(table: Stored, rows: int) -> Stored:
  """The table [V, D], cut or padded with zeros to [rows, D]."""
  if (missing := rows - table.shape[0]) == 0:
    return table

  def resize(value: jax.Array) -> jax.Array:
    return jax.lax.pad(value, jnp.zeros((), value.dtype), [(0, missing, 0), (0, 0, 0)])

  spec = as_spec(weight_split(table.axes, (rows, table.shape[1])))
  return Stored.of(ops.auto_sharded(resize, spec)(table.value), table.axes)


def _over_slices(summarize: Callable[..., Any], readouts: list[Readout]) -> Any:
  """Stacks `summarize(local ids [v], *each readout's logits [B * T, v])` over a device's slices."""
  tokens = math.prod(readouts[0].hidden.shape[:2])
  # The hidden states are upcast outside the scan, so that the slices' terms of their gradient are
  # summed in float32. They are made 2D, or a CPU's backward pass transposes all the logits.
  wide = [readout.hidden.astype(jnp.float32).reshape(tokens, -1) for readout in readouts]

  def step(_: None, tables: list[jax.Array], start: jax.Array) -> tuple[None, Any]:
    parts = zip(readouts, wide, tables, strict=True)
    logits = [one._logits(x.astype(one.hidden.dtype), rows, start) for one, x, rows in parts]
    return None, summarize(start + jnp.arange(len(tables[0])), *logits)

  max_rows = (readouts[0].max_logits or MAX_LOGITS) // (tokens * len(readouts))
  return _scan_slices(step, None, [readout.table for readout in readouts], max_rows)[1]


def local_ids(ids: jax.Array, table: Stored) -> jax.Array:
  """Ids counted from this device's first row, and -1 for those that another device holds."""
  ids = ids - sharding.shard_index('vocab') * table.shape[0]
  return jnp.where((ids >= 0) & (ids < table.shape[0]), ids, -1)


def _scan_slices(step: Callable[..., Any], carry: Any, tables: Any, max_rows: int) -> Any:
  """Scans `step(carry, rows, start)` over gathered slices of a table, or of a list of them.

  The last slice is padded with zero rows.
  """
  num_rows = len(jax.tree.leaves(tables)[0])
  if num_rows <= max(max_rows, LANES):
    carry, output = step(carry, map_weights(Stored.gather, tables), 0)
    return carry, jax.tree.map(lambda leaf: leaf[None], output)
  size = max(max_rows // LANES, 1) * LANES
  count = -(-num_rows // size)
  # Use the smallest aligned slices that still cover the vocabulary in `count` steps, to pad least.
  size = -(-num_rows // (count * LANES)) * LANES

  def cut(table: jax.Array) -> jax.Array:
    return jnp.pad(table, ((0, count * size - num_rows), (0, 0))).reshape(count, size, -1)

  @jax.checkpoint
  def gather_and_step(carry: Any, inputs: tuple[Any, jax.Array]) -> Any:
    slices, start = inputs
    return step(carry, map_weights(Stored.gather, slices), start)

  return jax.lax.scan(gather_and_step, carry, (jax.tree.map(cut, tables), jnp.arange(count) * size))
