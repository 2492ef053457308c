"""`Context`: the token ids, segments and positions that layers get along with activations."""

from typing import Self

import jax
from flax import struct

TOKEN_AXES = ('batch', 'length')
HIDDEN_AXES = ('batch', 'length', 'embed')


@struct.dataclass
class Context:
  """The token ids, segment ids and positions of B packed sequences of T tokens.

  Decoding has two kinds of call. A prefill has one left-padded prompt in each sequence. Each later
  call has one new token for each sequence, at a position of its own. `full` then describes all S
  positions of the cache, from position 0, with segment 0 on those that are yet to be generated.

  `step` and `token_index` are None outside training.
  """

  token_ids: jax.Array  # [B, T] int32
  segment_ids: jax.Array  # [B, T] int32; 0 is padding
  positions: jax.Array  # [B, T] int32; from 0 in each document
  full: Self | None = None
  cache_size: int | None = struct.field(pytree_node=False, default=None)  # S, while decoding.
  training: bool = struct.field(pytree_node=False, default=False)
  step: jax.Array | None = None  # [B, T] int32; the step that is being taken, from 1
  token_index: jax.Array | None = None  # [B, T] uint32; the token's index in the global batch
  # The QK_CLIP threshold on attention logits.
  logit_limit: float | None = struct.field(pytree_node=False, default=None)
  # Whether the multi-token-prediction loss is kept from training the main model.
  detaches_mtp: bool = struct.field(pytree_node=False, default=False)
  # Whether the multi-token-prediction layers run although this is not training.
  runs_mtp: bool = struct.field(pytree_node=False, default=False)

  @property
  def token_mask(self) -> jax.Array:
    """[B, T]: False on padding, and True elsewhere."""
    return self.segment_ids > 0

  @property
  def decoding(self) -> bool:
    """Whether this is a prefill or a call for one new token."""
    return self.cache_size is not None

  @property
  def reads_cache(self) -> bool:
    """Whether this is a call for one new token, whose earlier tokens are in the cache."""
    return self.full is not None

  @property
  def history(self) -> Self:
    """The context of all keys that attention can see: the cache if it is read, or else self."""
    return self if self.full is None else self.full
