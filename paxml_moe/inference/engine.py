"""Continuous batching: as sequences finish, waiting ones take their slots in the batch."""

import collections
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paxml_moe import sharding
from paxml_moe.data.batch import ROUTE_LIVE
from paxml_moe.inference import decode_loop
from paxml_moe.inference.decode_loop import Cursors, Decoder, Prepared, Sequences, Tokens
from paxml_moe.kernels import backend, op_spec
from paxml_moe.kernels.expert_mlp.layout import round_up
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.training.step.state import bytes_per_device

_log = logging.getLogger(__name__)
# The jitted decoding loop returns to admit waiting prompts once this fraction of its batch is free.
_FREE_SHARE = 1 / 16
# One prefill call takes enough prompts to fill this fraction of the decoding batch, or more to
# reach this many tokens, since a prefill reads all the weights however few tokens it has.
_PREFILL_SHARE, _PREFILL_TOKENS = 1 / 4, 1024
_NARROW_WIDTHS = (16, 64, 256)  # Prompts are padded to one of these, or to a larger power of 2.
# XLA would merge matmuls that share an input, by concatenating their weights in every step.
_GPU_LOOP_FLAGS = {'xla_gpu_dot_merger_threshold_mb': 0}
_GPU_SLOT_UNIT = 64  # The GPU's attention kernel needs the KV cache length to be a multiple of it.


class Request(NamedTuple):
  """A prompt to continue.

  Attributes:
    ids: The prompt's tokens.
    streams: A random stream for each sample. The samples share one prefill.
    max_tokens: The most new tokens in a sample.
    limit: Only token ids below this are sampled.
    routes: [T, M, K]: experts to replay for the prompt's first T tokens.
    resumed_at: How many random keys of the streams earlier turns have used.
  """

  ids: np.ndarray
  streams: Sequence[int]
  max_tokens: int
  limit: int
  routes: np.ndarray | None = None
  resumed_at: int = 0


@dataclasses.dataclass(eq=False)
class Sample:
  """The `copy`-th sample of the request at `index`. Set `is_done` to end it early."""

  index: int
  copy: int
  parts: list[Tokens]  # The prompt, and then the new tokens of each call of the device loop.
  is_done: bool = False

  @property
  def new_ids(self) -> np.ndarray:
    return np.concatenate([part.ids for part in self.parts[1:]])

  @property
  def tokens(self) -> Tokens:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *self.parts)


class Engine:
  """Decodes requests in a fixed number of slots. It compiles once for each shape.

  Attributes:
    decoded_slots: The number of slots, summed over all the steps that it has taken.
    live_slots: How many of those held an unfinished sequence.
  """

  def __init__(self, program: Program, decoder: Decoder) -> None:
    self._program, self.decoded_slots, self.live_slots = program, 0, 0
    with program.tracing():
      self._shards = sharding.num_shards('batch')
      self._lone_cpu = program.replicated if backend.is_one_cpu() else None
    self._decoder, self._verified = decoder, set[tuple[int, ...]]()
    and_results = None, program.replicated
    self._prepare = program.jit(decoder.prepare, out_shardings=None)
    self._prefill = program.jit(decoder.prefill, static_argnums=0, out_shardings=and_results)
    flags = _GPU_LOOP_FLAGS if program.backend.name == 'gpu' else {}
    self._steps = program.jit(
      decoder.steps, flags, donate_argnums=1, keep_unused=True, out_shardings=and_results
    )
    self._select = program.jit(decode_loop.selected, out_shardings=None)
    self._insert = program.jit(decode_loop.inserted, donate_argnums=0, out_shardings=None)

  def run(
    self,
    weights: Weights,
    requests: Mapping[int, Request],
    slots: int,
    size: int,
    halvings: int = 0,
  ) -> Iterator[Sample]:
    """Yields each sample whenever it has grown, for the last time when it `is_done`.

    Every process must make the same call.

    Args:
      weights: The model's weights, as training stores them.
      requests: The prompts, by the index that their samples get.
      slots: The sequences that are decoded at once. It is rounded up to suit the mesh.
      size: The positions in a slot: enough for every prompt with its new tokens.
      halvings: How often the batch may shrink to half once nothing waits. Each time compiles anew.
    """
    slots, size = self._rounded(slots, size)
    prepared = self._decoder.completed(self._prepare(weights), weights, self._lone_cpu)
    waiting = self._prefilled(weights, requests, slots, size)
    unstarted = sum(len(request.streams) for request in requests.values())
    batch = _Batch(slots)
    while unstarted or batch.samples:
      free = [slot for slot in range(len(batch)) if slot not in batch.samples][:unstarted]
      self._admit(batch, zip(free, waiting, strict=False))
      unstarted -= len(free)
      while halvings and not unstarted and len(batch.samples) <= (half := self._half_of(batch)):
        batch.sequences = self._select(batch.sequences, self._put(batch.shrink(half)))
        halvings -= 1
      if unstarted:
        fewest_live = len(batch) + 1 - max(int(len(batch) * _FREE_SHARE), 1)
      else:
        fewest_live = self._half_of(batch) + 1 if halvings else 1
      yield from self._advance(prepared, batch, fewest_live)

  def trace_loop(self, slots: int, size: int) -> tuple[jax.stages.Traced, int]:
    """The device loop of `run`, traced with no arrays. Its body is one decoding step.

    Also returns the bytes on a device of those stored weights that the loop has copies of.
    """
    program, (slots, size) = self._program, self._rounded(slots, size)

    def abstract(arrays: Any) -> Any:
      return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=program.replicated), arrays
      )

    def results(traced: jax.stages.Traced) -> Any:
      # On several devices, only the compiler knows how the results are sharded.
      is_sharded = program.mesh.size > 1
      return traced.lower().compile().out_info if is_sharded else abstract(traced.out_info)

    weights = {path: program.abstract_state.weights[path] for path in program.blueprint.weights}
    prepared = results(self._prepare.trace(weights))
    prompts = abstract(self._padded([], slots, min(padded_width(1), size), replays=False))
    sequences, _ = results(self._prefill.trace(size, weights, *prompts))
    inputs = abstract((_Batch(slots).cursors, np.int32(1)))
    traced = self._steps.trace(
      self._decoder.completed(prepared, weights, cpu=None), sequences, *inputs
    )
    return traced, bytes_per_device([weights[path] for path in prepared.weights])

  def _rounded(self, slots: int, size: int) -> tuple[int, int]:
    if self._program.backend.name == 'gpu':
      # For a lone sequence, XLA would replace matmuls by slower reductions that copy their weights.
      slots, size = max(slots, 2), round_up(size, _GPU_SLOT_UNIT)
    return round_up(max(slots, 1), self._shards), size

  def _half_of(self, batch: '_Batch') -> int:
    return len(batch) // self._shards // 2 * self._shards

  def _prefilled(
    self, weights: Weights, requests: Mapping[int, Request], slots: int, size: int
  ) -> Iterator['_Ready']:
    """Prefills a few prompts at a time, when their samples are asked for. Wide prompts go first.

    A prompt's padded width follows from its own length, so other prompts do not change its result.
    """
    by_width = collections.defaultdict(list)
    for index, request in requests.items():
      by_width[min(padded_width(len(request.ids)), size)].append(index)
    replays = any(request.routes is not None for request in requests.values())
    groups = slots // max(len(request.streams) for request in requests.values())
    for width, indices in sorted(by_width.items(), reverse=True):
      at_once = max(int(groups * _PREFILL_SHARE), min(groups, _PREFILL_TOKENS // width), 1)
      at_once = round_up(at_once, self._shards)
      for first in range(0, len(indices), at_once):
        group = indices[first : first + at_once]
        inputs = self._padded([requests[index] for index in group], at_once, width, replays)
        sequences, scored = self._prefill(size, weights, *self._put(inputs))
        scored = jax.device_get(scored)
        for row, index in enumerate(group):
          request = requests[index]
          prompt = _part_of(scored, (row, slice(width - len(request.ids), None)))
          for copy in range(len(request.streams)):
            yield _Ready(group[0], sequences, row, request, Sample(index, copy, [prompt]))

  def _padded(self, requests: list[Request], rows: int, width: int, replays: bool) -> Any:
    """`Decoder.prefill`'s prompts, lengths and routes."""
    ids, lengths, routes = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32), None
    if replays and (shape := self._program.limits.routes):
      routes = np.full((rows, width, len(shape.moe_layers), shape.top_k), ROUTE_LIVE, np.int32)
    for row, request in enumerate(requests):
      lengths[row], first = len(request.ids), width - len(request.ids)
      ids[row, first:] = request.ids
      if routes is not None and request.routes is not None:
        routes[row, first : first + len(request.routes)] = request.routes
    return ids, lengths, routes

  def _admit(self, batch: '_Batch', arrivals: Iterator[tuple[int, '_Ready']]) -> None:
    """Copies prefilled sequences into their slots, a fixed number in each call."""
    most = math.ceil(2 * len(batch) * _FREE_SHARE)
    for _, group in itertools.groupby(arrivals, lambda pair: pair[1].prefill):
      while part := list(itertools.islice(group, most)):
        slots, rows = len(batch) + np.arange(most, dtype=np.int32), np.zeros(most, np.int32)
        for number, (slot, ready) in enumerate(part):
          slots[number], rows[number] = slot, ready.row
          batch.start(slot, ready)
        if batch.sequences is None:
          batch.sequences = self._select(ready.sequences, self._put(np.zeros(len(batch), np.int32)))
        slots, rows = self._put((slots, rows))
        batch.sequences = self._insert(batch.sequences, slots, ready.sequences, rows)

  def _advance(self, prepared: Prepared, batch: '_Batch', fewest_live: int) -> Iterator[Sample]:
    """Runs the device loop once, yields the samples that grew, and frees finished ones' slots."""
    inputs = self._put((batch.cursors, np.int32(fewest_live)))
    self._verify_kernels(prepared, batch.sequences, inputs[0])
    batch.sequences, results = self._steps(prepared, batch.sequences, *inputs)
    cursors, new = jax.tree.map(np.array, jax.device_get(results))
    counts, batch.cursors = cursors.position - batch.cursors.position, cursors
    self.decoded_slots += len(batch) * int(counts.max())
    self.live_slots += int(counts.sum())
    for slot, sample in list(batch.samples.items()):
      sample.parts.append(_part_of(new, (slice(counts[slot]), slot)))
      sample.is_done = cursors.position[slot] == cursors.end[slot]
      yield sample
      if sample.is_done:
        cursors.end[slot] = cursors.position[slot]
        del batch.samples[slot]

  def _verify_kernels(self, prepared: Prepared, sequences: Sequences, cursors: Cursors) -> None:
    """On an accelerator, checks the tuned kernels that a step of this shape uses, once."""
    if self._program.backend.name == 'cpu' or sequences.tokens.shape in self._verified:
      return
    with op_spec.record_specs() as specs:
      self._program.jit(self._decoder.step).trace(prepared, sequences, cursors)
    self._program.verify_kernels(specs)
    if not self._verified:
      with self._program.tracing():
        found = dict.fromkeys(str(spec.implementation(self._program.backend)) for spec in specs)
      _log.info('Kernels for decoding: %s.', '. '.join(found))
    self._verified.add(sequences.tokens.shape)

  def _put(self, arrays: Any) -> Any:
    return jax.tree.map(self._program.replicate, arrays)


class _Ready(NamedTuple):
  """A sample whose prompt is prefilled, in `row` of `sequences`."""

  prefill: int  # An id for the prefill batch `sequences`: the index of its first request.
  sequences: Sequences
  row: int
  request: Request
  sample: Sample


class _Batch:
  """The slots: the devices' sequences, their cursors, and the samples that they belong to."""

  def __init__(self, slots: int) -> None:
    self.sequences: Any = None
    self.samples: dict[int, Sample] = {}
    cursors = Cursors(*np.zeros((len(Cursors._fields), slots), np.int32))
    self.cursors = cursors._replace(stream=np.zeros(slots, np.uint32))

  def __len__(self) -> int:
    return len(self.cursors.end)

  def start(self, slot: int, ready: _Ready) -> None:
    request, length = ready.request, len(ready.request.ids)
    stream = request.streams[ready.sample.copy] % 2**32
    end, start = length + request.max_tokens, length - request.resumed_at
    cursor = Cursors(length, end, start, stream, request.limit)
    for array, value in zip(self.cursors, cursor, strict=True):
      array[slot] = value
    self.samples[slot] = ready.sample

  def shrink(self, slots: int) -> np.ndarray:
    """Moves the live samples into the first `slots` slots. Returns where each one came from."""
    kept = np.argsort(self.cursors.position == self.cursors.end, kind='stable')[:slots]
    self.samples = {new: self.samples[old] for new, old in enumerate(kept) if old in self.samples}
    self.cursors = _part_of(self.cursors, kept)
    return kept.astype(np.int32)


def padded_width(length: int) -> int:
  """The width that a prompt is padded to. Each width compiles a prefill."""
  wide = 1 << (length - 1).bit_length()
  return next((width for width in _NARROW_WIDTHS if length <= width), wide)


def _part_of(arrays: Any, index: Any) -> Any:
  """A copy, so that a sample does not keep the whole batch's results in memory."""
  return jax.tree.map(lambda array: array[index].copy(), arrays)
