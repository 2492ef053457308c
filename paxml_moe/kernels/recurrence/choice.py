"""Chooses the recurrence's implementation for a back end."""

import dataclasses
import functools

from paxml_moe import sharding
from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.op_spec import Case, Implementation, OpSpec
from paxml_moe.kernels.recurrence import chunked
from paxml_moe.kernels.recurrence.problem import RecurrenceProblem
from paxml_moe.kernels.recurrence.tokens import Tokens

HOPPER = 'our Mosaic GPU kernels for the recurrence'
_NAME = 'recurrence'
_TILE = 64
_MAX_KEY_DIMS, _MAX_VALUE_DIMS = 128, 256  # What the kernels' shared memory holds.
_TRIAL_LENGTH = 600  # Enough to refill the kernels' buffers several times, and to end mid-chunk.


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
    impl = self._fastest(target)
    note = 'the shards of a sequence run in parallel, and exchange one state transition each'
    return dataclasses.replace(impl, notes=impl.notes + (note,) * _is_split())

  def scratch_bytes(self, target: Backend) -> float:
    if self._fastest(target).is_tuned:
      # A token's share of the prepared chunks, and of the states and their gradients.
      states = self.key_dims * self._swept_dims / _TILE
      return 2 * self.heads * (3 * self.key_dims + 2 * _TILE + 2 * states + self._swept_dims)
    state = self.key_dims * self.value_dims / self.chunk_size
    if target.name != 'gpu':
      return self.heads * (4 * state + 2 * self.chunk_size)
    # 18 and 27 were fitted to the memory of a compiled GPU step, which runs all chunks at once.
    halvings = self.decays_by_channel * self.chunk_size.bit_length()
    widths = (1 + halvings) * self.key_dims + self.value_dims + self.chunk_size
    return self.heads * (18 * state + 27 * widths)

  def case(self, target: Backend) -> Case:
    sizes = self.heads // self.key_heads, self.key_dims, self._swept_dims
    options = self.delta_rule, self.decays_by_channel
    problem = RecurrenceProblem(self.dtype, *sizes, *options, _TRIAL_LENGTH)
    return problem.case(self.implementation(target).code)

  @property
  def _swept_dims(self) -> int:
    """The width of the values that a device scans, which context parallelism widens."""
    return self.value_dims + self.key_dims * _is_split()

  def _fastest(self, target: Backend) -> Implementation:
    reason = None
    if target.name == 'gpu' and _NAME not in target.plain and not (reason := self._reason(target)):
      from paxml_moe.kernels.recurrence import gpu  # Pallas is slow to import.

      unused = f'its chunks have {_TILE} tokens, so chunk_size={self.chunk_size} has no effect'
      code = functools.partial(gpu.scan, delta_rule=self.delta_rule)
      notes = (unused,) * (self.chunk_size != _TILE)
      return Implementation(_NAME, HOPPER, code, is_tuned=True, notes=notes)
    code = functools.partial(chunked.scan, delta_rule=self.delta_rule, chunk_size=self.chunk_size)
    return Implementation(_NAME, 'XLA, in chunks', code, unsupported_reason=reason)

  def _reason(self, target: Backend) -> str | None:
    """Why the kernels cannot run on this GPU, or None if they can."""
    if HOPPER in target.failed:
      return 'the tuned kernels failed their check'
    if reason := mosaic_gpu.unsupported_reason(target.device_kind, self.dtype):
      return reason
    if mosaic_gpu.generation(target.device_kind) != mosaic_gpu.HOPPER:
      return 'the tuned kernels need a Hopper GPU'
    if self.key_dims > _MAX_KEY_DIMS or self._swept_dims > _MAX_VALUE_DIMS:
      widest = _MAX_VALUE_DIMS - self.key_dims * _is_split()
      return f'the tuned kernels take keys up to {_MAX_KEY_DIMS} wide, and values up to {widest}'
    return None


def _is_split() -> bool:
  return bool(sharding.mesh_axes('length'))
