"""Chooses the remat policy, offloading and MoE chunk sizes for a mesh, by estimated time."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from paxml_moe.base_layer.remat import EVERYTHING, LAYER_INPUTS, NOTHING, Remat
from paxml_moe.cost_model.setting import Setting

KNOBS = ('CHECKPOINT_POLICY', 'OFFLOAD', 'MOE_CHUNK_TOKENS', 'MOE_CHUNK_EXPERTS')
# The host memory per device that offloading may use. Every known chip's usual host has as much.
HOST_BYTES = 40 * 2**30
# The fraction of a device's memory to plan for. The rest is a margin for the estimate's error.
FILL = 0.9
_WORTHWHILE = 0.998  # A change must cut the estimated step time to this fraction, or less.
_FEWEST_TOKENS = 1024  # The smallest MOE_CHUNK_TOKENS that is tried.


def tuned(given: Setting, fixed: Collection[str]) -> Setting:
  """Sets the `KNOBS` that are not `fixed` for least time, or for least memory if nothing fits."""
  policy = given.remat.policy if 'CHECKPOINT_POLICY' in fixed else NOTHING
  lean = Setting(
    given.strategy,
    Remat(policy, given.remat.offload if 'OFFLOAD' in fixed else ()),
    given.offloads_optimizer and 'OFFLOAD' in fixed,
    given.chunk_tokens if 'MOE_CHUNK_TOKENS' in fixed else None,
    given.chunk_experts if 'MOE_CHUNK_EXPERTS' in fixed else None,
    given.is_unrolled,
    given.prefetches,
  )
  # Also try offloading the blocks' inputs, which is cheap and frees memory to save activations.
  roomy = _offloading(lean, LAYER_INPUTS)
  is_free = 'OFFLOAD' not in fixed and lean.remat.recomputes and roomy.host_bytes <= HOST_BYTES
  found = [
    _with_saved_activations(_shrunk_to_fit(start, fixed), fixed, budget_of(given), _faster)
    for start in ([lean, roomy] if is_free else [lean])
  ]
  if not (fitting := list(filter(_fits, found))):
    return min(found, key=lambda setting: setting.peak_bytes)
  return functools.reduce(_faster, fitting)


def with_fastest_policy(setting: Setting, budget: float) -> Setting:
  """The setting with the fastest policy that stays within `budget` bytes, or else full remat."""
  # Saving everything is only for unrolled layers. A scan would copy every intermediate value into a
  # stacked array, which takes as long as recomputing it.
  may_keep_all = setting.is_unrolled and not setting.remat.offload
  for option in [setting.with_policy(EVERYTHING)] * may_keep_all + [setting.with_policy(('*',))]:
    if option.peak_bytes <= budget:
      return option
  # Minimize recomputation, not estimated time, in which slow collectives can mask recomputation.
  full_remat = setting.with_policy(NOTHING)
  return _with_saved_activations(full_remat, ['OFFLOAD'], budget, _recomputing_less)


def budget_of(setting: Setting) -> float:
  """The bytes of a device's memory that a setting may use."""
  return FILL * setting.strategy.chip.capacity_bytes


def knobs_of(setting: Setting) -> dict[str, Any]:
  policy, offload = setting.remat.policy, setting.remat.offload
  values = (
    policy if isinstance(policy, str) else list(policy),
    [*offload, *['optimizer'] * setting.offloads_optimizer],
    setting.chunk_tokens,
    setting.chunk_experts,
  )
  return dict(zip(KNOBS, values, strict=True))


def savings(setting: Setting, fixed: Collection[str] = ()) -> Iterator[Setting]:
  """Settings that differ in one knob, in a way that may take less of the device's memory."""
  strategy = setting.strategy
  if 'OFFLOAD' not in fixed:
    if setting.remat.recomputes and not setting.remat.offloads(LAYER_INPUTS):
      yield _offloading(setting, LAYER_INPUTS)
    if not setting.offloads_optimizer:
      yield dataclasses.replace(setting, offloads_optimizer=True)
  if strategy.dispatch in (None, 'dense'):
    return
  for count in 2, 4, 8, 16:
    tokens, experts = round(strategy.tokens / count), strategy.local_experts // count
    if 'MOE_CHUNK_TOKENS' not in fixed and tokens >= _FEWEST_TOKENS:
      yield dataclasses.replace(setting, chunk_tokens=tokens)
    if 'MOE_CHUNK_EXPERTS' not in fixed and strategy.local_experts % count == 0:
      yield dataclasses.replace(setting, chunk_experts=experts)


def _fits(setting: Setting) -> bool:
  return setting.peak_bytes <= budget_of(setting)


def _faster(old: Setting, new: Setting) -> Setting:
  return new if new.step_seconds < _WORTHWHILE * old.step_seconds else old


def _recomputing_less(old: Setting, new: Setting) -> Setting:
  return new if new.recomputed_share < old.recomputed_share else old


def _shrunk_to_fit(setting: Setting, fixed: Collection[str]) -> Setting:
  """Greedily applies the change that frees most memory per second added, until the step fits."""
  while not _fits(setting):
    excess = setting.peak_bytes - budget_of(setting)
    worth = {
      min(saved, excess) / max(option.step_seconds - setting.step_seconds, 1e-6): option
      for option in savings(setting, fixed)
      if (saved := setting.peak_bytes - option.peak_bytes) > 0 and option.host_bytes <= HOST_BYTES
    }
    if not worth:
      break
    setting = worth[max(worth)]
  return setting


def _with_saved_activations(
  setting: Setting,
  fixed: Collection[str],
  budget: float,
  better_of: Callable[[Setting, Setting], Setting],
) -> Setting:
  """Saves activations on the device or the host while they fit, costliest to recompute first."""
  if setting.peak_bytes > budget or not setting.remat.recomputes:
    return setting
  activations = setting.strategy.workload.activations
  for activation in sorted(activations, key=lambda saved: -saved.flops / setting.bytes_of(saved)):
    name, policy = activation.names[0], setting.remat.policy
    saving = setting.with_policy((name,) if isinstance(policy, str) else (*policy, name))
    for knob, option in ('CHECKPOINT_POLICY', saving), ('OFFLOAD', _offloading(setting, name)):
      if knob not in fixed and option.peak_bytes <= budget and option.host_bytes <= HOST_BYTES:
        setting = better_of(setting, option)
        break
  return setting


def _offloading(setting: Setting, name: str) -> Setting:
  remat = Remat(setting.remat.policy, (*setting.remat.offload, name))
  return dataclasses.replace(setting, remat=remat)
