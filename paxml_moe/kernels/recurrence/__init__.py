"""The linear recurrence of Gated DeltaNet, Kimi's delta attention and Mamba-2, on a mesh.

`tokens.py` defines it. `chunked.py` computes it in XLA, and `gpu/` in kernels for Hopper.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import op_spec, precision
from paxml_moe.kernels.recurrence.choice import RecurrenceSpec
from paxml_moe.kernels.recurrence.tokens import Tokens, step

STATE_AXES = ('batch', 'heads', None, None)
_KEY_AXES, _VALUE_AXES = (*TOKEN_AXES, 'kv_heads'), (*TOKEN_AXES, 'heads')
_Scan = Callable[[Tokens, Array], tuple[Array, Array]]


def recurrence(
  tokens: Tokens, state: Array, delta_rule: bool, chunk_size: int
) -> tuple[Array, Array]:
  """Runs the recurrence over T tokens. Matmuls are in the values' dtype, and sum in float32.

  Args:
    tokens: The inputs.
    state: [B, H, K, V] float32, before the first token.
    delta_rule: Whether a write replaces what the state holds under its key, or adds to it.
    chunk_size: The tokens that XLA processes in parallel. It affects only rounding.

  Returns:
    What each token reads, [B, T, H, V], and the state after the last.
  """
  is_split = bool(sharding.mesh_axes('length'))
  group_size = tokens.value.shape[2] // tokens.key.shape[2]
  if tokens.value.shape[1] == 1 and not is_split:
    scan: _Scan = functools.partial(step, delta_rule=delta_rule)
  else:
    scan = op_spec.select(RecurrenceSpec.of(tokens, delta_rule, chunk_size)).code

  def local(*arrays: Array) -> tuple[Array, Array]:
    tokens, state = Tokens(*arrays[:-1]), arrays[-1]
    heads = tokens.value.shape[2]
    if tokens.key.shape[2] * group_size != heads:  # The mesh splits value heads, but not key heads.
      shared = (sharding.shard_index('heads') * heads + jnp.arange(heads)) // group_size
      tokens = tokens._replace(query=tokens.query[:, :, shared], key=tokens.key[:, :, shared])
    return _across_shards(scan, tokens, state) if is_split else scan(tokens, state)

  in_axes = (_KEY_AXES, _KEY_AXES, _VALUE_AXES, _VALUE_AXES, _VALUE_AXES, STATE_AXES)
  return sharding.per_shard(local, in_axes, [_VALUE_AXES, STATE_AXES])(*tokens, state)


def _across_shards(scan: _Scan, tokens: Tokens, state: Array) -> tuple[Array, Array]:
  """`scan` under context parallelism, without waiting for the previous shard's final state.

  A shard's outputs and final state are affine in its initial state. To find the linear part, the
  scan gets K extra value channels, whose state starts as the identity and whose values are zero.
  The shards then all-gather these affine maps, and each composes those that come before it.
  """
  (key_dims, value_dims), dtype = state.shape[-2:], tokens.value.dtype
  probe = jnp.eye(key_dims, value_dims + key_dims, value_dims)
  probe = jnp.broadcast_to(probe, (*state.shape[:2], *probe.shape))
  widened = jnp.pad(tokens.value, [(0, 0)] * 3 + [(0, key_dims)])
  reads, transition = scan(tokens._replace(value=widened), probe)

  def apply_shard(state: Array, transition: Array) -> tuple[Any, Array]:
    written, kept = jnp.split(transition, [value_dims], axis=-1)
    return written + precision.precise_matmul(kept, state, dtype, jax.lax.Precision.HIGHEST), state

  transitions = jax.lax.all_gather(transition, sharding.mesh_axes('length'))
  state, entering = jax.lax.scan(apply_shard, state, transitions)
  own, inherited = jnp.split(reads, [value_dims], axis=-1)
  entered = entering[sharding.shard_index('length')]
  reads = own + precision.matmul_in(dtype, inherited.swapaxes(1, 2), entered).swapaxes(1, 2)
  return reads.astype(dtype), state
