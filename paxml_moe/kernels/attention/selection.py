"""Scoring keys cheaply, keeping the best, and measuring how well the scores foretell attention."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

MASKED = -1e30


def index_scores(query: jax.Array, weights: jax.Array, key: jax.Array) -> jax.Array:
  """Σ_n weights · relu(query · key): from [B, T, N, H], [B, T, N] and [B, S, H] to [B, T, S]."""
  matches = jnp.einsum('btnh,bsh->btns', query, key, preferred_element_type=jnp.float32)
  return (jax.nn.relu(matches) * weights[..., None]).sum(2)


def keep_best(scores: jax.Array, visible: jax.Array, count: int) -> jax.Array:
  """Narrows `visible` [..., S] to its `count` highest float32 scores. The earliest win a tie."""
  if count >= scores.shape[-1]:
    return visible
  # Integers in the order of the scores, with -0.0 equal to 0.0, and 0 for what is hidden.
  sign = jnp.uint32(1 << 31)
  bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(scores), jnp.uint32)
  ranks = jnp.where(visible, jnp.where(bits >= sign, -bits, bits | sign), 0)

  # The lowest rank that is kept, found bit by bit: `top_k` would sort every row.
  def try_bit(index: jax.Array, lowest: jax.Array) -> jax.Array:
    raised = lowest | (sign >> index.astype(jnp.uint32))
    return jnp.where((ranks >= raised).sum(-1, keepdims=True) >= count, raised, lowest)

  lowest = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros_like(ranks[..., :1]))
  above, tied = ranks > lowest, ranks == lowest
  room = count - above.sum(-1, keepdims=True)
  return visible & (above | tied & (tied.cumsum(-1) <= room))


def divergence(attention: jax.Array, scores: jax.Array, kept: jax.Array) -> jax.Array:
  """KL(attention, renormalized ‖ softmax(scores)) over the kept keys: [B, T, S] to [B, T]."""
  attention = jnp.where(kept, attention, 0)
  target = attention / jnp.maximum(attention.sum(-1, keepdims=True), 1e-30)
  predicted = jax.nn.log_softmax(jnp.where(kept, scores, MASKED))
  return (xlogy(target, target) - target * predicted).sum(-1)
