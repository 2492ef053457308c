"""Picks K experts for each token, given ranking scores [B, T, E] in which higher is better."""

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer
from paxml_moe.base_layer.variables import ExpertGroups
from paxml_moe.context import TOKEN_AXES
from paxml_moe.errors import UserError


class TopK(Layer):
  """Top-k routing, best first, limited to the best groups of consecutive experts.

  Attributes:
    num_groups: How many groups the experts form.
    groups_per_token: How many of them a token may use.
    group_rank_terms: A group is ranked by the sum of this many of its highest scores.
  """

  num_groups: int = 1
  groups_per_token: int = 1
  group_rank_terms: int = 2

  def __call__(self, ranks: jax.Array, top_k: int, ctx: Context) -> jax.Array:
    group_size, rest = divmod(ranks.shape[-1], self.num_groups)
    if rest or not 0 < self.groups_per_token <= self.num_groups:
      raise UserError(
        f'Cannot keep {self.groups_per_token} of {self.num_groups} equal groups of '
        f'{ranks.shape[-1]} experts.'
      )
    if not 0 < top_k <= (candidates := group_size * self.groups_per_token):
      raise UserError(f'Cannot pick {top_k} experts for each token from {candidates}.')
    if self.groups_per_token < self.num_groups:
      self.record('_groups', ExpertGroups(self.num_groups))

    def choose(ranks: jax.Array) -> jax.Array:
      if self.groups_per_token < self.num_groups:
        grouped = ranks.reshape(*ranks.shape[:-1], self.num_groups, group_size)
        group_ranks = jax.lax.top_k(grouped, min(self.group_rank_terms, group_size))[0].sum(-1)
        best = jax.lax.top_k(group_ranks, self.groups_per_token)[1]
        kept = (best[..., None] == jnp.arange(self.num_groups)).any(-2)
        ranks = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(ranks.shape)
      return jax.lax.top_k(ranks, top_k)[1]

    return sharding.per_shard(choose, (TOKEN_AXES,), TOKEN_AXES)(ranks)
