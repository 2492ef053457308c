"""The recurrence as Mosaic GPU kernels for Hopper. This imports Pallas, so import it late.

`prepare.py` turns each chunk into matrices that need no state, and `sweep.py` carries the state
through them. The backward pass repeats both, so it saves only the inputs. It then sweeps the
state's gradient backwards, and `gradients.py` finishes each chunk on its own.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.recurrence.gpu import gradients, prepare, sweep
from paxml_moe.kernels.recurrence.gpu.tiles import TILE
from paxml_moe.kernels.recurrence.tokens import Tokens


def scan(tokens: Tokens, state: Array, delta_rule: bool) -> tuple[Array, Array]:
  """`recurrence` on one device, in bfloat16. Zeros pad the length and the widths to whole tiles."""
  (_, length, _, value_dims), key_dims = tokens.value.shape, tokens.key.shape[3]

  def padded(x: Array, *axes: int) -> Array:
    return jnp.pad(x, [(0, -size % TILE * (axis in axes)) for axis, size in enumerate(x.shape)])

  query, key, value = (padded(x, 1, 3) for x in tokens[:3])
  if tokens.log_decay.shape[3] > 1:
    log_decay = padded(tokens.log_decay, 1, 3)
  else:
    log_decay = padded(tokens.log_decay, 1)
  whole_tiles = Tokens(query, key, value, padded(tokens.beta, 1), log_decay)
  reads, state = _scan(delta_rule, whole_tiles, padded(state, 2, 3))
  return reads[:, :length, :, :value_dims], state[..., :key_dims, :value_dims]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(delta_rule: bool, tokens: Tokens, state: Array) -> tuple[Array, Array]:
  return _forward(delta_rule, tokens, state)[0]


@jax.jit(static_argnums=0, inline=True)  # Identical layers share one trace.
def _forward(delta_rule: bool, tokens: Tokens, state: Array) -> tuple[tuple[Array, Array], Any]:
  swept = sweep.reads(prepare.prepared(tokens, delta_rule), tokens.value, state)
  return (swept.result, swept.state), (tokens, state)


@jax.jit(static_argnums=0, inline=True)
def _backward(delta_rule: bool, saved: Any, grads: tuple[Array, Array]) -> tuple[Tokens, Array]:
  # Without the barrier, XLA would keep the forward pass's prepared chunks until now.
  (tokens, state), grads = jax.lax.optimization_barrier((saved, grads))
  chunks = prepare.prepared(tokens, delta_rule)
  forward = sweep.states(chunks, tokens.value, state)
  backward = sweep.state_gradients(chunks, *grads)
  return gradients.of_tokens(tokens, delta_rule, forward, backward, grads[0]), backward.state


_scan.defvjp(_forward, _backward)
