"""The inputs of the linear recurrence, and the recurrence itself, one token at a time.

Each value head has a state S [K, V]. A token decays it, writes S += key uᵀ, and then reads
Sᵀ query. With the delta rule, u = beta * (value - Sᵀ key), and otherwise u = beta * value.

Shapes: B sequences of T tokens, G key heads of width K, and H value heads of width V.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

FORGET = -1e4  # A log decay that erases the state. Unlike -inf, it keeps sums finite.


class Tokens(NamedTuple):
  """Neighbouring value heads share a key head."""

  query: Array  # [B, T, G, K]
  key: Array  # [B, T, G, K]. Of unit length for the delta rule.
  value: Array  # [B, T, H, V]
  beta: Array  # [B, T, H] float32: the strength of each write, above 0.
  log_decay: Array  # [B, T, H, K or 1] float32, from `FORGET` to 0: by key channel, or for all.


def step(token: Tokens, state: Array, delta_rule: bool) -> tuple[Array, Array]:
  """What a token (T = 1) reads, and the next state [B, H, K, V].

  It reads the state once, and then rewrites it in place.
  """
  query, key, value, beta, log_decay = (x[:, 0].astype(jnp.float32) for x in token)
  query, key = (jnp.repeat(x, value.shape[1] // x.shape[1], 1) for x in (query, key))
  decay = jnp.exp(log_decay)
  probes = jnp.stack([query, key], -2) * decay[..., None, :]
  found = jnp.matmul(probes, state, precision=jax.lax.Precision.HIGHEST)
  written = beta[..., None] * (value - found[..., 1, :] if delta_rule else value)
  reads = found[..., 0, :] + (query * key).sum(-1, keepdims=True) * written
  state = decay[..., None] * state + key[..., None] * written[..., None, :]
  return reads[:, None].astype(token.value.dtype), state
