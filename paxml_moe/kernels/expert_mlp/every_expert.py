"""The expert MLP for a decoding step: every expert runs on every token.

A batch that is small, but reaches most experts, takes as long as reading their weights. So dense
matmuls cost nothing extra, and the tokens need no sort, gather or scatter.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from paxml_moe.kernels import backend
from paxml_moe.kernels.expert_mlp.params import Bank, Routing, Transposed
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.sharding import Stored
from paxml_moe.sharding.storage import map_weights

# With more tokens than this, the matmuls take longer than reading their weights: on an H100 in
# bfloat16, and on a CPU in float32.
_MOST_TOKENS, _MOST_TOKENS_ON_CPU = 256, 32


class EveryExpert(Kernels):
  """Selects this back end."""


def suits(tokens: int, top_k: int, experts: int, dtype: DTypeLike) -> bool:
  """Whether this beats sorting: the tokens are few, but with even routing each expert has one."""
  most = _MOST_TOKENS
  # In bfloat16, a CPU would upcast every expert's weights in every step.
  if backend.current().name == 'cpu':
    most = _MOST_TOKENS_ON_CPU if dtype == jnp.float32 else 0
  return tokens <= most and tokens * top_k >= experts


def picked(routing: Routing, experts: Bank) -> tuple[Routing, Bank]:
  """A bank with one expert for each of the N × K choices, and the routing into it.

  Of quantized experts, it unpacks only the chosen ones.
  """
  chosen = jnp.maximum(routing.ids, 0).reshape(-1)

  def pick(weight: Stored) -> Stored:
    if weight.axes[0] != 'experts':
      return weight
    return weight.replace(
      value=weight.in_stack.take(chosen) if weight.in_stack else weight.value[chosen]
    )

  ids = jnp.where(routing.ids < 0, -1, jnp.arange(len(chosen)).reshape(routing.ids.shape))
  return Routing(ids, routing.weights), map_weights(pick, experts)


def run(tokens: Array, routing: Routing, experts: Bank) -> Array:
  """The result [N, D] for `tokens` [N, D]."""
  is_chosen = routing.ids == jnp.arange(experts.shape[0])[:, None, None]  # [E, N, K]
  visits = is_chosen.sum(-1, keepdims=True)
  weights = jnp.where(is_chosen, routing.weights, 0).sum(-1, keepdims=True) / jnp.maximum(visits, 1)
  return experts(_AllPairs(visits, weights), tokens)


@dataclasses.dataclass(frozen=True)
class _AllPairs:
  """`Rows` as [E, N, ...]. Tokens and outputs are [N, D]."""

  visits: Array  # [E, N, 1]; how many of a token's choices are this expert.
  weights: Array  # [E, N, 1]; the mean routing weight of those choices.

  def matmul(self, x: Array, *matrices: Stored) -> list[Array]:
    # With the experts as a batch axis of both operands, XLA does not transpose the weights.
    x = jnp.broadcast_to(x, (len(self.visits), *x.shape[-2:]))
    return [jnp.einsum(f'eni,e{_letters(weight)}->eno', x, weight.value) for weight in matrices]

  def look_up(self, vectors: Stored) -> Array:
    return jnp.broadcast_to(vectors.value[:, None], (*self.visits.shape[:2], vectors.shape[-1]))

  def weigh(self, hidden: Array) -> Array:
    return (hidden * self.weights).astype(hidden.dtype)

  def output(self, hidden: Array, matrices: Stored) -> Array:
    return jnp.einsum(f'eni,e{_letters(matrices)}->no', self._visited(hidden), matrices.value)

  def output_bias(self, vectors: Stored) -> Array:
    return self._visited(self.weigh(self.look_up(vectors))).sum(0)

  def _visited(self, hidden: Array) -> Array:
    return jnp.where(self.visits > 0, hidden * self.visits.astype(hidden.dtype), 0)


def _letters(matrices: Stored) -> str:
  return 'oi' if isinstance(matrices, Transposed) else 'io'
