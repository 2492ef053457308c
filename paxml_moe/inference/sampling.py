"""Samples continuations, one cached step for each token."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.base_task import Decode
from paxml_moe.context import Context
from paxml_moe.data import fields
from paxml_moe.data.examples import Example
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.errors import UserError
from paxml_moe.execution.program import Program
from paxml_moe.inference.batching import map_rows, rows_that_fit
from paxml_moe.model.forward import Model, Weights
from paxml_moe.sharding import ops
from paxml_moe.sharding.axes import keep_unsharded

Prompt = str | Sequence[int] | np.ndarray | Example

_ROWS = ('batch',)
_SHORT_PROMPT = 128  # Prompts of up to this many tokens are not worth sorting.
_HALVINGS = 2  # Of a batch whose rows finish. Each adds a loop to compile.
_PADDED_BYTES = 264  # The vocabulary of a model that was made for `bytes`.


class _Rows(NamedTuple):
  """B rows of S places: padding, a prompt that ends at the same place in all, and what follows."""

  tokens: jax.Array  # [B, S]
  segment_ids: jax.Array  # [B, S]; 1 where there is a token
  logprobs: jax.Array  # [B, S]
  routes: jax.Array | None  # [B, S, M, K]
  tempered_logprobs: jax.Array  # [B, S]; of the sampled tokens, at the sampling temperature


class _State(NamedTuple):
  """All that the loop knows of each of its B rows."""

  rows: _Rows
  live: jax.Array  # [B]
  logits: jax.Array  # [B, V], for the next token
  positions: jax.Array  # [B, S]
  streams: jax.Array  # [B]
  limits: jax.Array  # [B]; no id from this on is drawn
  cache: Any


class Sampler:
  """Samples prompts of like length together, and compiles once for each such group's shape.

  Args:
    program: Its task has the decoding settings.
    tokenizer: Its ends of a text and of a turn stop a row, unless those settings name other tokens.
      No id beyond it is drawn.
    shape: (rows, longest prompt) fixes the shape, so that there is one compilation for all calls.
    has_read_text: Shows that a `bytes` tokenizer is the model's, and no mere default.
    copies: Samples of each prompt. They share its pass, and finished ones leave the batch.
    settings: In place of the task's.
  """

  def __init__(
    self,
    program: Program,
    tokenizer: Tokenizer | None = None,
    shape: tuple[int, int] = (0, 0),
    has_read_text: bool = False,
    copies: int = 1,
    settings: Decode | None = None,
  ) -> None:
    self._program, self._settings = program, settings or program.task.decode
    self._shape, self._copies = shape, copies
    self._tokenizer, size = tokenizer, program.blueprint.vocab_size
    stops = stop_tokens(self._settings, tokenizer)
    if problem := misplaced_stop_token(stops, program):
      raise UserError(problem)
    self._text_limit = min(tokenizer.vocab_size, size) if tokenizer else size
    is_default = tokenizer and tokenizer.name == 'bytes' and size > _PADDED_BYTES
    self._id_limit = size if is_default and not has_read_text else self._text_limit
    self._sample = program.jit(
      functools.partial(_sample, program.model, self._settings, tuple(stops), copies)
    )

  def __call__(
    self,
    weights: Weights,
    prompts: Sequence[Prompt],
    first_index: int = 0,
    progress: Callable[[int], None] | None = None,
  ) -> list[Example]:
    """The rollouts of each prompt in turn, with the prompt in them.

    Rollout i draws from the random stream `first_index * copies + i` of the seed. `progress` is
    told how many prompts each batch has finished.
    """
    examples = list(map(self.encoded, prompts))
    lengths = np.array([len(example.input_ids) for example in examples], np.int32)
    if not lengths.all():
      raise UserError(f'Prompt {lengths.argmin() + 1} is empty. There is nothing to continue.')
    limits = np.where([one.is_running_text for one in examples], self._text_limit, self._id_limit)
    rollouts: dict[tuple[int, int], Example] = {}
    for width, group in _by_length(lengths, self._shape[1]):
      padded = np.stack(
        [np.pad(examples[i].input_ids, (width - int(lengths[i]), 0)) for i in group]
      )
      streams = (first_index + group).astype(np.uint32)
      fitting = rows_that_fit(self._program, width + self._settings.max_steps)
      rows = map_rows(
        self._program,
        lambda part: self._sample(weights, *part),
        (padded, lengths[group], streams, limits[group].astype(np.int32)),
        self._shape[0] or min(len(group), fitting),
        progress,
      )
      for row, copy in np.ndindex(len(group), self._copies):
        real = np.flatnonzero(rows.segment_ids[row, copy])
        own = jax.tree.map(operator.itemgetter((row, copy, real)), rows)
        rollouts[group[row], copy] = self._as_example(own, real >= width)
    return [rollouts[key] for key in sorted(rollouts)]

  def _as_example(self, row: Any, is_sampled: np.ndarray) -> Example:
    mask, temperature = is_sampled.astype(np.float32), self._settings.temperature
    example = Example(row.tokens, mask, logprobs=row.logprobs, routed_experts=row.routes)
    if temperature in (0, 1):
      return example
    temperatures = np.full_like(mask, temperature)
    return example._replace(
      sampling_temperature=temperatures, tempered_logprobs=row.tempered_logprobs
    )

  def encoded(self, prompt: Prompt) -> Example:
    """Its ids, checked against the model."""
    if isinstance(prompt, Example):
      return prompt
    if isinstance(prompt, str) and self._tokenizer is None:
      raise UserError('A prompt of text needs a TOKENIZER.')
    ids = (
      self._tokenizer.encode_prompt(prompt)
      if self._tokenizer and isinstance(prompt, str)
      else prompt
    )
    checked = fields.tokenized_example({'input_ids': ids}, self._program.limits, None)
    return checked._replace(is_running_text=isinstance(prompt, str))


def stop_tokens(settings: Decode, tokenizer: Tokenizer | None) -> list[int]:
  if settings.stop_tokens is not None:
    return list(settings.stop_tokens)
  return tokenizer.stop_ids if tokenizer else []


def _by_length(lengths: np.ndarray, fixed_width: int) -> Iterator[tuple[int, np.ndarray]]:
  """Each group's width, and the indexes of its prompts. The shortest group comes first.

  A group costs a compilation, so it takes prompts down to a quarter of its width.
  """
  longest = int(lengths.max())
  width = fixed_width if longest <= fixed_width else 1 << (longest - 1).bit_length()
  is_one_group = width == fixed_width or width <= _SHORT_PROMPT
  is_shorter = lengths <= (0 if is_one_group else width // 4)
  if len(shorter := np.flatnonzero(is_shorter)):
    yield from ((size, shorter[group]) for size, group in _by_length(lengths[shorter], fixed_width))
  yield width, np.flatnonzero(~is_shorter)


def misplaced_stop_token(stops: Sequence[int], program: Program) -> str | None:
  """A sentence on the first that the model cannot give, if there is one."""
  size = program.blueprint.vocab_size
  outside = [token for token in stops if not 0 <= token < size]
  return f'The stop token {outside[0]} is outside the vocabulary of {size}.' if outside else None


def pick(logits: jax.Array, key: jax.Array, settings: Decode) -> jax.Array:
  """Draws a token from logits [V]."""
  if settings.temperature == 0:
    return logits.argmax()
  logits /= settings.temperature
  if settings.top_k is None and settings.top_p is None:
    return jax.random.categorical(key, logits)
  logits, ids = jax.lax.top_k(logits, min(settings.top_k or len(logits), len(logits)))
  if settings.top_p is not None and settings.top_p < 1:
    probabilities = jax.nn.softmax(logits)
    logits = jnp.where(probabilities.cumsum() - probabilities < settings.top_p, logits, -jnp.inf)
  return ids[jax.random.categorical(key, logits)]


@keep_unsharded('length')
def _sample(
  model: Model,
  settings: Decode,
  stops: tuple[int, ...],
  copies: int,
  weights: Weights,
  prompts: jax.Array,
  lengths: jax.Array,
  streams: jax.Array,
  limits: jax.Array,
) -> _Rows:
  """Each array is [prompts, copies, ...]."""
  width, shards = prompts.shape[1], sharding.num_shards('batch')
  size, weights = width + settings.max_steps, model.unstaged(weights)

  def extend(array: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, 0), (0, size - array.shape[1])] + [(0, 0)] * (array.ndim - 2))

  def forward(whole: Context, start: Any, count: int, cache: Any) -> Any:
    newest = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count, 1), whole)
    ctx = newest.replace(offset=jnp.asarray(start, jnp.int32), whole=whole)
    return model(weights, ctx, record_routes=True, cache=cache)

  def draw(logits: jax.Array, stream: jax.Array, limit: jax.Array, count: jax.Array) -> Any:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(settings.seed), stream), count)
    known = jnp.where(jnp.arange(len(logits)) < limit, logits, -jnp.inf)
    token = pick(known, key, settings).astype(jnp.int32)
    tempered = logits / (settings.temperature or 1)
    return token, jax.nn.log_softmax(logits)[token], jax.nn.log_softmax(tempered)[token]

  draw_rows = sharding.per_shard(jax.vmap(draw, (0, 0, 0, None)), (*[_ROWS] * 3, None), [_ROWS] * 3)

  def step(carry: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
    place, state = carry

    def put(array: jax.Array, column: jax.Array) -> jax.Array:
      return jax.lax.dynamic_update_index_in_dim(array, column.astype(array.dtype), place, 1)

    rows = state.rows
    token, logprob, tempered = draw_rows(state.logits, state.streams, state.limits, place - width)
    tokens, segment_ids = put(rows.tokens, token), put(rows.segment_ids, state.live)
    outputs = forward(Context(tokens, segment_ids, state.positions), place, 1, state.cache)
    columns = _Rows(token, state.live, logprob, outputs.routes, tempered)
    return place + 1, state._replace(
      rows=jax.tree.map(put, rows, columns),
      live=state.live & ~(token[:, None] == np.array(stops, np.int32)).any(-1),
      logits=outputs.readout.last_logits(),
      cache=outputs.cache,
    )

  def finish(place: jax.Array, state: _State, halvings: int) -> _Rows:
    """Once the live rows of every device fit in half of its rows, it goes on with that half."""
    half = len(state.live) // shards // 2 if halvings else 0
    most_live = sharding.per_shard(lambda live: live.sum(keepdims=True), (_ROWS,), _ROWS)
    place, state = jax.lax.while_loop(
      lambda carry: (carry[0] < size) & (most_live(carry[1].live).max() > half),
      step,
      (place, state),
    )
    if not half:
      return state.rows
    kept = sharding.per_shard(lambda live: jnp.argsort(~live)[:half], (_ROWS,), _ROWS)(state.live)
    rest = finish(place, _some_rows(state, kept, model), halvings - 1)

    def put_back(rows: _Rows, kept: jax.Array, rest: _Rows) -> _Rows:
      return jax.tree.map(
        lambda array, part: array.at[kept].set(part, unique_indices=True), rows, rest
      )

    return sharding.per_shard(put_back, [_ROWS] * 3, _ROWS)(state.rows, kept, rest)

  places = jnp.arange(size) - (width - lengths[:, None])
  positions = jnp.maximum(places, 0)
  tokens, segment_ids = extend(prompts), extend((places[:, :width] >= 0).astype(jnp.int32))
  outputs = forward(Context(tokens, segment_ids, positions), 0, width, None)
  of_next = outputs.readout.logprobs(tokens[:, 1 : width + 1]) * segment_ids[:, :width]
  logprobs = extend(jnp.pad(of_next[:, :-1], [(0, 0), (1, 0)]))
  rows = _Rows(tokens, segment_ids, logprobs, jax.tree.map(extend, outputs.routes), 0 * logprobs)
  logits = outputs.readout.last_logits()
  state = _State(rows, lengths > 0, logits, positions, streams, limits, outputs.cache)
  if copies > 1:

    def number(streams: jax.Array) -> tuple[jax.Array, jax.Array]:
      each = streams[:, None] * copies + jnp.arange(copies, dtype=streams.dtype)
      return jnp.arange(len(streams)).repeat(copies), each.ravel()

    owners, streams = sharding.per_shard(number, (_ROWS,), [_ROWS] * 2)(streams)
    state = _some_rows(state, owners, model)._replace(streams=streams)
  rows = finish(jnp.int32(width), state, _HALVINGS if copies > 1 else 0)
  by_prompt = functools.partial(jax.tree.map, lambda x: x.reshape(-1, copies, *x.shape[1:]))
  return sharding.per_shard(by_prompt, (_ROWS,), _ROWS)(rows)


def _some_rows(state: _State, chosen: jax.Array, model: Model) -> _State:
  """`chosen` has, for each device in turn, indexes among its own rows. So no row moves."""
  count, shards = len(state.live), sharding.num_shards('batch')

  def take(axis: int, x: jax.Array, chosen: jax.Array) -> jax.Array:
    by_device = jnp.moveaxis(x, axis, 0).reshape(shards, -1, *x.shape[:axis], *x.shape[axis + 1 :])
    taken = jax.vmap(operator.getitem)(by_device, chosen.reshape(shards, -1))
    return jnp.moveaxis(taken.reshape(-1, *taken.shape[2:]), 0, axis)

  def of_leaf(keys: Any, x: jax.Array) -> jax.Array:
    path = jax.tree_util.keystr(keys[1:], simple=True, separator='.')
    axis = int(keys[0].name == 'cache' and model.blueprint.layers_of(path) is not None)
    if x.shape[axis : axis + 1] != (count,):
      raise UserError(f'To sample in groups, what {path} remembers must have its rows first.')
    return ops.keeping_sharding(functools.partial(take, axis), x, chosen)

  return jax.tree.map_with_path(of_leaf, state)
