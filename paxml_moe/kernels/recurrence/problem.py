"""A small call of the recurrence on one device, and its formula, for checking kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from paxml_moe.kernels.op_spec import Case
from paxml_moe.kernels.recurrence.tokens import FORGET, Tokens, step

_STARTS = ((0.1, 0.7), (0.97,))  # Where each sequence's documents start, as shares of its length.


@dataclasses.dataclass(frozen=True)
class RecurrenceProblem:
  """Packed documents that continue a given state. Memories last from one token to thousands."""

  dtype: str
  heads_per_key: int
  key_dims: int
  value_dims: int
  delta_rule: bool
  decays_by_channel: bool
  length: int
  key_heads: int = 2
  starts: tuple[tuple[float, ...], ...] = _STARTS

  def case(self, scan: Callable[[Tokens, Array], tuple[Array, Array]]) -> Case:
    """A check of the reads, the last state, and the gradients of all the inputs."""
    op, formula = (functools.partial(_with_gradients, one) for one in (scan, self._token_by_token))
    return Case(op, formula, self._make_inputs, self.dtype)

  def _make_inputs(self, random: np.random.Generator) -> list[Any]:
    def normal(*shape: int) -> np.ndarray:
      return random.standard_normal(shape, np.float32)

    rows, heads = (len(self.starts), self.length), self.key_heads * self.heads_per_key
    # Keys point partly the same way, as trained ones do. Random ones would barely overlap.
    query, key = normal(2, *rows, self.key_heads, self.key_dims) + normal(self.key_dims)
    query, key = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (query, key))
    value, d_reads = normal(2, *rows, heads, self.value_dims).astype(self.dtype)
    channels = self.key_dims if self.decays_by_channel else 1
    rates = np.geomspace(1e-4, 1, channels * heads).reshape(channels, heads).T
    log_decay = (-rates * np.exp(normal(*rows, heads, channels))).astype(np.float32)
    for sequence, shares in zip(log_decay, self.starts, strict=True):
      sequence[[int(share * self.length) for share in shares]] = FORGET
    beta = 1 / (1 + np.exp(normal(*rows, heads)))
    state, d_state = normal(2, rows[0], heads, self.key_dims, self.value_dims)
    tokens = Tokens(query.astype(self.dtype), key.astype(self.dtype), value, beta, log_decay)
    return [tokens, state, (d_reads, d_state)]

  def _token_by_token(self, tokens: Tokens, state: Array) -> tuple[Array, Array]:
    @jax.checkpoint
    def advance(state: Array, token: Tokens) -> tuple[Array, Array]:
      return step(token, state, self.delta_rule)[::-1]

    state, reads = jax.lax.scan(
      advance, state, Tokens(*(x[:, :, None].swapaxes(0, 1) for x in tokens))
    )
    return reads[:, :, 0].swapaxes(0, 1), state


def _with_gradients(scan: Any, tokens: Tokens, state: Array, grads: Any) -> Any:
  results, pullback = jax.vjp(scan, tokens, state)
  d_tokens, d_state = pullback(grads)
  # A row of each result is judged on its own, and one number alone may be near zero by chance.
  d_log_decay = d_tokens.log_decay.reshape(len(state), -1)
  d_tokens = d_tokens._replace(beta=d_tokens.beta.mT, log_decay=d_log_decay)
  return results, d_tokens, d_state
