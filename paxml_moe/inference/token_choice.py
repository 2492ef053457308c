"""Samples one token from a sequence's logits, with temperature, top-k and top-p."""

import jax
import jax.numpy as jnp

from paxml_moe.base_task import Decode


def pick(logits: jax.Array, key: jax.Array, settings: Decode) -> jax.Array:
  """The id that `settings` sample from logits [V]."""
  if settings.temperature == 0:
    return logits.argmax()
  logits /= settings.temperature
  if settings.top_k is None:
    return _from_nucleus(logits, key, settings.top_p or 1)
  logits, ids = jax.lax.top_k(logits, min(settings.top_k, len(logits)))
  return ids[_from_nucleus(logits, key, settings.top_p or 1)]


def _from_nucleus(logits: jax.Array, key: jax.Array, top_p: float) -> jax.Array:
  """Samples among the fewest likeliest tokens whose probabilities reach `top_p`, with no sort.

  Each logit gets Gumbel noise, so the largest sum within any set of tokens is a sample from that
  set. A candidate is outside the nucleus if the likelier tokens reach `top_p` without it. The
  nucleus then lies among those, so they become the set. That takes about 1 / `top_p` passes.
  """
  noisy = logits + jax.random.gumbel(key, logits.shape, logits.dtype)
  if top_p == 1:
    return noisy.argmax()
  probabilities, ids = jax.nn.softmax(logits), jnp.arange(len(logits))

  def likelier_than(token: jax.Array) -> jax.Array:
    return (logits > logits[token]) | (logits == logits[token]) & (ids < token)

  return jax.lax.while_loop(
    lambda token: probabilities.sum(where=likelier_than(token)) >= top_p,
    lambda token: jnp.where(likelier_than(token), noisy, -jnp.inf).argmax(),
    noisy.argmax(),
  )
