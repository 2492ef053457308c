"""Compiles a step ahead of time, and reads its memory use, traffic and FLOPs."""

import dataclasses
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.compilation import hlo, hlo_flops
from paxml_moe.hardware.chips import Gpu
from paxml_moe.inference.decode_loop import Decoder
from paxml_moe.inference.engine import Engine
from paxml_moe.program import Program
from paxml_moe.sharding.mesh import named_sizes

_UNITS = {'K': 2**10, 'M': 2**20, 'G': 2**30, 'T': 2**40}
_OUT_OF_MEMORY = re.compile(r'(?:Used|temporaries \(|required[^(]*\() ?([\d.]+)([KMGT])')


@dataclasses.dataclass(frozen=True)
class CompiledStep:
  """The result of compiling a training or decoding step. Sizes are per device.

  Attributes:
    hlo: The optimized program. None if the compiler gave up because it does not fit.
    capacity_bytes: The memory that a device has. None without a topology.
    refusal: The compiler's error message, if it gave up.
    host_bytes: The bytes offloaded to host memory, which are not part of `peak_bytes`.
  """

  hlo: str | None
  peak_bytes: int
  capacity_bytes: int | None
  seconds: float
  refusal: str = ''
  host_bytes: int = 0

  @property
  def fits(self) -> bool:
    return self.hlo is not None and self.peak_bytes <= (self.capacity_bytes or self.peak_bytes)


@dataclasses.dataclass(frozen=True)
class StepWork:
  """The collectives and the FLOPs of one device in one step, with loop trip counts applied."""

  collectives: list[hlo.Collective]
  flops: hlo_flops.StepFlops

  @classmethod
  def of(cls, hlo_text: str, program: Program) -> 'StepWork':
    return cls(hlo.collectives(hlo_text, _nodes(program)), hlo_flops.count(hlo_text))

  @property
  def bytes_sent(self) -> int:
    return sum(collective.bytes_sent for collective in self.collectives)

  @property
  def bytes_between_nodes(self) -> int:
    """The part of `bytes_sent` that leaves the device's node."""
    return round(sum(collective.bytes_between_nodes for collective in self.collectives))


def bytes_between_slices(hlo_text: str, program: Program) -> int:
  """The part of what a device sends in a step that leaves its slice."""
  sizes, across = program.mesh.shape, named_sizes(program.task.mesh.dcn_shape)
  places = np.indices(tuple(sizes.values())).reshape(len(sizes), -1)
  slices = [place * across[axis] // sizes[axis] for axis, place in zip(sizes, places, strict=True)]
  slice_of = np.ravel_multi_index(slices, [across[axis] for axis in sizes])
  collectives = hlo.collectives(hlo_text, slice_of.tolist())
  return round(sum(collective.bytes_between_nodes for collective in collectives))


def _nodes(program: Program) -> list[int]:
  """Each device's node, in the mesh's order. For TPUs, a slice counts as a node."""
  if not isinstance(program.chip, Gpu):
    return [getattr(device, 'slice_index', 0) for device in program.mesh.devices.flat]
  target = program.task.mesh.target
  per_node = min(target.num_chips if target else program.mesh.size, Gpu.per_node)
  return [device.id // per_node for device in program.mesh.devices.flat]


def compile_step(program: Program, batch_fields: Collection[str] = ()) -> CompiledStep:
  """Compiles the step that training runs, for batches with these optional fields."""
  target = program.task.mesh.target
  capacity = target.chip.capacity_bytes if target else None
  started = time.perf_counter()
  lowered = program.lower(batch_fields)
  try:
    compiled = program.compile(batch_fields, lowered)
  except jax.errors.JaxRuntimeError as error:
    if 'hbm' not in str(error).lower() or 'RESOURCE_EXHAUSTED' not in str(error):
      raise
    needed = _OUT_OF_MEMORY.search(str(error))
    peak = round(float(needed[1]) * _UNITS[needed[2]]) if needed else 0
    if needed is None or not needed[0].startswith('Used'):
      peak += program.state_bytes_per_device
    return CompiledStep(None, peak, capacity, time.perf_counter() - started, str(error))
  seconds = time.perf_counter() - started
  memory: Any = compiled.memory_analysis()
  peak = program.peak_bytes(compiled)
  on_host = memory.host_temp_size_in_bytes + program.offloaded_state_bytes
  return CompiledStep(compiled.as_text(), peak, capacity, seconds, host_bytes=on_host)


def compile_decoding_step(program: Program, stops: Sequence[int]) -> CompiledStep:
  """Compiles the sampler's loop, for a batch of the training step's shape. Its body is one step."""
  target, started = program.task.mesh.target, time.perf_counter()
  engine = Engine(program, Decoder(program.model, program.task.decode, tuple(stops)))
  with program.building_kernels():
    traced, stored_bytes = engine.trace_loop(program.batch_size, program.seq_len)
    compiled = traced.lower().compile()
  capacity = target.chip.capacity_bytes if target else None
  peak = program.peak_bytes(compiled) + stored_bytes
  return CompiledStep(compiled.as_text(), peak, capacity, time.perf_counter() - started)
