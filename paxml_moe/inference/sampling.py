"""Samples continuations, one cached step for each token."""

import functools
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
from paxml_moe.sharding.axes import keep_whole

Prompt = str | Sequence[int] | np.ndarray | Example

_ROWS = ('batch',)
_NARROW = 128  # Prompts of up to this many tokens are not worth sorting.
_PADDED_BYTES = 264  # The vocabulary of a model that was made for `bytes`.


class _Rows(NamedTuple):
  """B rows of S places: padding, a prompt that ends at the same place in all, and what follows."""

  tokens: jax.Array  # [B, S]
  segment_ids: jax.Array  # [B, S]; 1 where there is a token
  logprobs: jax.Array  # [B, S]
  routes: jax.Array | None  # [B, S, M, K]


class Sampler:
  """Samples prompts of like length together, and compiles once for each such group's shape.

  Args:
    program: Its task has the decoding settings.
    tokenizer: Its ends of a text and of a turn stop a row, unless those settings name other tokens.
      No id beyond it is drawn.
    shape: (rows, longest prompt) fixes the shape, so that there is one compilation for all calls.
    has_read_text: Shows that a `bytes` tokenizer is the model's, and no mere default.
  """

  def __init__(
    self,
    program: Program,
    tokenizer: Tokenizer | None = None,
    shape: tuple[int, int] = (0, 0),
    has_read_text: bool = False,
  ) -> None:
    self._program, self._settings, self._shape = program, program.task.decode, shape
    self._tokenizer, size = tokenizer, program.blueprint.vocab_size
    stops = stop_tokens(self._settings, tokenizer)
    if problem := misplaced_stop_token(stops, program):
      raise UserError(problem)
    self._text_limit = min(tokenizer.vocab_size, size) if tokenizer else size
    is_default = tokenizer and tokenizer.name == 'bytes' and size > _PADDED_BYTES
    self._id_limit = size if is_default and not has_read_text else self._text_limit
    self._sample = program.jit(
      functools.partial(_sample, program.model, self._settings, tuple(stops))
    )

  def __call__(
    self,
    weights: Weights,
    prompts: Sequence[Prompt],
    first_index: int = 0,
    progress: Callable[[int], None] | None = None,
  ) -> list[Example]:
    """A rollout for each prompt, with the prompt in it.

    Prompt i draws from the random stream `first_index + i` of the seed. `progress` is told how many
    prompts each batch has finished.
    """
    examples = list(map(self.encoded, prompts))
    lengths = np.array([len(example.input_ids) for example in examples], np.int32)
    if not lengths.all():
      raise UserError(f'Prompt {lengths.argmin() + 1} is empty. There is nothing to continue.')
    limits = np.where([one.is_running_text for one in examples], self._text_limit, self._id_limit)
    rollouts: dict[int, Example] = {}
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
      for row, real in enumerate(rows.segment_ids > 0):
        rollouts[group[row]] = Example(
          input_ids=rows.tokens[row, real],
          loss_mask=(np.flatnonzero(real) >= width).astype(np.float32),
          logprobs=rows.logprobs[row, real],
          routed_experts=None if rows.routes is None else rows.routes[row, real],
        )
    return [rollouts[index] for index in range(len(examples))]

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
  is_narrow = width == fixed_width or width <= _NARROW
  is_shorter = lengths <= (0 if is_narrow else width // 4)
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


@keep_whole('length')
def _sample(
  model: Model,
  settings: Decode,
  stops: tuple[int, ...],
  weights: Weights,
  prompts: jax.Array,
  lengths: jax.Array,
  streams: jax.Array,
  limits: jax.Array,
) -> _Rows:
  width = prompts.shape[1]
  size = width + settings.max_steps
  places = jnp.arange(size) - (width - lengths[:, None])
  positions = jnp.maximum(places, 0)

  def extend(array: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, 0), (0, size - array.shape[1])] + [(0, 0)] * (array.ndim - 2))

  def forward(tokens: jax.Array, segment_ids: jax.Array, start: Any, count: int, cache: Any) -> Any:
    whole = Context(tokens, segment_ids, positions)
    newest = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count, 1), whole)
    ctx = newest.replace(offset=jnp.asarray(start, jnp.int32), whole=whole)
    return model(weights, ctx, record_routes=True, cache=cache)

  def draw(
    logits: jax.Array, stream: jax.Array, limit: jax.Array, count: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(settings.seed), stream), count)
    known = jnp.where(jnp.arange(len(logits)) < limit, logits, -jnp.inf)
    token = pick(known, key, settings).astype(jnp.int32)
    return token, jax.nn.log_softmax(logits)[token]

  draw_rows = sharding.per_shard(jax.vmap(draw, (0, 0, 0, None)), (*[_ROWS] * 3, None), [_ROWS] * 2)

  def step(carry: Any) -> Any:
    place, live, rows, logits, cache = carry

    def put(array: jax.Array, column: jax.Array) -> jax.Array:
      return jax.lax.dynamic_update_index_in_dim(array, column.astype(array.dtype), place, 1)

    token, logprob = draw_rows(logits, streams, limits, place - width)
    tokens, segment_ids = put(rows.tokens, token), put(rows.segment_ids, live)
    outputs = forward(tokens, segment_ids, place, 1, cache)
    routes = None if rows.routes is None else put(rows.routes, outputs.routes)
    live &= ~(token[:, None] == np.array(stops, np.int32)).any(-1)
    rows = _Rows(tokens, segment_ids, put(rows.logprobs, logprob), routes)
    return place + 1, live, rows, outputs.readout.last_logits(), outputs.cache

  tokens, segment_ids = extend(prompts), extend((places[:, :width] >= 0).astype(jnp.int32))
  outputs = forward(tokens, segment_ids, 0, width, None)
  of_next = outputs.readout.logprobs(tokens[:, 1 : width + 1]) * segment_ids[:, :width]
  logprobs = extend(jnp.pad(of_next[:, :-1], [(0, 0), (1, 0)]))
  rows = _Rows(tokens, segment_ids, logprobs, jax.tree.map(extend, outputs.routes))
  start = (jnp.int32(width), lengths > 0, rows, outputs.readout.last_logits(), outputs.cache)
  return jax.lax.while_loop(lambda carry: (carry[0] < size) & carry[1].any(), step, start)[2]
