"""The compiled parts of decoding: the prefill, the step for one token, and the loop over steps.

Shapes: B sequences, each in a slot of S positions; a vocabulary of V; K experts for each token in
each of M MoE layers.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from paxml_moe import sharding
from paxml_moe.base_layer.cache import filled
from paxml_moe.base_layer.variables import Unstacked, is_unstacked
from paxml_moe.base_task import Decode
from paxml_moe.context import Context
from paxml_moe.errors import UserError
from paxml_moe.inference.token_choice import pick
from paxml_moe.kernels import backend
from paxml_moe.kernels.vocabulary import Readout
from paxml_moe.model.model import Model, Weights
from paxml_moe.sharding import ops
from paxml_moe.sharding.axes import keep_unsharded
from paxml_moe.weights import WeightSpec

_ROWS = ('batch',)
_LARGE_WEIGHT = 2**20  # A weight is large if it has this many elements in one layer.
STEPS_PER_CALL = 32  # The most decoding steps before the host collects the new tokens.


class Prepared(NamedTuple):
  """The weights as a decoding step reads them."""

  weights: dict[str, Any]
  head: Readout  # The output head. Each decoding step puts its own hidden states in it.


class Sequences(NamedTuple):
  """What the devices hold of B sequences. Every array has the batch axis first."""

  tokens: jax.Array  # [B, S]; from position 0
  hidden: jax.Array  # [B, 1, D]; the last token's, which gives the next token's logits
  cache: Any


class Cursors(NamedTuple):
  """The progress of B sequences, each as an array [B]. One is live while `position < end`."""

  position: Any  # Where the next token goes.
  end: Any
  start: Any  # The position of the first sampled token. Random keys count from there.
  stream: Any  # uint32; folded into the random key.
  limit: Any  # Only token ids below this are sampled.


class Tokens(NamedTuple):
  """Tokens with what training needs to know of them. All arrays have the same leading axes."""

  ids: Any
  logprobs: Any
  tempered_logprobs: Any  # At the sampling temperature. 0 in a prompt.
  routes: Any  # [..., M, K]; None in a dense model.


@dataclasses.dataclass(frozen=True)
class Decoder:
  """A model with its sampling settings. The methods that take arrays are for `Program.jit`."""

  model: Model
  settings: Decode
  stops: tuple[int, ...]
  steps_per_call: int = STEPS_PER_CALL

  @keep_unsharded('length')
  def prepare(self, weights: Weights) -> Prepared:
    """Casts weights to their compute dtype, and gives each layer its own array.

    It returns only those weights of which it makes a copy. `step` reads the others where they are.
    """
    weights, specs = self.model.unstaged(weights), self.model.blueprint.as_held().weights
    copies = {
      path: self._by_layer(path, weights[path].astype(spec.cast or spec.dtype))
      for path, spec in specs.items()
      if self._needs_copy(path, spec)
    }
    # Run the model on a dummy token to get the output head's table. XLA drops the rest of the call.
    ones = sharding.zeros((sharding.num_shards('batch'), 1), jnp.int32, _ROWS) + 1
    head = self.model(weights, Context(ones, ones, ones, cache_size=1)).readout
    return Prepared(copies, dataclasses.replace(head.with_aligned_table(), hidden=jnp.zeros(())))

  def completed(self, prepared: Prepared, weights: Weights, cpu: Sharding | None) -> Prepared:
    """Adds the weights that `prepare` left out. Passing them through `jit` would copy them.

    A CPU would copy a layer's slice of a stack in every step. So on `cpu`, if that is a lone CPU,
    each layer gets an array that shares the stack's memory.
    """

    def in_place(path: str) -> Any:
      if not (cpu and self.settings.use_cache and self.model.blueprint.layers_of(path)):
        return weights[path]
      return Unstacked(jax.device_put(tuple(np.asarray(weights[path])), cpu))

    rest = self.model.blueprint.weights.keys() - prepared.weights.keys()
    return prepared._replace(weights=prepared.weights | {path: in_place(path) for path in rest})

  @keep_unsharded('length')
  def prefill(
    self, size: int, weights: Weights, prompts: jax.Array, lengths: jax.Array, routes: Any
  ) -> tuple[Sequences, Tokens]:
    """Runs left-padded `prompts` [B, W] into slots of `size` positions, and scores them.

    `lengths` [B] are their real lengths. `routes` [B, W, M, K], if given, are replayed.
    """
    prompts, lengths, routes = _by_sequence((prompts, lengths, routes))
    width = prompts.shape[1]
    places = jnp.arange(width) - (width - lengths[:, None])
    ctx = Context(prompts, (places >= 0).astype(jnp.int32), jnp.maximum(places, 0), cache_size=size)
    outputs = self.model(
      self.model.unstaged(weights), ctx, forced_routes=routes, record_routes=True
    )
    of_next = outputs.readout.logprobs(jnp.roll(prompts, -1, 1)) * ctx.segment_ids
    logprobs = jnp.pad(of_next[:, :-1], [(0, 0), (1, 0)])

    def by_layer(keys: Any, x: Any) -> Any:
      path = jax.tree_util.keystr(keys, simple=True, separator='.')
      layers = x if is_unstacked(x) else self._by_layer(path, x)
      if any(layer.shape[:1] != lengths.shape for layer in jax.tree.leaves(layers)):
        raise UserError(f'The decoding cache {path} must have the batch axis first.')
      return layers

    cache = outputs.cache if self.settings.use_cache else None
    sequences = Sequences(
      filled(prompts, width - lengths, lengths - 1, size, _ROWS),
      outputs.readout.hidden[:, -1:],
      jax.tree.map_with_path(by_layer, cache, is_leaf=is_unstacked),
    )
    return sequences, Tokens(prompts, logprobs, 0 * logprobs, outputs.routes)

  @keep_unsharded('length')
  def step(
    self, prepared: Prepared, sequences: Sequences, cursors: Cursors
  ) -> tuple[Sequences, Cursors, Tokens]:
    """Samples a token for each live sequence, and runs the model on it."""
    cursors, size = _by_sequence(cursors), sequences.tokens.shape[1]
    is_live = cursors.position < cursors.end
    sample = sharding.per_shard(jax.vmap(self._sample), (_ROWS, _ROWS), [_ROWS] * 3)
    logits = dataclasses.replace(prepared.head, hidden=sequences.hidden).last_logits()
    ids, logprobs, tempered = sample(logits, cursors)

    position = jnp.minimum(cursors.position, size - 1)[:, None]
    positions = jnp.zeros_like(sequences.tokens) + jnp.arange(size)
    tokens = jnp.where(positions == position, ids[:, None], sequences.tokens)
    segment_ids = is_live[:, None].astype(jnp.int32)
    full = Context(tokens, segment_ids * (positions <= position), positions, cache_size=size)
    if self.settings.use_cache:
      ctx = Context(ids[:, None], segment_ids, position, full, cache_size=size)
      outputs = self.model(prepared.weights, ctx, record_routes=True, cache=sequences.cache)
      hidden, routes, cache = outputs.readout.hidden, outputs.routes, outputs.cache
    else:
      outputs = self.model(self.model.unstaged(prepared.weights), full, record_routes=True)
      newest = sharding.per_shard(jax.vmap(_take), (_ROWS, _ROWS), _ROWS)
      hidden, routes = newest((outputs.readout.hidden, outputs.routes), position)
      cache = None

    following = cursors.position + is_live
    stops = (ids[:, None] == np.array(self.stops, np.int32)).any(-1)
    cursors = cursors._replace(
      position=following, end=jnp.where(stops & is_live, following, cursors.end)
    )
    new = Tokens(ids, logprobs, tempered, None if routes is None else routes[:, 0])
    return Sequences(tokens, hidden, cache), cursors, new

  def steps(
    self, prepared: Prepared, sequences: Sequences, cursors: Cursors, fewest_live: jax.Array
  ) -> tuple[Sequences, tuple[Cursors, Tokens]]:
    """Repeats `step` until fewer than `fewest_live` sequences are live, or `steps_per_call` times.

    The new tokens are [steps_per_call, B, ...]. The cursors tell how many each sequence got.
    """
    cursors, step = _by_sequence(cursors), jax.jit(self.step)

    def goes_on(carry: Any) -> jax.Array:
      count, _, cursors, _ = carry
      live = (cursors.position < cursors.end).sum()
      return (count < self.steps_per_call) & (live >= fewest_live)

    def advance(carry: Any) -> Any:
      count, sequences, cursors, found = carry
      sequences, cursors, new = step(prepared, sequences, cursors)
      put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=count, axis=0)
      return count + 1, sequences, cursors, jax.tree.map(put, found, new)

    empty = jax.tree.map(
      lambda like: sharding.zeros((self.steps_per_call, *like.shape), like.dtype, (None, 'batch')),
      step.eval_shape(prepared, sequences, cursors)[2],
    )
    _, sequences, *results = jax.lax.while_loop(goes_on, advance, (0, sequences, cursors, empty))
    return sequences, tuple(results)

  def _sample(self, logits: jax.Array, cursor: Cursors) -> tuple[jax.Array, ...]:
    """One sequence's next token, and its log-probability before and after the temperature."""
    key = jax.random.fold_in(jax.random.key(self.settings.seed), cursor.stream)
    key = jax.random.fold_in(key, cursor.position - cursor.start)
    logits = logits[: self.model.blueprint.vocab_size]
    known = jnp.where(jnp.arange(len(logits)) < cursor.limit, logits, -jnp.inf)
    token = pick(known, key, self.settings).astype(jnp.int32)
    tempered = logits / (self.settings.temperature or 1)
    return token, *(x[token] - jax.nn.logsumexp(x) for x in (logits, tempered))

  def _needs_copy(self, path: str, spec: WeightSpec) -> bool:
    if not self.settings.use_cache or (spec.is_table and not spec.is_staged):
      return False  # An embedding casts only the rows that it looks up.
    # Splitting a stacked weight into per-layer arrays copies it. To save accelerator memory, only
    # small weights are split there, unless a cast or the pipeline forces a copy anyway.
    is_small = math.prod(spec.shape) < _LARGE_WEIGHT
    unstacks = self.model.blueprint.layers_of(path) is not None and not backend.is_one_cpu()
    unstacks &= is_small or backend.current().name == 'cpu'
    return spec.cast is not None or spec.is_staged or unstacks

  def _by_layer(self, path: str, x: jax.Array) -> Any:
    return x if self.model.blueprint.layers_of(path) is None else Unstacked(jnp.unstack(x))


def selected(sequences: Sequences, rows: jax.Array) -> Sequences:
  """Copies of the sequences at `rows` [N]."""
  return jax.tree.map(lambda x: ops.keeping_sharding(_take, x, rows), sequences)


def inserted(into: Sequences, slots: jax.Array, source: Sequences, rows: jax.Array) -> Sequences:
  """Overwrites `slots` [N], in place, with the `rows` [N] of `source`. Slots from B on are void."""

  def insert(x: jax.Array, source: jax.Array, slots: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[slots].set(source[rows], mode='drop', unique_indices=True)

  return jax.tree.map(
    lambda x, new: ops.keeping_sharding(insert, x, new, slots, rows), into, source
  )


def _take(arrays: Any, rows: jax.Array) -> Any:
  return jax.tree.map(lambda x: x[rows], arrays)


def _by_sequence(arrays: Any) -> Any:
  return jax.tree.map(lambda x: sharding.constrain(x, _ROWS), arrays)
