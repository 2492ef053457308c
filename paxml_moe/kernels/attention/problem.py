"""A small call of attention on one device, and its formula, for checking kernels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from paxml_moe.kernels.attention import ring
from paxml_moe.kernels.attention.ring import Inputs, Kernel, KeyValues
from paxml_moe.kernels.op_spec import Case

# Each test sequence's document boundaries, as fractions of its length. All avoid the tiles' edges.
_EDGES = ((0.1, 0.7), (0.55, 0.97))


@dataclasses.dataclass(frozen=True)
class AttentionProblem:
  """Random sequences of packed documents, on which to check an output and all its gradients.

  Attributes:
    length: The queries of a sequence.
    earlier_keys: How many keys come before those of the queries, as in context parallelism.
    in_ring: Whether the earlier keys, as many as the queries, get their own call, as in a ring.
  """

  dtype: str
  heads_per_key: int
  head_dims: int
  value_dims: int
  length: int
  earlier_keys: int = 0
  in_ring: bool = False
  window: int | None = None
  has_sinks: bool = False
  key_heads: int = 2
  edges: Sequence[Sequence[float]] = _EDGES

  def case(self, kernels: Sequence[Kernel]) -> Case:
    """A check of all these kernels on the same inputs."""
    return Case(
      op=lambda *inputs: [self._results(kernel, *inputs) for kernel in kernels],
      formula=lambda *inputs: [_with_gradients(self._formula, *inputs)] * len(kernels),
      make_inputs=self._make_inputs,
      precision=self.dtype,
    )

  @property
  def _groups(self) -> Any:
    positions = np.arange(self.earlier_keys + self.length)
    edges = np.array(self.edges)[..., None] * len(positions)
    return np.asarray(1 + np.sum(positions > edges, axis=1), np.int32)

  def _make_inputs(self, random: np.random.Generator) -> list[Any]:
    def normal(*shape: int, scale: float = 1) -> np.ndarray:
      return (scale * random.standard_normal(shape, np.float32)).astype(self.dtype)

    heads = self.key_heads * self.heads_per_key
    queries, keys = (len(self.edges), self.length, heads), (*self._groups.shape, self.key_heads)
    query = normal(*queries, self.head_dims, scale=self.head_dims**-0.5)
    key, value = normal(*keys, self.head_dims), normal(*keys, self.value_dims)
    # With a logit near 4, an attention sink weighs as much as some tens of keys.
    sinks = 4 + random.standard_normal(heads, np.float32)
    return [query, key, value, sinks if self.has_sinks else None, normal(*queries, self.value_dims)]

  def _results(self, kernel: Kernel, *inputs: Any) -> tuple[Any, ...]:
    groups, first = self._groups, self.earlier_keys

    def attend(query: Array, key: Array, value: Array, sinks: Array | None) -> Array:
      keys = KeyValues(key, value, groups)
      return kernel.attend(Inputs(query, groups[:, first:], keys, first, self.window), sinks)

    if self.in_ring:
      return _in_two_parts(kernel, groups, *inputs)
    return _with_gradients(attend, *inputs)

  def _formula(self, query: Array, key: Array, value: Array, sinks: Array | None) -> Array:
    groups, positions = jnp.asarray(self._groups), jnp.arange(key.shape[1])
    distance = positions[self.earlier_keys :, None] - positions
    is_seen = groups[:, self.earlier_keys :, None] == groups[:, None]
    is_seen &= (distance >= 0) & (distance < (self.window or len(positions)))

    @jax.checkpoint  # Keeps only one head's logits in memory.
    def of_head(head: Array) -> Array:
      key_head = head // self.heads_per_key
      scores = jnp.where(is_seen, jnp.exp(query[:, :, head] @ key[:, :, key_head].mT), 0)
      total = scores.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks[head]))
      return scores / total @ value[:, :, key_head]

    return jnp.moveaxis(jax.lax.map(of_head, jnp.arange(query.shape[2])), 0, 2)


def _with_gradients(attend: Any, *inputs: Any) -> tuple[Any, ...]:
  output, pullback = jax.vjp(attend, *inputs[:-1])
  return output, *pullback(inputs[-1])


def _in_two_parts(kernel: Kernel, groups: Array, *inputs: Any) -> tuple[Any, ...]:
  """Ring attention's work on one device, for queries at the second half of the keys' positions."""
  query, key, value, sinks, grad = inputs
  halves = (jnp.split(x, 2, axis=1) for x in (key, value, groups))
  earlier, own = (KeyValues(*arrays) for arrays in zip(*halves, strict=True))
  parts = Inputs(query, own.groups, earlier, query.shape[1]), Inputs(query, own.groups, own)
  final = ring.finish(ring.merge(*map(kernel.attend_part, parts)), sinks, query.dtype)
  d_queries, *d_keys = zip(*(kernel.part_gradients(x, final, grad) for x in parts), strict=True)
  d_key, d_value = (jnp.concatenate(terms, axis=1) for terms in d_keys)
  return final.output, sum(d_queries), d_key, d_value, ring.sink_gradient(sinks, final, grad)
