"""Samples continuations, one cached step for each token."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.base_task import Decode
from paxml_moe.context import Context
from paxml_moe.data.examples import Example
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.errors import UserError
from paxml_moe.execution.program import Program
from paxml_moe.inference.batching import map_rows, rows_that_fit
from paxml_moe.model.forward import Model, Weights
from paxml_moe.sharding.axes import keep_whole

_ROWS = ('batch',)


class _Rows(NamedTuple):
  """B rows of S places: padding, a prompt that ends at the same place in all, and what follows."""

  tokens: jax.Array  # [B, S]
  segment_ids: jax.Array  # [B, S]; 1 where there is a token
  logprobs: jax.Array  # [B, S]
  routes: jax.Array | None  # [B, S, M, K]


class Sampler:
  """Compiles once for each number of rows and each power of two that bounds the prompts' length.

  Args:
    program: Its task has the decoding settings.
    tokenizer: Its end of text stops a row, unless those settings name other tokens.
    shape: (rows, longest prompt) fixes the shape, so that there is one compilation for all calls.
  """

  def __init__(
    self, program: Program, tokenizer: Tokenizer | None = None, shape: tuple[int, int] = (0, 0)
  ) -> None:
    self._program, self._settings, self._shape = program, program.task.decode, shape
    stops = self._settings.stop_tokens
    if stops is None:
      stops = [] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id]
    if problem := misplaced_stop_token(stops, program):
      raise UserError(problem)
    self._sample = program.jit(
      functools.partial(_sample, program.model, self._settings, tuple(stops))
    )

  def __call__(
    self, weights: Weights, prompts: Sequence[Any], first_index: int = 0
  ) -> list[Example]:
    """A rollout for each prompt of ids, with the prompt in it.

    Prompt i draws from the random stream `first_index + i` of the seed.
    """
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    if not lengths.all():
      raise UserError(f'Prompt {lengths.argmin() + 1} is empty. There is nothing to continue.')
    count, width = self._shape
    if lengths.max() > width:
      width = 1 << int(lengths.max() - 1).bit_length()
    padded = np.stack([np.pad(np.asarray(ids, np.int32), (width - len(ids), 0)) for ids in prompts])
    streams = np.arange(first_index, first_index + len(prompts), dtype=np.uint32)
    count = count or min(
      len(prompts), rows_that_fit(self._program, width + self._settings.max_steps)
    )
    inputs = (padded, lengths, streams)
    rows = map_rows(self._program, lambda part: self._sample(weights, *part), inputs, count)
    return [
      Example(
        input_ids=rows.tokens[row, real],
        loss_mask=(np.flatnonzero(real) >= width).astype(np.float32),
        logprobs=rows.logprobs[row, real],
        routed_experts=None if rows.routes is None else rows.routes[row, real],
      )
      for row, real in enumerate(rows.segment_ids > 0)
    ]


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

  def draw(logits: jax.Array, stream: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(settings.seed), stream), count)
    token = pick(logits, key, settings).astype(jnp.int32)
    return token, jax.nn.log_softmax(logits)[token]

  draw_rows = sharding.per_shard(jax.vmap(draw, (0, 0, None)), (_ROWS, _ROWS, None), [_ROWS] * 2)

  def step(carry: Any) -> Any:
    place, live, rows, logits, cache = carry

    def put(array: jax.Array, column: jax.Array) -> jax.Array:
      return jax.lax.dynamic_update_index_in_dim(array, column.astype(array.dtype), place, 1)

    token, logprob = draw_rows(logits, streams, place - width)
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
