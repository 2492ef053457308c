"""The indexer's maths: scoring keys cheaply, keeping the top k, and its KL loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

from paxml_moe.kernels import precision

MASKED = -1e30

_Bar = tuple[jax.Array, jax.Array]  # A rank, and how early a key of just that rank has to be.


def index_scores(query: jax.Array, weights: jax.Array, key: jax.Array) -> jax.Array:
  """Σ_n weights · relu(query · key): from [B, T, N, H], [B, T, N] and [B, S, H] to [B, T, S]."""
  matches = precision.einsum('btnh,bsh->btns', query, key)
  return (jax.nn.relu(matches) * weights[..., None]).sum(2)


def keep_best(scores: jax.Array, visible: jax.Array, count: int) -> jax.Array:
  """Keeps of `visible` [..., S] its `count` highest float32 scores. The earliest win a tie."""
  length = scores.shape[-1]
  if count >= length:
    return visible
  # Integers in the order of the scores, with -0.0 equal to 0.0, and 0 for what is hidden.
  sign = jnp.uint32(1 << 31)
  bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(scores), jnp.uint32)
  ranks = jnp.where(visible, jnp.where(bits >= sign, -bits, bits | sign), 0)
  earliness = jnp.arange(length - 1, -1, -1, dtype=jnp.uint32)

  def reach(bar: _Bar) -> jax.Array:
    return (ranks > bar[0]) | (ranks == bar[0]) & (earliness >= bar[1])

  def try_bit(bar: _Bar, bit: Any) -> tuple[_Bar, None]:
    raised = (bar[0] | bit[0], bar[1] | bit[1])
    enough = reach(raised).sum(-1, keepdims=True) >= count
    return jax.tree.map(functools.partial(jnp.where, enough), raised, bar), None

  # The highest bar that `count` keys reach, found bit by bit. `top_k` would sort every row.
  powers = [1 << bit for bit in reversed(range(32))]
  steps = [(power, 0) for power in powers] + [(0, power) for power in powers if power < length]
  zero = jnp.zeros_like(ranks[..., :1])
  bar, _ = jax.lax.scan(try_bit, (zero, zero), np.array(steps, np.uint32))
  return visible & reach(bar)


def divergence(attention: jax.Array, scores: jax.Array, kept: jax.Array) -> jax.Array:
  """KL(attention, renormalized ‖ softmax(scores)) over the kept keys: [B, T, S] to [B, T]."""
  attention = jnp.where(kept, attention, 0)
  target = attention / jnp.maximum(attention.sum(-1, keepdims=True), 1e-30)
  normalizer = jax.nn.logsumexp(jnp.where(kept, scores, MASKED), -1)
  return (xlogy(target, target) - target * scores).sum(-1) + target.sum(-1) * normalizer
