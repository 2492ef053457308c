"""The rule by which forced expert ids replace a router's own."""

from typing import Any

import jax
import jax.numpy as jnp

from paxml_moe.context import Context
from paxml_moe.data.batch import NO_EXPERT, ROUTE_LIVE
from paxml_moe.metrics import Mean


def choose_routes(layer: Any, live: jax.Array, forced: jax.Array | None, ctx: Context) -> jax.Array:
  """Merges live and forced ids [B, T, K], and reports on `layer` how far they disagree."""
  real = ctx.token_mask[..., None]
  if forced is not None:
    live_too = (forced[..., :, None] == live[..., None, :]).any(-1)
    layer.add_summary('replay_mismatch', Mean.of(~live_too, real & (forced >= 0)))
    live = jnp.where(forced == ROUTE_LIVE, live, forced)
  return jnp.where(real, live, NO_EXPERT)
