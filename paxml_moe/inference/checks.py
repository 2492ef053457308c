"""Checks that a model is causal, and that decoding agrees with a full forward pass.

Both checks run in float32, with no quantization and no dropped tokens, so that any difference
beyond rounding is a bug. They raise a `UserError`, or return the measured error as text.
"""

import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.base_layer import template_tree
from paxml_moe.base_task import Decode
from paxml_moe.context import TOKEN_AXES
from paxml_moe.data.batch import ROUTE_LIVE, Batch
from paxml_moe.errors import UserError
from paxml_moe.inference.batching import map_rows
from paxml_moe.inference.decode_loop import Decoder, Tokens
from paxml_moe.inference.engine import Engine, Request
from paxml_moe.inference.scoring import Scorer, checked_batch
from paxml_moe.model.initialization import random_weights
from paxml_moe.model.model import Weights, step_key
from paxml_moe.program import Program
from paxml_moe.templates import is_built_in
from paxml_moe.training.step.objective import context_of
from paxml_moe.weights import Normal

_log = logging.getLogger(__name__)
_ROWS = 16
_PROMPT, _NEW_TOKENS = 16, 16
_EXACT_SETTINGS = {
  'fprop_dtype': 'float32',
  'matmul_dtype': None,
  'token_dtype': None,
  'gradient_quantization': None,
  'drop_overflow': False,
}
_SMALL = 0.1  # For the checks, 1D weights within ± this are replaced by random ones with this std.
_LEAK_TOLERANCE = 1e-3  # The causality check's tolerance, relative to the mean hidden-state norm.
# How far log-probabilities from decoding may differ from a full forward pass's, as RMS error over
# their standard deviation. It is wide enough for a layer that always computes in bfloat16.
_DECODING_TOLERANCE = 1e-2
_MOST_FLIPPED_ROUTES = 0.05  # The fraction of routing choices that rounding may change.


def check_model(program: Program) -> None:
  """Both checks, on random weights, unless the task declares that its model is not causal."""
  if not program.task.causal:
    _log.info('CAUSAL is False, so neither causality nor decoding is checked.')
    return
  weights = program.loaded(program.blueprint, None)
  check_causality(program, weights)
  check_decoding(program, weights, program.task.decode.use_cache)
  _log.info('Checked: the model is causal, and decoding matches a full forward pass.')


def check_causality(program: Program, weights: Weights) -> str:
  """Checks that no hidden state depends on later tokens, or on another packed document."""
  exact, weights = _exact(program), _without_zeros(program, weights)
  length, vocab_size = program.seq_len, program.blueprint.vocab_size
  random, places = np.random.default_rng(0), np.arange(length)
  ids = random.integers(vocab_size, size=(_ROWS, length))
  other_ids = (ids + random.integers(1, max(vocab_size, 2), ids.shape)) % vocab_size
  # Each sequence is split at a different position, so that some splits fall inside a layer's chunks
  # or sliding windows.
  in_second = places > random.integers(max(length // 2, 1), size=(_ROWS, 1))
  is_later = places > np.linspace(0, length - 2, _ROWS).round()[:, None]

  def forward(weights: Weights, batch: Batch) -> jax.Array:
    batch = jax.tree.map(lambda field: sharding.constrain(field, TOKEN_AXES), batch)
    return exact.model(weights, context_of(batch, step=1), key=step_key(0, 1)).readout.hidden

  compiled = functools.partial(exact.jit(forward), weights)

  def hidden_states(ids: np.ndarray) -> np.ndarray:
    with jax.default_matmul_precision('highest'):
      batch = checked_batch(program.blueprint.limits, ids, 1 + in_second)
      return map_rows(exact, compiled, batch, _ROWS)

  before, worst = hidden_states(ids), 0.0
  size = np.linalg.norm(before, axis=-1).mean()
  for source, is_changed in ('later tokens', is_later), ('other documents', ~in_second):
    change = hidden_states(np.where(is_changed, other_ids, ids)) - before
    by_row = np.where(is_changed, 0, np.linalg.norm(change, axis=-1)).max(1) / size
    # Ignore the worst sequence, since rounding alone can flip a near-tie between experts.
    if (leak := np.sort(by_row)[-2]) > _LEAK_TOLERANCE:
      raise UserError(
        f"The model is not causal: a token's hidden state changes by {leak:.1%} with {source} in "
        f'the batch.{_suspects(program)} A layer may use only the earlier tokens that have the '
        'same ctx.segment_ids. If this is meant, as in expert-choice routing, set CAUSAL=False.'
      )
    worst = max(worst, leak)
  return f'leak {worst:.1e}'


def check_decoding(program: Program, weights: Weights, use_cache: bool) -> str:
  """Checks that sampled tokens get the same log-probabilities as in a full forward pass."""
  exact, weights = _exact(program), _without_zeros(program, weights)
  advice = (
    'Give each layer that mixes tokens a cache (docs/extending.md), or set DECODE_CACHE=False to '
    'recompute the whole sequence for each new token.'
    if use_cache
    else 'A layer must ignore padding, where ctx.segment_ids is 0.'
  )
  with jax.default_matmul_precision('highest'):  # By default, TPU matmuls round to bfloat16.
    try:
      rows, is_real, is_new = _sample(exact, weights, use_cache)
    except (AssertionError, IndexError, TypeError, ValueError) as error:
      raise UserError(f'Decoding fails: {error}\n{_suspects(program).strip()} {advice}') from error
    scored = _score(exact, weights, rows, is_real)[is_new]
  sampled = rows.logprobs[is_new]
  gap = np.sqrt(np.mean(np.square(sampled - scored)))
  # NaN or infinite scores are not a decoding bug. Training reports them.
  if np.isfinite(scored).all() and not gap <= _DECODING_TOLERANCE * scored.std() + 1e-6:
    raise UserError(
      f'Decoding differs from scoring by up to {np.abs(sampled - scored).max():.2g} nats a token.'
      f'{_suspects(program)} {advice}'
    )
  return f'logprobs {gap:.1e}'


def custom_layers(program: Program) -> list[str]:
  """The names of the model's classes that are not built in."""
  builders = map(template_tree.builder_of, template_tree.walk(program.task.model))
  custom = (builder for builder in builders if not is_built_in(builder))
  return list(dict.fromkeys(getattr(builder, '__name__', repr(builder)) for builder in custom))


def _suspects(program: Program) -> str:
  names = custom_layers(program)
  return f' Its custom layers are: {", ".join(names)}.' if names else ''


def _sample(program: Program, weights: Weights, use_cache: bool) -> tuple[Tokens, np.ndarray, Any]:
  """Samples from random prompts. Returns the right-padded samples, and masks of all and new tokens.

  The prompts outnumber the slots, so that some take over the slot of a finished sample.
  """
  steps = min(_NEW_TOKENS, max(program.seq_len // 2, 1))
  width, vocab_size = min(_PROMPT, max(program.seq_len - steps, 1)), program.blueprint.vocab_size
  random, size = np.random.default_rng(0), width + steps
  requests = {
    row: Request(random.integers(vocab_size, size=1 + row % width), [row], steps, vocab_size)
    for row in range(_ROWS)
  }
  engine = Engine(program, Decoder(program.model, Decode(steps, use_cache=use_cache), stops=()))
  samples = [sample for sample in engine.run(weights, requests, _ROWS // 2, size) if sample.is_done]

  def stack(*arrays: np.ndarray) -> np.ndarray:
    return np.stack([np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays])

  starts, places = np.array([[len(sample.parts[0].ids)] for sample in samples]), np.arange(size)
  is_real = places < starts + steps
  rows = jax.tree.map(stack, *(sample.tokens for sample in samples))
  return rows, is_real, is_real & (places >= starts)


def _score(program: Program, weights: Weights, rows: Tokens, is_real: np.ndarray) -> np.ndarray:
  """[B, S]: the log-probability of each token that `_sample` returned, from a full forward pass."""
  score = functools.partial(Scorer(program, _ROWS), weights, rows.ids, is_real.astype(np.int32))
  if rows.routes is None:
    scores = score()
  else:
    # Routes filled with ROUTE_LIVE leave the choice of experts to the router. Passing them, and not
    # None, lets this call share a compilation with the call that forces routes.
    scores = score(np.full_like(rows.routes, ROUTE_LIVE))
    assert scores.routed_experts is not None
    is_flipped = (np.sort(scores.routed_experts) != np.sort(rows.routes)).any(-1)
    # In a deep model, rounding flips some near-ties between experts, and each flip changes all
    # later scores. If only a few flipped, score again with the routes that sampling took.
    if 0 < is_flipped[is_real].mean() <= _MOST_FLIPPED_ROUTES:
      scores = score(rows.routes)
  return np.pad(scores.logprobs, [(0, 0), (1, 0)])


def _exact(program: Program) -> Program:
  return program.with_module(template_tree.with_settings(program.task.model, _EXACT_SETTINGS))


def _without_zeros(program: Program, weights: Weights) -> Weights:
  """Randomizes zero matrices and near-zero vectors, as a zero gate would hide a faulty layer."""
  blueprint = program.blueprint
  own = {path: weights[path] for path in blueprint.weights}
  candidates = {
    path: dataclasses.replace(spec, init=Normal(_SMALL))
    for path, spec in blueprint.without(blueprint.adapter_paths).weights.items()
    if spec.role == 'trained'
  }

  def are_small(weights: Weights) -> Weights:
    return {
      path: jnp.abs(weights[path]).max() <= (_SMALL if len(spec.shape) < 2 else 0)
      for path, spec in candidates.items()
    }

  is_small = jax.device_get(program.jit(are_small)(own))
  shardings = {path: program.shardings.weights[path] for path in candidates if is_small[path]}
  return own | random_weights(dataclasses.replace(blueprint, weights=candidates), shardings, seed=0)
