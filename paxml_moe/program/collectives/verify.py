"""Runs collectives on a real mesh under a time limit, checks their values, and times them."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxml_moe.distributed import faults, processes
from paxml_moe.distributed.nodes import Homes
from paxml_moe.errors import RunError
from paxml_moe.hardware import chips
from paxml_moe.kernels import backend
from paxml_moe.program.collectives import bandwidth, in_use, kinds
from paxml_moe.program.collectives.in_use import Collective
from paxml_moe.sharding.mesh import MeshLayout
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger(__name__)
# The float32 buffer [rows, width] of a check. 128 MiB is enough to fill a link, and makes NCCL pick
# the algorithms of a real step. CPU devices have no links to time, so theirs is tiny.
_TIMED_SHAPE, _TINY_SHAPE = (16384, 2048), (0, 8)
_FEWEST_ROWS_A_PEER = 4
_TIMED_CALLS = 8
# The ids of this process's devices that got wrong values, and the seconds of one call.
_Outcome = tuple[list[int], float]


class Result(NamedTuple):
  """A check that has passed in all processes. CPU devices are not timed."""

  collective: Collective
  timing: bandwidth.Timing | None


@dataclasses.dataclass(frozen=True)
class Checker:
  """Checks collectives on a mesh of real devices, with a step's back end and XLA flags.

  All processes must make the same calls.
  """

  mesh: Mesh
  target: backend.Backend
  xla_flags: Mapping[str, Any]

  @property
  def chip(self) -> chips.Chip | None:
    return chips.of_kind(self.mesh.devices.flat[0].device_kind)

  @property
  def is_timed(self) -> bool:
    return self.mesh.devices.flat[0].platform != 'cpu'

  def verify(self, collectives: Sequence[Collective]) -> list[Result]:
    """Logs each one's bandwidth, and warns of slow links. Raises at the first that fails."""
    if not faults.are_checked():
      _log.info('Collectives: not checked, because %s is 0.', faults.LIMIT_VARIABLE)
      return []
    results = list(map(self._check, collectives))
    timings = [result.timing for result in results if result.timing]
    _log.info('Collectives: all %d gave the right values.', len(results))
    for timing in timings:
      _log.info('  %s.', timing.describe(self.chip))
    if self.chip and processes.is_leader():
      for complaint in bandwidth.complaints(timings, self.chip):
        _log.warning('%s', complaint)
    return results

  def compile(self, collective: Collective) -> list[jax.stages.Compiled]:
    """The exchange alone. If it is timed, also its input's maker and its wrong values' counter."""
    kind, group = collective.kind, self._group(collective)
    rows = group.chunk * (1 if kind.takes_chunk else group.size)
    shape = self.mesh.size * rows, group.width
    x = jax.ShapeDtypeStruct(shape, np.float32, sharding=self._by_device)
    exchange = self._compiled(functools.partial(kind.run, group), x)
    if not self.is_timed:
      return [exchange]

    def own() -> kinds.Group:
      return dataclasses.replace(group, device=jax.lax.axis_index(self.mesh.axis_names))

    make = self._compiled(lambda: kind.input(own()))
    count = self._compiled(lambda y: jnp.sum(y != kind.expected(own()))[None], exchange.out_info)
    return [exchange, make, count]

  def _check(self, collective: Collective) -> Result:
    group, programs = self._group(collective), self.compile(collective)
    run = functools.partial(_on_devices, *programs)
    if not self.is_timed:
      run = functools.partial(self._on_host, collective, *programs)
    processes.gather_without_devices(None)  # A slow compiler elsewhere must not look like a hang.
    outcome, fault = faults.attempt(run)
    wrong, seconds = outcome or ([], 0)
    fault = f'gives wrong values on device {first_few(list(map(str, wrong)))}' if wrong else fault
    found, times = zip(*processes.gather_without_devices([fault, seconds]), strict=True)
    span = Homes.of(self.mesh.axis_names, self.mesh.devices).span(collective.axes)
    if fault := faults.joined(found):
      advice = faults.likely_cause(is_remote=span.nodes > 1)
      if collective.kind is kinds.RAGGED_ALL_TO_ALL:
        advice = 'To run without it, add --fdl.MOE_DISPATCH=ring.'
      raise RunError(f'The {collective} {fault}. {advice}')
    buffer_bytes = 4 * group.size * group.chunk * group.width
    timing = bandwidth.Timing(collective, group.size, span, buffer_bytes, max(times))
    return Result(collective, timing if self.is_timed else None)

  def _on_host(self, collective: Collective, exchange: jax.stages.Compiled) -> _Outcome:
    """Makes and compares the data in NumPy, since compiling that would take far longer."""
    kind, group = collective.kind, self._group(collective)
    groups = {
      device: dataclasses.replace(group, device=index)
      for index, device in enumerate(self.mesh.devices.flat)
    }
    inputs = [jax.device_put(kind.input(groups[one]), one) for one in self.mesh.local_devices]
    shape = self.mesh.size * len(inputs[0]), group.width
    found = exchange(jax.make_array_from_single_device_arrays(shape, self._by_device, inputs))
    return [
      shard.device.id
      for shard in found.addressable_shards
      if (np.asarray(shard.data) != kind.expected(groups[shard.device])).any()
    ], 0

  @property
  def _by_device(self) -> NamedSharding:
    return NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))

  def _compiled(self, on_device: Callable[..., jax.Array], *inputs: Any) -> jax.stages.Compiled:
    spec, options = self._by_device.spec, dict(self.xla_flags)
    mapped = jax.shard_map(
      on_device, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    with backend.use(self.target):
      jitted = jax.jit(mapped, out_shardings=self._by_device, compiler_options=options)
      return jitted.lower(*inputs).compile()

  def _group(self, collective: Collective) -> kinds.Group:
    rows, width = _TIMED_SHAPE if self.is_timed else _TINY_SHAPE
    size = math.prod(self.mesh.shape[axis] for axis in collective.axes)
    chunk = max(rows // size, _FEWEST_ROWS_A_PEER)
    return kinds.Group(self.mesh.abstract_mesh, collective.axes, chunk, width)


def verify_every_kind(devices: Sequence[Any]) -> list[Result]:
  """Checks each kind of collective within each node, and over all the devices."""
  if len(devices) == 1:
    return []
  _, node_sizes = np.unique(Homes.of(['all'], np.array(devices)).nodes, return_counts=True)
  per_node = math.gcd(*node_sizes)
  layout = MeshLayout({'expert': per_node}, dcn_shape={'fsdp': len(devices) // per_node})
  mesh, first = layout.build(devices), devices[0]
  with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
    target = dataclasses.replace(backend.current(), expert_span=layout.homes(mesh).span(['expert']))
    collectives = in_use.of_every_kind(target)
  flags = chips.default_xla_flags(first.platform, first.device_kind, len(devices))
  return Checker(mesh, target, flags).verify(collectives)


def _on_devices(
  exchange: jax.stages.Compiled, make: jax.stages.Compiled, count_wrong: jax.stages.Compiled
) -> _Outcome:
  """Checks the first call, which also connects the devices, and the last of those that it times."""
  first = jax.block_until_ready(count_wrong(exchange(x := make())))
  started = time.perf_counter()
  for _ in range(_TIMED_CALLS):  # The calls queue up, which hides the time to launch each.
    result = exchange(x)
  jax.block_until_ready(result)
  seconds = (time.perf_counter() - started) / _TIMED_CALLS
  shards = (shard for count in (first, count_wrong(result)) for shard in count.addressable_shards)
  return sorted({shard.device.id for shard in shards if np.asarray(shard.data).any()}), seconds
