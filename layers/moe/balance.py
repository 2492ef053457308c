"""The experts' loads, and the auxiliary load-balancing loss, for any router."""

import jax
import jax.numpy as jnp

from paxml_moe.base_layer import Context, Layer
from paxml_moe.base_layer.variables import ROUTING_WEIGHT
from paxml_moe.errors import check_choice
from paxml_moe.layers.moe.experts import Routing
from paxml_moe.metrics import Mean, Sum

EXPERT_LOAD = 'expert_load'


def token_loads(ids: jax.Array, num_experts: int) -> jax.Array:
  """[B, T, E]: how often each token of ids [B, T, K] visits each expert."""
  return (ids[..., None] == jnp.arange(num_experts)).sum(2, dtype=jnp.int32)


def report_load(router: Layer, ids: jax.Array, num_experts: int) -> jax.Array:
  """Returns how many tokens each expert got, [E], and makes that the router's `expert_load`.

  `Router` reports it wherever it is used, and `MixtureOfExperts` does so for a custom router.
  """
  load = token_loads(ids, num_experts).sum((0, 1))
  router.add_summary(EXPERT_LOAD, Sum(load))
  return load


def report_weights(router: Layer, routing: Routing, num_experts: int) -> None:
  """Reports each expert's mean routing weight [E], over the tokens that visit it."""
  chosen = routing.ids[..., None] == jnp.arange(num_experts)  # [B, T, K, E]
  weights = jnp.where(chosen, routing.weights[..., None].astype(jnp.float32), 0)
  visits = chosen.sum((0, 1, 2), dtype=jnp.int32)
  router.add_summary(ROUTING_WEIGHT, Mean(weights.sum((0, 1, 2)), visits))


def add_balance_loss(
  router: Layer,
  ids: jax.Array,
  probabilities: jax.Array,
  ctx: Context,
  weight: float,
  scope: str = 'row',
) -> None:
  """Adds weight * E * sum(share of load * mean probability). The sum is 1 / E for an even load.

  Args:
    router: The layer that reports it.
    ids: The expert ids [B, T, K], as `replayable` returned them.
    probabilities: The router's probabilities [B, T, E].
    ctx: Says which tokens are real.
    weight: The loss's weight. With 0 there is no such loss.
    scope: Loads are counted in each sequence ('row'), or over the global 'batch'.
  """
  check_choice('BALANCE_SCOPE', scope, ('row', 'batch'))
  if not weight:
    return
  num_experts = probabilities.shape[-1]
  loads = token_loads(ids, num_experts)

  def loss(loads: jax.Array, probabilities: jax.Array) -> jax.Array:
    total = loads.sum(-1, keepdims=True)
    return weight * (num_experts * (loads / jnp.where(total > 0, total, 1) * probabilities).sum(-1))

  if scope == 'batch':
    router.add_pooled_loss('balance_loss', loss, (loads, probabilities), ctx)
  else:
    # The loss is linear in the probabilities, so the mean of these per-token terms equals the mean
    # of the sequences' losses, weighted by their token counts.
    router.add_aux_loss('balance_loss', loss(loads.sum(1, keepdims=True), probabilities), ctx)
