"""The indexer of sparse attention: cheap scores for keys, a top-k mask, and its KL loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

from paxml_moe.kernels import precision

MASKED = -1e30

# A top-k cutoff: (the lowest score kept, a tie-breaker). A key with exactly that score is kept only
# if its distance from the last key is at least the tie-breaker.
_Threshold = tuple[jax.Array, jax.Array]


def index_scores(query: jax.Array, weights: jax.Array, key: jax.Array) -> jax.Array:
  """Σ_n weights · relu(query · key): from [B, T, N, H], [B, T, N] and [B, S, H] to [B, T, S]."""
  matches = precision.einsum('btnh,bsh->btns', query, key)
  return (jax.nn.relu(matches) * weights[..., None]).sum(2)


def keep_best(scores: jax.Array, visible: jax.Array, count: int) -> jax.Array:
  """Narrows the mask `visible` [..., S] to its `count` highest scores. Earlier keys win ties."""
  length = scores.shape[-1]
  if count >= length:
    return visible
  # Map the float32 scores to integers in the same order, with -0.0 equal to 0.0. Hidden keys get 0.
  sign = jnp.uint32(1 << 31)
  bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(scores), jnp.uint32)
  ranks = jnp.where(visible, jnp.where(bits >= sign, -bits, bits | sign), 0)
  earliness = jnp.arange(length - 1, -1, -1, dtype=jnp.uint32)

  def passes(threshold: _Threshold) -> jax.Array:
    return (ranks > threshold[0]) | (ranks == threshold[0]) & (earliness >= threshold[1])

  def try_bit(threshold: _Threshold, bit: Any) -> tuple[_Threshold, None]:
    raised = (threshold[0] | bit[0], threshold[1] | bit[1])
    enough = passes(raised).sum(-1, keepdims=True) >= count
    return jax.tree.map(functools.partial(jnp.where, enough), raised, threshold), None

  # Find, bit by bit, the highest threshold that `count` keys pass. `top_k` would sort every row.
  powers = [1 << bit for bit in reversed(range(32))]
  steps = [(power, 0) for power in powers] + [(0, power) for power in powers if power < length]
  zero = jnp.zeros_like(ranks[..., :1])
  threshold, _ = jax.lax.scan(try_bit, (zero, zero), np.array(steps, np.uint32))
  return visible & passes(threshold)


def divergence(attention: jax.Array, scores: jax.Array, kept: jax.Array) -> jax.Array:
  """KL(attention, renormalized ‖ softmax(scores)) over the kept keys: [B, T, S] to [B, T]."""
  attention = jnp.where(kept, attention, 0)
  target = attention / jnp.maximum(attention.sum(-1, keepdims=True), 1e-30)
  normalizer = jax.nn.logsumexp(jnp.where(kept, scores, MASKED), -1)
  return (xlogy(target, target) - target * scores).sum(-1) + target.sum(-1) * normalizer
