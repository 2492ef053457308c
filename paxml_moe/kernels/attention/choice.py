"""Chooses attention's implementation for a back end."""

import dataclasses
import functools

from paxml_moe import sharding
from paxml_moe.kernels.attention import flash, hopper_backward
from paxml_moe.kernels.attention.blocked import BlockedAttention
from paxml_moe.kernels.attention.problem import AttentionProblem
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.op_spec import XLA_FALLBACK, XLA_ON_CPU, Case, Implementation, OpSpec

TOKAMAX = "tokamax's flash attention"
OUR_BACKWARD = f'{TOKAMAX} with our backward pass'

_SMALL_BLOCK, _FALLBACK_BLOCK = 128, 512
# The query length at which a kernel is verified: enough to span several tiles of any kernel.
_TRIAL_LENGTH = 1024
_implementation = functools.partial(Implementation, 'attention')


@dataclasses.dataclass(frozen=True)
class AttentionSpec(OpSpec):
  """The dtype, head sizes and options of a call of `attend`. Its `code` is a `ring.Kernel`."""

  dtype: str
  heads_per_key: int
  head_dims: int
  value_dims: int
  window: int | None
  block_size: int | None
  has_sinks: bool = False
  is_windowed: bool = False  # Whether the window is shorter than the sequence.

  def implementation(self, target: Backend) -> Implementation:
    impl = self._fastest(target)
    notes = ('with sinks',) * self.has_sinks + impl.notes
    if self._uses_ring:
      notes += ('ring attention, with the causal work balanced across devices',)
    elif sharding.num_shards('length') > 1:
      notes += (f'each device also holds the keys of the {self.window} tokens before its own',)
    return dataclasses.replace(impl, notes=notes)

  @property
  def _uses_ring(self) -> bool:
    return sharding.num_shards('length') > 1 and not self.is_windowed

  def _fastest(self, target: Backend) -> Implementation:
    if 'attention' in target.plain:
      return self._fallback()
    if target.failed & {'splash kernel', TOKAMAX}:
      return self._fallback('the tuned kernel failed its check')
    if target.name == 'gpu':
      return self._on_gpu(target)
    if target.name == 'cpu':
      code = BlockedAttention(self.block_size or _SMALL_BLOCK, fixed_loops=False)
      return _implementation(XLA_ON_CPU, code)
    from paxml_moe.kernels.attention import splash  # Pallas is slow to import.

    kernel = splash.SplashAttention(self.block_size, target.interpret)
    return _implementation('splash kernel', kernel, is_tuned=True)

  def case(self, target: Backend) -> Case:
    problem = AttentionProblem(
      self.dtype,
      self.heads_per_key,
      self.head_dims,
      self.value_dims,
      _TRIAL_LENGTH,
      earlier_keys=_TRIAL_LENGTH * (sharding.num_shards('length') > 1),
      in_ring=self._uses_ring,
      window=min(self.window, _TRIAL_LENGTH // 3) if self.window and self.is_windowed else None,
      has_sinks=self.has_sinks,
    )
    if (impl := self.implementation(target)).name != OUR_BACKWARD:
      return problem.case([impl.code])
    # The backward kernel splits a key head's query heads over a number of thread blocks that
    # depends on the batch size and key length. Neither is known here, so verify every such number.
    splits = hopper_backward.possible_head_splits(self.heads_per_key)
    return problem.case([dataclasses.replace(impl.code, head_splits=count) for count in splits])

  def _on_gpu(self, target: Backend) -> Implementation:
    widths = self.head_dims, self.value_dims
    reason = flash.unsupported_reason(target.device_kind, self.dtype, max(widths))
    if reason:
      return self._fallback(reason)
    notes = []
    if self.block_size is not None:
      notes.append(f'it picks its own tiles, so block_size={self.block_size} has no effect')
    reason = 'failed its check' if OUR_BACKWARD in target.failed else None
    if reason := reason or hopper_backward.unsupported_reason(target):
      notes.insert(0, f"the backward pass is tokamax's too, because ours {reason}")
    elif (padded := hopper_backward.padded_widths(*widths)) != widths:
      notes.insert(0, f'that pass pads keys to a width of {padded[0]}, and values to {padded[1]}')
    name = TOKAMAX if reason else OUR_BACKWARD
    code = flash.FlashAttention(target.device_kind, own_backward=not reason)
    return _implementation(name, code, is_tuned=True, notes=tuple(notes))

  def _fallback(self, reason: str | None = None) -> Implementation:
    code = BlockedAttention(self.block_size or _FALLBACK_BLOCK, fixed_loops=True)
    return _implementation(XLA_FALLBACK, code, unsupported_reason=reason)
