"""CHECKPOINT_POLICY=auto: the fastest remat policy that fits in a GPU's memory.

The cost model proposes a policy, and the compiled step's peak memory confirms or corrects it. The
choice depends only on the config and the GPU's capacity, so it is reproducible.
"""

import dataclasses
import functools
import logging
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from paxml_moe.base_layer.remat import EVERYTHING, NOTHING, Choice
from paxml_moe.context import Context
from paxml_moe.cost_model import tuning
from paxml_moe.cost_model.setting import Setting
from paxml_moe.cost_model.strategy import Strategy
from paxml_moe.cost_model.workload import bytes_of
from paxml_moe.data.batch import Batch
from paxml_moe.distributed import processes
from paxml_moe.model.blueprint import on_no_devices
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.sharding.axes import TABLE
from paxml_moe.utils.formatting import format_bytes

_log = logging.getLogger(__name__)

# Compile time grows with each unrolled layer, and faster if there are collectives to schedule.
MAX_UNROLLED_LAYERS, MAX_UNROLLED_LAYERS_ON_A_MESH = 48, 32
# The fraction of a GPU's memory that the compiled step may use. The rest is for prefetched batches,
# and for the fragmentation that evaluation and sampling cause.
COMPILED_FILL = 0.95
# The fraction of memory that a revised remat policy leaves free, to avoid a narrow miss.
_MARGIN = 0.02
# A remat policy that saves more activations is worth another compilation only if it cuts the
# recomputed share of the FLOPs by this much.
_WORTH_A_COMPILATION = 0.02
# How many compiled steps may exceed device memory before CHECKPOINT_POLICY=auto stops unrolling the
# layers, and before it falls back to full remat.
_UNROLLED_TRIES, _TRIES = 2, 3
# Memory is estimated for a batch with these optional fields, so that every --mode picks one policy.
_BATCH_FIELDS = frozenset(Batch._field_defaults) - {'forced_routed_experts'}


class AutoPolicy:
  """Chooses the remat policy of a program's training step, lazily.

  Attributes:
    samples: Whether the run also samples, and so needs memory for a batch's KV cache.
    earlier: The choice of the run that this one resumes. It is kept as long as it fits.
  """

  def __init__(self, program: Program, experiment: Any) -> None:
    assert program.blueprint.auto is not None
    self._program, self._experiment, self._scan = program, experiment, program.blueprint.auto.scan
    self.samples = program.task.rollouts is not None
    self.earlier: Choice | None = None
    self._misses = 0
    # The remat policy to return to, if a trial of one that saves more activations does not fit.
    self._known_to_fit: Choice | None = None

  @functools.cached_property
  def choice(self) -> Choice:
    """The current proposal. It uses a collective, so all processes must first read it together."""
    if self._unsupported_reason:
      _log.warning(
        'CHECKPOINT_POLICY=auto takes %s, because %s.', self._full_remat, self._unsupported_reason
      )
      return self._full_remat
    if self.earlier and self._allows(self.earlier):
      _log.info('CHECKPOINT_POLICY=auto keeps what this run had before: %s.', self.earlier)
      return self.earlier
    choice = self._propose()
    if self.earlier:
      _log.warning('This run had %s, which its settings no longer allow.', self.earlier)
    _log.info('CHECKPOINT_POLICY=auto takes %s.', choice)
    return choice

  @property
  def setting(self) -> Setting:
    """The cost model's description of the step under the current proposal."""
    setting = self._base.with_policy(self.choice.policy)
    return dataclasses.replace(setting, is_unrolled=not self.choice.scan)

  def confirm(self, peak_bytes: int) -> bool:
    """Whether to keep `choice`, given its compiled peak memory. If not, `choice` is replaced."""
    if self._unsupported_reason or (
      self._misses and self.choice in (self._full_remat, self._known_to_fit)
    ):
      return True
    peak, tried = max(processes.gather(peak_bytes)), self.choice
    was_kept = tried == self.earlier
    fill = 1 if was_kept else COMPILED_FILL
    limit = fill * self._capacity - self._reserved_bytes(self._base.strategy)
    needs = f'{format_bytes(peak)} of the {format_bytes(limit)} that it may take'
    spare = limit - peak - _MARGIN * self._capacity
    if peak > limit and tried == self._full_remat:
      return True  # Full remat is kept even if it does not fit: no policy needs less memory.
    if peak > limit:
      self._budget = min(self._budget, self.setting.peak_bytes + spare)
      self._misses += 1
      leaner = self._propose() if self._misses < _TRIES else self._full_remat
      self.choice = self._known_to_fit or leaner
    elif not (was_kept or self._misses or self._known_to_fit) and (
      faster := self._with_less_remat(spare)
    ):
      self._known_to_fit, self.choice = tried, faster
    else:
      _log.info('CHECKPOINT_POLICY=auto is confirmed: the compiled step needs %s.', needs)
      return True
    _log.log(
      logging.WARNING if was_kept else logging.INFO,
      'With %s, the step needs %s. CHECKPOINT_POLICY=auto now takes %s.',
      *(tried, needs, self.choice),
    )
    return False

  def tuned(self, given: Setting, fixed: Collection[str]) -> Setting:
    """`tuning.tuned` for another mesh, with the policy that `auto` would first propose there."""
    found = tuning.tuned(given, {*fixed} - {'CHECKPOINT_POLICY'})
    return self._fastest(found, tuning.budget_of(found) - self._reserved_bytes(found.strategy))

  def _fastest(self, setting: Setting, budget: float) -> Setting:
    blueprint, is_sharded = self._program.blueprint, self._program.mesh.size > 1
    may_unroll = (
      blueprint.num_layers <= (MAX_UNROLLED_LAYERS_ON_A_MESH if is_sharded else MAX_UNROLLED_LAYERS)
      and setting.strategy.stages == 1
      and not setting.prefetches
      and self._misses < _UNROLLED_TRIES
    )
    is_unrolled = may_unroll if self._scan is None else not self._scan
    setting = dataclasses.replace(setting, is_unrolled=is_unrolled)
    found = tuning.with_fastest_policy(setting, budget)
    # With full remat a scan copies only the blocks' inputs, so unrolling would gain little.
    if found.remat.policy == NOTHING:
      return dataclasses.replace(found, is_unrolled=not self._full_remat.scan)
    return found

  def _propose(self) -> Choice:
    found = self._fastest(self._base, self._budget)
    return Choice(found.remat.policy, not found.is_unrolled)

  def _with_less_remat(self, spare_bytes: float) -> Choice | None:
    """A policy that uses `spare_bytes` more memory, if it avoids enough recomputation."""
    found = self._fastest(self._base, self.setting.peak_bytes + spare_bytes)
    if self.setting.recomputed_share - found.recomputed_share < _WORTH_A_COMPILATION:
      return None
    return Choice(found.remat.policy, not found.is_unrolled)

  def _allows(self, choice: Choice) -> bool:
    offloads = self._program.blueprint.remat and self._program.blueprint.remat.offload
    return self._scan in (None, choice.scan) and not (offloads and choice.policy == EVERYTHING)

  @property
  def _full_remat(self) -> Choice:
    return Choice(NOTHING, self._scan is not False)

  @functools.cached_property
  def _unsupported_reason(self) -> str | None:
    """Why a policy cannot be chosen automatically, or None if it can."""
    if not self._capacity:
      return f'it needs a GPU of known memory size, and this step is for {self._program.backend}'
    try:
      _ = self._budget
    except Exception as error:  # The cost model may fail on a custom model that trains well.
      return f"this model's memory cannot be estimated ({type(error).__name__}: {error})"
    return None

  @functools.cached_property
  def _base(self) -> Setting:
    return Setting.of(self._program, self._experiment, _BATCH_FIELDS)

  @functools.cached_property
  def _budget(self) -> float:
    """The largest estimated peak that a proposal may have. It is lowered when one does not fit."""
    return tuning.FILL * self._capacity - self._reserved_bytes(self._base.strategy)

  @functools.cached_property
  def _capacity(self) -> int:
    own = capacity_bytes(self._program)
    return min(processes.gather(own)) if own else 0

  def _reserved_bytes(self, strategy: Strategy) -> float:
    """The memory that sampling needs on one device, on top of the training state."""
    if not self.samples:
      return 0
    cache = self._cache_bytes_per_row * strategy.rows / strategy.size(TABLE['batch'])
    rollouts = self._program.task.rollouts
    if rollouts and rollouts.steps > 1:  # ROLLOUT_STEPS > 1 samples from a copy of the weights.
      return cache + strategy.trained_bytes
    return cache

  @functools.cached_property
  def _cache_bytes_per_row(self) -> int:
    program = self._program

    def cache_of(weights: Weights, ids: jax.Array) -> Any:
      prompt = Context(ids, ids, ids, cache_size=program.seq_len)
      return program.model(weights, prompt).cache

    with on_no_devices():
      row = jax.ShapeDtypeStruct((1, program.seq_len), jnp.int32)
      return bytes_of(jax.eval_shape(cache_of, program.partitioning.shapes.weights, row))


def capacity_bytes(program: Program) -> int:
  """The memory that JAX may allocate on one of the program's GPUs, or 0 if it is unknown."""
  device = program.mesh_device
  if device.platform != 'gpu':
    return 0
  known = [program.chip.capacity_bytes] if program.chip else []
  if (local := jax.local_devices()[0]).device_kind == device.device_kind:
    known.append((local.memory_stats() or {}).get('bytes_limit', 0))
  return min(filter(None, known), default=0)
