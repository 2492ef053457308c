"""A strategy with its remat, offload and chunks, and estimates of its memory and step time."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from paxml_moe.base_layer.remat import DOTS, LAYER_INPUTS, Remat
from paxml_moe.cost_model import rates, step_time
from paxml_moe.cost_model.kernel_time import (
  Share,
  bytes_in_fusions,
  kernel_seconds,
  matmul_seconds,
  moving_seconds,
)
from paxml_moe.cost_model.step_time import Estimate, Part, Transfer, Work
from paxml_moe.cost_model.strategy import BlockSizes, Strategy
from paxml_moe.cost_model.workload import ATTENTION_CONTEXT, Activation, Workload
from paxml_moe.hardware.chips import GPUS, Gpu, Tpu
from paxml_moe.kernels import cross_entropy
from paxml_moe.kernels.expert_mlp.layout import WIDTH_UNIT
from paxml_moe.program import Program
from paxml_moe.sharding.axes import PIPELINE
from paxml_moe.training.step import objective

_LIVE_COPIES = 2.5  # Live arrays for each matmul: its result, the activation, and gradients.
_LOGIT_BYTES = 3 * 4 * 2**25  # Three float32 copies of one vocabulary slice's logits.
# The largest fraction of offloaded optimizer state that is on the device during the update.
_OPTIMIZER_AT_ONCE = 0.75
# XLA may delay the reduce-scatter of a block's gradients, but only up to about this many bytes.
_MAX_DELAYED_BYTES = 2**30
# A pipeline stage has three buffers of all microbatches: inputs, outputs and a gradient.
_PIPELINE_BUFFERS = 3
_TOKEN_EXCHANGES = 4  # An MoE layer dispatches and combines, both forward and backward.
# In a GPU's compiled schedule, XLA's prefetching holds about this many more layers' weights.
# Without it, computation covers only this share of FSDP's traffic.
_PREFETCHED_LAYERS, _COVERED_WITHOUT_PREFETCH = 2.5, 0.2
# The rest were counted in OLMoE's and Mistral's steps, compiled for an H100. Norms, RoPE, residual
# sums and activations pass this often over a block's input and over its dense matmuls' results.
_INPUT_PASSES, _PRODUCT_PASSES = 36, 3.5
_LAUNCHES_PER_LAYER = 100
_ELEMENTWISE_FORWARD_SHARE = 0.25
_SCAN_PASSES = 3  # A scan zero-fills the stack of a saved activation, and copies it in or out.


class Memory(NamedTuple):
  """The bytes on one device at the peak of a step."""

  weights: float
  optimizer: float
  gradients: float
  saved_activations: float
  one_block: float  # The running block's all-gathered weights, gradients and activations.


@dataclasses.dataclass(frozen=True)
class Setting:
  strategy: Strategy
  remat: Remat = Remat()
  offloads_optimizer: bool = False
  chunk_tokens: int | None = None
  chunk_experts: int | None = None
  is_unrolled: bool = False
  prefetches: bool = False

  @classmethod
  def of(cls, program: Program, experiment: Any, batch_fields: Collection[str]) -> 'Setting':
    """The description of a program, which was built from this experiment's knobs."""
    task = program.task
    strategy = Strategy(
      Workload(program, batch_fields),
      program.batch_size,
      program.chip or GPUS[0],  # Any chip can stand in for an unknown one, to estimate memory.
      task.mesh.resolved(program.mesh.size),
      task.train.accumulation_steps,
      getattr(experiment, 'MOE_DISPATCH', None),
      getattr(experiment, 'MOE_BUFFER_FACTOR', None) or Strategy.buffer_factor,
      getattr(experiment, 'MOE_FORCE_ALL_TO_ALL', False),
    )
    return cls(
      strategy,
      program.blueprint.remat or Remat(),
      task.train.offload_optimizer,
      getattr(experiment, 'MOE_CHUNK_TOKENS', None),
      getattr(experiment, 'MOE_CHUNK_EXPERTS', None),
      getattr(experiment, 'USE_REPEATED_LAYER', None) is False,
      program.blueprint.prefetches,
    )

  def with_policy(self, policy: str | tuple[str, ...]) -> 'Setting':
    return dataclasses.replace(self, remat=Remat(policy, self.remat.offload))

  @functools.cached_property
  def memory(self) -> Memory:
    strategy, work = self.strategy, self.strategy.workload
    weights, optimizer, gradients = strategy.state
    saved = self._kept_bytes(on_host=False)
    others = strategy.at_once if self.remat.recomputes else strategy.in_flight
    saved += work.other_bytes_per_row[self.remat.recomputes] * self._rows * others
    if not self.remat.recomputes and strategy.gathers:
      gathered = sum(block.layers * block.weight_bytes for block in strategy.blocks)
      saved += gathered * (strategy.weight_rounds if strategy.stages > 1 else 1)
    elif not self.remat.recomputes and self.is_unrolled:
      saved += strategy.cast_bytes
    if strategy.stages > 1:
      tokens = strategy.accumulation_steps * strategy.tokens
      saved += _PIPELINE_BUFFERS * tokens * work.carried_bytes
      fetched = self._fetched_share / strategy.placement.fill
      weights, gradients = weights * (1 + fetched), gradients * (1 + fetched)
    largest = max(map(self._block_bytes, strategy.blocks), default=0)
    if self._is_pipelined_by_xla:
      largest += _PREFETCHED_LAYERS * max(block.weight_bytes for block in strategy.blocks)
    block = max(largest + _LOGIT_BYTES, self._one_pass_loss_bytes)
    # Offloaded optimizer state is on the device only in the update, after activations are freed.
    if self.offloads_optimizer:
      optimizer = max(_OPTIMIZER_AT_ONCE * optimizer - saved - block, 0)
    return Memory(weights, optimizer, gradients, saved, block)

  @property
  def peak_bytes(self) -> float:
    return sum(self.memory)

  @property
  def fits(self) -> bool:
    return self.peak_bytes <= self.strategy.chip.capacity_bytes

  @property
  def host_bytes(self) -> float:
    return self._kept_bytes(on_host=True) + self.offloads_optimizer * self.strategy.state.optimizer

  @property
  def recomputed_share(self) -> float:
    """The share of a step's matmul FLOPs that are recomputation."""
    needed = self.strategy.workload.passes * self.strategy.workload.blueprint.flops_per_row
    return self._recomputed / (needed + self._recomputed)

  @functools.cached_property
  def step_seconds(self) -> float:
    """The same as `estimate.seconds`, without the cost of finding the range."""
    return sum(step_time.seconds_by_part(self.strategy.chip, self._work).values())

  @functools.cached_property
  def estimate(self) -> Estimate:
    return step_time.estimate(self.strategy.chip, self._work)

  @property
  def bytes_outside_kernels(self) -> float:
    """The estimate of what `--mode=compile` counts under this name, with the tuned kernels."""
    fused = self.strategy.rounds * bytes_in_fusions(self.strategy.workload, self._share)
    return self._optimizer_bytes + sum(self._moved_bytes) + fused

  @functools.cached_property
  def transfers(self) -> list[Transfer]:
    """All the collectives of one device in a step."""
    return [*self._weight_transfers(), *self._token_transfers(), *self._stage_transfers()]

  def bytes_of(self, activation: Activation) -> float:
    """An activation's bytes on one device, in all layers."""
    size = activation.bytes * self._rows / (self.strategy.sizes['tensor'] ** activation.is_split)
    return size * (self._buffer_factor if activation.is_of_experts else 1)

  @functools.cached_property
  def _rows(self) -> float:
    return self.strategy.tokens / self.strategy.workload.seq_len

  @property
  def may_prefetch(self) -> bool:
    """Whether PREFETCH_WEIGHTS would let XLA run FSDP's collectives beside neighbouring layers."""
    strategy = self.strategy
    has_loop = any(block.layers > 1 for block in strategy.blocks) and strategy.stages == 1
    return isinstance(strategy.chip, Gpu) and has_loop and bool(strategy.gathers)

  @property
  def _is_pipelined_by_xla(self) -> bool:
    return self.prefetches and not self.is_unrolled and self.may_prefetch

  @property
  def _fetched_share(self) -> float:
    """The fraction of layers whose weights are sent to their pipeline stage in every step."""
    return 0 if self.strategy.placement.staged else self.strategy.piped_share

  @property
  def _token_chunks(self) -> float:
    return -(-self.strategy.tokens // (self.chunk_tokens or self.strategy.tokens))

  @functools.cached_property
  def _expert_chunks(self) -> float:
    return max(self.strategy.local_experts / self.chunk_experts, 1) if self.chunk_experts else 1

  @property
  def _buffer_factor(self) -> float:
    return min(self.strategy.buffer_factor, self.strategy.sizes['expert'] * self._expert_chunks)

  @functools.cached_property
  def _kept(self) -> list[Activation]:
    return [
      activation
      for activation in self.strategy.workload.activations
      if (self.remat.policy == DOTS and activation.is_dense_product)
      or any(map(self.remat.keeps, activation.names))
    ]

  @functools.cached_property
  def _recomputed(self) -> float:
    """The FLOPs that remat recomputes for one sequence."""
    work = self.strategy.workload
    lost = (activation.flops for activation in work.activations if activation not in self._kept)
    return work.head_flops_per_row * (not self._has_one_pass_loss) + sum(lost)

  @property
  def _has_one_pass_loss(self) -> bool:
    return objective.has_one_pass_loss(self.strategy.workload.task, self.strategy.chip.platform)

  @property
  def _one_pass_loss_bytes(self) -> float:
    """The memory of the fused cross-entropy, which computes its gradient in the forward pass.

    Without accumulation the weights' gradients are not yet allocated, so their bytes are deducted.
    """
    if not self._has_one_pass_loss:
      return 0
    strategy, work = self.strategy, self.strategy.workload
    rows = work.blueprint.vocab_size / strategy.sizes['tensor']
    most = cross_entropy.default_max_logits(strategy.chip.platform, strategy.chip)
    logits = min(strategy.tokens * rows, most)
    # Logits and the head's matrix each exist in float32 and in the activations' dtype.
    held = (logits + rows * work.width) * (4 + work.token_bytes / work.width)
    return held - strategy.state.gradients * (strategy.accumulation_steps == 1)

  def _kept_bytes(self, on_host: bool) -> float:
    work, remat = self.strategy.workload, self.remat
    inputs = work.input_bytes_per_row * self._rows * (remat.offloads(LAYER_INPUTS) == on_host)
    kept = self._kept if remat.recomputes else []
    here = (
      activation for activation in kept if any(map(remat.offloads, activation.names)) == on_host
    )
    return (inputs + sum(map(self.bytes_of, here))) * self.strategy.in_flight

  def _block_bytes(self, block: BlockSizes) -> float:
    strategy, work = self.strategy, self.strategy.workload
    tokens = strategy.tokens * (max(strategy.at_once, 1) if strategy.piped_share < 1 else 1)
    dense = 2 * block.dense_bytes + _LIVE_COPIES * block.dense_product_bytes * tokens
    dense += work.scratch_bytes * tokens / strategy.sizes['tensor']
    # In a scan over several blocks, XLA keeps their unsharded gradients until the iteration ends.
    others = (
      other for other in strategy.blocks if other.stage == block.stage and other is not block
    )
    delayed = sum(min(2 * other.weight_bytes, _MAX_DELAYED_BYTES) for other in others)
    if not block.expert_bytes:
      return dense + delayed
    rows = _LIVE_COPIES * block.expert_product_bytes * self._buffer_factor / self._expert_chunks
    if strategy.exchange in ('ring', 'ring_3d'):
      rows += 2 * strategy.sizes['expert'] * work.routed_bytes
    # Copies of the experts' weights: the weights and their gradient, plus an accumulator with token
    # chunking, plus the previous chunk's gradient and the next one's weights with expert chunking.
    copies = 2 + (self._token_chunks > 1) + 2 * (self._expert_chunks > 1)
    weights = copies * block.expert_bytes / self._expert_chunks
    chunks = -(-tokens // (self.chunk_tokens or tokens))
    return _joint_peak(dense, _joint_peak(weights, rows * tokens / chunks)) + delayed

  @property
  def _share(self) -> Share:
    strategy = self.strategy
    tensor, expert = strategy.sizes['tensor'], strategy.sizes['expert']
    buffer_factor = min(strategy.buffer_factor, expert)
    return Share(strategy.tokens, tensor, expert, self._token_chunks, buffer_factor)

  @functools.cached_property
  def _work(self) -> Work:
    strategy, work, chip = self.strategy, self.strategy.workload, self.strategy.chip
    sizes, recomputed = strategy.sizes, self._recomputed_shares
    kernels, seconds, forward = kernel_seconds(work, chip, self._share), {}, 0.0
    for part, passes in kernels.items():
      rounds = (
        strategy.accumulation_steps / strategy.stages if part is Part.HEAD else strategy.rounds
      )
      # Under context parallelism without ring attention, all devices wait for the one that holds
      # the end of the sequence, whose queries attend to every key.
      if part is Part.ATTENTION and not work.has_ring:
        rounds *= 2 - 1 / sizes['context']
      first = rounds * passes.forward * (1 + work.frozen_passes)
      seconds[part] = first + rounds * (recomputed[part] * passes.forward + passes.backward)
      forward += first

    launching = strategy.rounds * work.num_layers * _LAUNCHES_PER_LAYER * rates.LAUNCH_SECONDS
    seconds[Part.OUTSIDE] = moving_seconds(chip, sum(self._moved_bytes)) + launching
    # Muon multiplies in float32, at half the rate. Without ZeRO-1, each replica repeats that.
    sharing = strategy.num_devices / (1 if strategy.mesh.zero1 else sizes['data'])
    orthogonalizing = matmul_seconds(chip, 2 * work.operations.optimizer_flops / sharing, 0)
    seconds[Part.OPTIMIZER] = moving_seconds(chip, self._optimizer_bytes) + orthogonalizing
    unmeasured = [part for part, passes in kernels.items() if not passes.is_measured]
    return Work(
      seconds,
      forward + moving_seconds(chip, self._moved_bytes[0]),
      self.transfers,
      unmeasured + [Part.OPTIMIZER] * bool(orthogonalizing),
      self._kept_bytes(on_host=True) * strategy.rounds / strategy.in_flight,
      self.offloads_optimizer * strategy.state.optimizer,
    )

  @property
  def _recomputed_shares(self) -> dict[Part, float]:
    """The share of each kind of kernel's forward pass that the backward pass repeats."""
    work = self.strategy.workload
    lost = dict.fromkeys((Part.ATTENTION, Part.EXPERTS, Part.DENSE), 0.0)
    for activation in work.activations:
      if activation in self._kept:
        continue
      if ATTENTION_CONTEXT in activation.names:
        lost[Part.ATTENTION] = 1
      elif activation.reruns_experts:
        lost[Part.EXPERTS] += activation.flops / work.operations.expert_flops
      else:
        lost[Part.DENSE] += activation.flops / work.operations.dense_flops
    return lost | {Part.RECURRENCE: self.remat.recomputes, Part.HEAD: not self._has_one_pass_loss}

  @property
  def _optimizer_bytes(self) -> float:
    """The update reads and writes weights and state. Gradients are read once more, for clipping."""
    strategy, (_, optimizer, gradients) = self.strategy, self.strategy.state
    replicas = strategy.sizes['data'] if strategy.mesh.zero1 else 1
    state = optimizer * (1 + self.offloads_optimizer)
    return 2 * ((strategy.trained_bytes + gradients) / replicas + state)

  @functools.cached_property
  def _moved_bytes(self) -> tuple[float, float]:
    """The layers' memory traffic outside matmuls and kernels: in the forward pass, and after it."""
    strategy, work = self.strategy, self.strategy.workload
    per_token = _INPUT_PASSES * work.num_layers * work.carried_bytes
    per_token += _PRODUCT_PASSES * sum(b.layers * b.dense_product_bytes for b in strategy.blocks)
    elementwise = per_token * strategy.tokens * strategy.rounds
    casting = strategy.casting_bytes * strategy.weight_rounds
    forward = _ELEMENTWISE_FORWARD_SHARE * elementwise + casting
    backward = (1 - _ELEMENTWISE_FORWARD_SHARE) * elementwise + self.remat.recomputes * forward
    return forward * (1 + work.frozen_passes), backward + self._copied_bytes

  @property
  def _copied_bytes(self) -> float:
    """The memory traffic that scans, microbatches, chunks and the exchange of tokens add."""
    strategy, work, steps = self.strategy, self.strategy.workload, self.strategy.weight_rounds
    weights, _, gradients = strategy.state
    moved = 2 * self._kept_bytes(on_host=True) * strategy.rounds / strategy.in_flight
    if not self.is_unrolled:
      saved = self._kept_bytes(on_host=False) / strategy.in_flight
      if not self.remat.recomputes:
        saved += work.other_bytes_per_row[False] * self._rows + strategy.cast_bytes
      moved += _SCAN_PASSES * saved * strategy.rounds + gradients
    if strategy.accumulation_steps > 1:
      moved += 2 * steps * strategy.stages * gradients
    # A circular pipeline's stage reads the weights of all its repeats to select the current one.
    moved += 2 * steps * strategy.stages * weights * (strategy.placement.pipeline.repeats - 1)
    experts = sum(block.layers * block.expert_bytes for block in strategy.blocks)
    moved += 3 * steps * experts * (self._token_chunks - 1)
    if strategy.gathers_experts:  # They are transposed around each gather and reduce-scatter.
      moved += 2 * steps * experts * (1 + self.remat.recomputes + strategy.trained_share)
    moved += 3 * self._exchanged_token_bytes * (1 - 1 / self._expert_chunks)
    if strategy.exchange == 'ring' and isinstance(strategy.chip, Tpu):
      # On a TPU, the ring dispatch copies the gathered tokens to another layout at each collective.
      moved += 2 * self._exchanged_token_bytes * strategy.sizes['expert']
    if strategy.sizes['expert'] > 1:
      # A ring combines the tokens of all its devices. An all-to-all sorts its rows a second time.
      copies = 2 * work.top_k if strategy.exchange == 'all_to_all' else strategy.sizes['expert']
      moved += copies * self._exchanged_token_bytes
    return moved

  @functools.cached_property
  def _exchanged_token_bytes(self) -> float:
    """The bytes of a device's tokens, times the number of dispatches and combines in a step."""
    strategy, work = self.strategy, self.strategy.workload
    exchanges = (_TOKEN_EXCHANGES + self.remat.recomputes) * work.moe_layers * self._expert_chunks
    return exchanges * strategy.rounds * strategy.tokens * work.routed_bytes

  def _weight_transfers(self) -> Iterator[Transfer]:
    strategy = self.strategy
    is_covered = isinstance(strategy.chip, Tpu) or self._is_pipelined_by_xla
    # The gathers of the forward pass, those of remat, and the reduce-scatter of the gradients.
    passes = (True, 1), (False, self.remat.recomputes + strategy.trained_share)
    # A GPU's backward pass waits for each reduce-scatter if the replicas' reduction follows it.
    # With accumulation, that reduction comes after the last microbatch instead.
    reduces_in_loop = strategy.sizes['data'] > 1 and strategy.accumulation_steps == 1
    backward_waits = reduces_in_loop and isinstance(strategy.chip, Gpu)
    for gather in strategy.gathers:
      for is_forward, times in passes:
        is_hidden = is_covered and (is_forward or not backward_waits)
        covered = 1 if is_hidden else _COVERED_WITHOUT_PREFETCH
        # With MOE_CHUNK_EXPERTS, computation waits for the largest gather: the experts' weights.
        if self._expert_chunks > 1 and gather == max(strategy.gathers):
          covered = 0
        size = times * gather.bytes
        yield gather._replace(bytes=size * covered, overlapped=True, is_forward=is_forward)
        yield gather._replace(bytes=size * (1 - covered))
    weights, _, gradients = strategy.state
    size = gradients + (weights if strategy.mesh.zero1 else gradients)
    yield strategy.transfer(size * (1 - 1 / strategy.sizes['data']), ['data'])

  def _token_transfers(self) -> Iterator[Transfer]:
    strategy, work, chip = self.strategy, self.strategy.workload, self.strategy.chip
    tensor, context, expert = (strategy.sizes[axis] for axis in ('tensor', 'context', 'expert'))
    tokens = strategy.rounds * strategy.tokens
    in_layers = (2 + self.remat.recomputes) * work.num_layers * tokens * work.token_bytes
    # Attention and the FFN each end in an all-reduce, which sends its array twice.
    yield strategy.transfer(2 * 2 * in_layers * (1 - 1 / tensor), ['tensor'])
    # A token's keys and values together are assumed to be as large as its hidden state.
    keys = strategy.transfer(in_layers * (context - 1) / tensor, ['context'])
    if work.has_ring and context > 1:
      # In ring attention, keys, values and their float32 gradients move while attention computes.
      # The permutes that balance the causal work over devices (queries, keys, outputs) are
      # not overlapped with any computation.
      ring = keys.as_permute(2 * keys.bytes)._replace(overlapped=True)
      yield ring._replace(bytes=ring.bytes / 4, is_forward=True)
      yield ring._replace(bytes=ring.bytes * 3 / 4)
      keys = keys.as_permute(3 * in_layers / tensor)
    yield keys
    if not strategy.local_experts:
      return
    is_all_to_all = strategy.exchange == 'all_to_all'
    copies: float = expert - 1
    if is_all_to_all:
      hops = step_time.mean_hops(chip, expert)
      copies = work.top_k * (1 - 1 / expert) * hops / self._expert_chunks
    if strategy.exchange != 'ring' and isinstance(chip, Tpu):
      copies *= 1 + (-work.width % WIDTH_UNIT) / work.width
    sent = strategy.transfer(copies * self._exchanged_token_bytes, ['expert'])
    is_decomposed = is_all_to_all and strategy.asks_for_all_to_all_across_nodes
    yield sent._replace(is_all_to_all=is_all_to_all, is_decomposed=is_decomposed)

  def _stage_transfers(self) -> Iterator[Transfer]:
    strategy, (weights, _, gradients) = self.strategy, self.strategy.state
    if strategy.stages == 1:
      return
    both_ways = 2 * strategy.tokens * strategy.workload.carried_bytes
    # All microbatches are sent to the first stage before the pipeline runs, and back afterwards.
    ends = 2 * both_ways * strategy.accumulation_steps + (weights + gradients) * self._fetched_share
    exchange = strategy.transfer(ends * (1 - 1 / strategy.stages), [PIPELINE])
    yield exchange._replace(is_all_to_all=True)
    yield exchange.as_permute(both_ways * strategy.placement.pipeline.ticks)


def _joint_peak(first: float, second: float) -> float:
  """The assumed peak of two allocations whose lifetimes overlap only in part."""
  return max(first, second) + min(first, second) / 2
