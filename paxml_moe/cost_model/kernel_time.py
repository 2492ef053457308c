"""How long one device's matmuls and kernels take on one microbatch, each kind at its own rate."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from paxml_moe.base_layer.variables import Mixing
from paxml_moe.cost_model import rates
from paxml_moe.cost_model.operations import Matrix
from paxml_moe.cost_model.step_time import Part
from paxml_moe.cost_model.workload import Workload
from paxml_moe.hardware.chips import Chip
from paxml_moe.kernels.attention.choice import OUR_BACKWARD, AttentionSpec
from paxml_moe.kernels.expert_mlp.choice import ExpertsSpec
from paxml_moe.kernels.expert_mlp.gpu.kernels import HopperKernels, TokamaxKernels
from paxml_moe.kernels.expert_mlp.layout import round_up
from paxml_moe.kernels.recurrence.choice import RecurrenceSpec

_KEY_TILE = 128  # On average, a query's tiles hold this many masked keys.
_WIDTH_UNIT = 64  # Heads and LoRA ranks are padded to a multiple of this.
_NARROW_HEADS = 128  # The widths of a key and a value together, for heads of 64.
_COLUMN_TILE = 256  # The columns of a result that the experts' Hopper kernels compute at once.
# How often the experts' rows [R, D] are read or written to sort and combine them, in the forward
# and in the backward pass. A sort reads and writes them, and the backward pass sorts twice.
_ROW_PASSES = 3, 5
_LOGIT_BYTES = 10  # A float32 logit is read twice, and its gradient is written in bfloat16.
_QUANTIZING_PASSES = 2.5  # An operand is read for its scale, read again, and written in 8 bits.
# The rest were counted in OLMoE's and Mistral's steps, compiled for an H100.
_ACTIVATION_PASSES = 1, 2.5  # Elementwise ops' passes over a matmul's result: forward, backward.
_XLA_SCORE_BYTES = 35, 65  # The same for XLA's attention, in bytes for each score.
_XLA_TILE_PASSES = 3  # XLA's grouped matmul copies each tile's rows and matrix.


class Share(NamedTuple):
  """One device's share of a microbatch, which the experts may take in `chunks` of tokens."""

  tokens: float
  tensor: int = 1
  expert: int = 1
  chunks: float = 1
  buffer_factor: float = 1


class Passes(NamedTuple):
  """The seconds of one kind of work, in all layers."""

  forward: float
  backward: float
  is_measured: bool = True  # Whether these kernels have been timed on some chip.

  def plus(self, other: 'Passes') -> 'Passes':
    seconds = self.forward + other.forward, self.backward + other.backward
    return Passes(*seconds, self.is_measured and other.is_measured)


@functools.lru_cache(maxsize=4096)  # The planner tries many settings with the same share.
def kernel_seconds(work: Workload, chip: Chip, share: Share) -> dict[Part, Passes]:
  found: dict[Part, Passes] = collections.defaultdict(lambda: Passes(0, 0))
  for part, passes in _Timer(work, chip, share).all_kernels():
    found[part] = found[part].plus(passes)
  return dict(found)


def bytes_in_fusions(work: Workload, share: Share) -> float:
  """The part of the experts' and the head's traffic that XLA's own fusions move, in both passes."""
  logits = share.tokens * work.head_flops_per_row / (2 * work.width * work.seq_len * share.tensor)
  return 2 * _row_bytes(work, share) + _LOGIT_BYTES * logits


def _row_bytes(work: Workload, share: Share) -> float:
  """The bytes of the experts' rows [R, D] in all layers."""
  return work.moe_layers * share.tokens * work.top_k * work.routed_bytes


def moving_seconds(chip: Chip, size: float) -> float:
  """The time to read or write this many bytes of a device's memory."""
  return size / (rates.MEMORY * chip.hbm_bytes_per_second)


def matmul_seconds(chip: Chip, flops: float, size: float, rate: float = rates.MATMUL) -> float:
  """A roofline with a rounded corner, since arithmetic hides memory traffic only in part."""
  return math.hypot(flops / (rate * chip.flops_per_second), moving_seconds(chip, size))


class _Timer:
  def __init__(self, work: Workload, chip: Chip, share: Share) -> None:
    self._work, self._chip, self._share = work, chip, share
    self._itemsize = work.token_bytes / work.width
    self._moving = functools.partial(moving_seconds, chip)
    self._rows = share.tokens / work.seq_len / share.tensor

  def all_kernels(self) -> Iterator[tuple[Part, Passes]]:
    work = self._work
    for matrix, layers in work.operations.matrices.items():
      if matrix.experts:
        yield Part.EXPERTS, _times(layers, self._grouped_matmul(matrix))
      else:
        yield Part.DENSE, _times(layers, self._dense_matmul(matrix))
    other = matmul_seconds(self._chip, work.operations.other_flops * self._rows, 0)
    yield Part.DENSE, Passes(other, 2 * other)
    yield Part.HEAD, self._head()
    if work.moe_layers:
      rows = _row_bytes(work, self._share)
      forward, backward = (self._moving(count * rows) for count in _ROW_PASSES)
      yield Part.EXPERTS, Passes(forward, backward)
    for mixing, layers in work.blueprint.mixing.items():
      if mixing.op == 'recurrence':
        yield Part.RECURRENCE, _times(layers * self._rows, self._recurrence(mixing))
      else:
        yield Part.ATTENTION, _times(layers * self._rows, self._attention(mixing))

  def _dense_matmul(self, matrix: Matrix) -> Passes:
    inputs, outputs = matrix.sides(self._share.tensor)
    tokens = self._share.tokens
    size = (tokens * (inputs + outputs) + inputs * outputs) * self._itemsize
    seconds = self._matmul(matrix, 2 * tokens * inputs * outputs, size, rates.MATMUL)
    return Passes(seconds, seconds * (1 + matrix.is_trained), not matrix.is_eight_bit)

  def _grouped_matmul(self, matrix: Matrix) -> Passes:
    share = self._share
    impl = self._work.operations.implementation(ExpertsSpec, tensor=share.tensor)
    if impl is None:  # The dense dispatch runs every expert on every token.
      return _times(matrix.experts, self._dense_matmul(matrix))
    kernels = impl.code
    is_ours, is_tokamax = (isinstance(kernels, kind) for kind in (HopperKernels, TokamaxKernels))
    inputs, outputs = (round_up(math.ceil(n), _WIDTH_UNIT) for n in matrix.sides(share.tensor))
    groups = matrix.experts / share.expert
    rows = share.tokens * self._work.top_k / share.chunks
    capacity = rows * share.buffer_factor
    tile = min(kernels.row_tile, kernels.tile_for(capacity / groups))

    def seconds(rows: float, matrices: float, rate: float, copies: float, columns: int) -> float:
      size = (rows * (inputs + outputs) + matrices * inputs * outputs) * self._itemsize
      once = self._matmul(matrix, 2 * rows * inputs * columns, size, rate)
      return share.chunks * (once + self._moving(copies * size))

    # A kernel pads each expert's last tile. XLA's loop runs every tile that the buffer could need.
    padded, all_rows = max(rows + groups * tile / 2, groups * tile), capacity + groups * tile
    in_xla = seconds(all_rows, all_rows / tile, rates.MATMUL, _XLA_TILE_PASSES, outputs)
    columns = round_up(outputs, _COLUMN_TILE) if is_ours and outputs > _COLUMN_TILE else outputs
    rate = rates.GROUPED_MATMUL if is_ours else rates.TOKAMAX_MATMUL
    tuned = seconds(padded, groups, rate, 0, columns)
    forward = tuned if impl.is_tuned else in_xla
    backward = forward + matrix.is_trained * (in_xla if is_tokamax else forward)
    if is_ours and kernels.is_fused:
      return Passes(forward, backward)
    results = share.chunks * capacity * outputs * self._itemsize
    activation = (self._moving(count * results) for count in _ACTIVATION_PASSES)
    return Passes(forward + next(activation), backward + next(activation), is_measured=False)

  def _matmul(self, matrix: Matrix, flops: float, size: float, rate: float) -> float:
    if not matrix.is_eight_bit:
      return matmul_seconds(self._chip, flops, size, rate)
    quantizing = self._moving(_QUANTIZING_PASSES * size)
    return matmul_seconds(self._chip, flops, size / 2, 2 * rate) + quantizing

  def _head(self) -> Passes:
    work = self._work
    flops = work.head_flops_per_row * self._rows
    logits = flops / (2 * work.width)
    table = work.blueprint.vocab_size / self._share.tensor * work.token_bytes
    matmul = matmul_seconds(self._chip, flops, logits * self._itemsize + table)
    softmax = self._moving(_LOGIT_BYTES * logits) / 2
    return Passes(matmul + softmax, matmul * (1 + work.trains_head) + softmax)

  def _attention(self, mixing: Mixing) -> Passes:
    """The time for one sequence in one layer."""
    impl = self._work.operations.implementation(
      AttentionSpec, lambda spec: spec.head_dims + spec.value_dims == mixing.width
    )
    if mixing.op == 'attention' and impl and impl.is_tuned:
      width = max(round_up(mixing.width, _WIDTH_UNIT), _NARROW_HEADS)
      rate = rates.NARROW_ATTENTION if width == _NARROW_HEADS else rates.WIDE_ATTENTION
      at_peak = 2 * mixing.queries * (mixing.keys + _KEY_TILE) * width / self._chip.flops_per_second
      backward = rate.backward if impl.name == OUR_BACKWARD else rate.tokamax_backward
      return Passes(at_peak / rate.forward, 2 * at_peak / backward, width <= 2 * _NARROW_HEADS)
    matmuls = matmul_seconds(self._chip, mixing.flops, 0)
    scores = (self._moving(size * mixing.queries * mixing.keys) for size in _XLA_SCORE_BYTES)
    # The backward pass computes the scores again, which makes five matmuls to the forward's two.
    return Passes(matmuls + next(scores), 2.5 * matmuls + next(scores), is_measured=False)

  def _recurrence(self, mixing: Mixing) -> Passes:
    impl = self._work.operations.implementation(RecurrenceSpec)
    rate = rates.RECURRENCE if impl and impl.is_tuned else rates.XLA_RECURRENCE
    seconds = mixing.flops / (rate * self._chip.flops_per_second)
    return Passes(seconds, 2 * seconds, is_measured=False)


def _times(count: float, passes: Passes) -> Passes:
  return Passes(count * passes.forward, count * passes.backward, passes.is_measured)
