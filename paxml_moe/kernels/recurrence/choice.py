"""Chooses the recurrence's implementation for a back end."""

import dataclasses
import functools

from paxml_moe import sharding
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.op_spec import Implementation, OpSpec
from paxml_moe.kernels.recurrence import chunked
from paxml_moe.kernels.recurrence.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class RecurrenceSpec(OpSpec):
  """The sizes and options of a call of `recurrence`. Its `code` maps tokens and a state to both."""

  dtype: str
  key_heads: int
  heads: int
  key_dims: int
  value_dims: int
  delta_rule: bool
  decays_by_channel: bool
  chunk_size: int

  @classmethod
  def of(cls, tokens: Tokens, delta_rule: bool, chunk_size: int) -> 'RecurrenceSpec':
    (key_heads, key_dims), (heads, value_dims) = tokens.key.shape[2:], tokens.value.shape[2:]
    sizes, by_channel = (key_heads, heads, key_dims, value_dims), tokens.log_decay.shape[3] > 1
    return cls(tokens.value.dtype.name, *sizes, delta_rule, by_channel, chunk_size)

  def implementation(self, target: Backend) -> Implementation:
    note = 'the shards of a sequence run in parallel, and exchange one state transition each'
    code = functools.partial(chunked.scan, delta_rule=self.delta_rule, chunk_size=self.chunk_size)
    notes = (note,) * bool(sharding.mesh_axes('length'))
    return Implementation('recurrence', 'XLA, in chunks', code, notes=notes)

  def scratch_bytes(self, target: Backend) -> float:
    state = self.key_dims * self.value_dims / self.chunk_size
    if target.name != 'gpu':
      return self.heads * (4 * state + 2 * self.chunk_size)
    # 18 and 27 were fitted to the memory of a compiled GPU step, which runs all chunks at once.
    return self.heads * (18 * state + 27 * (self.key_dims + self.value_dims + self.chunk_size))
