"""The device mesh: its shape as users write it, the checks on it, and its construction."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils

from paxml_moe.distributed.nodes import Homes, in_node_order
from paxml_moe.errors import UserError, check_choice, check_range
from paxml_moe.hardware import topologies
from paxml_moe.hardware.chips import Gpu
from paxml_moe.sharding.axes import MESH_AXES, PIPELINE, TABLE
from paxml_moe.sharding.ops import AXIS_TYPES

MeshShape = dict[str, int] | list[int]
"""Sizes by axis name, or Pax's [replica, data, mdl]. A missing axis is 1; one may be -1."""

_MINI_DEVICES = 8
_PAX_AXES = ('data', 'fsdp', 'tensor')


class MeshMisfitError(UserError):
  """A mesh that does not fit the devices, the model or the batch.

  Attributes:
    problem: The message without the advice, for a caller that gives its own advice.
  """

  def __init__(self, problem: str, advice: str = '') -> None:
    super().__init__(f'{problem} {advice}'.strip())
    self.problem = problem


@dataclasses.dataclass(frozen=True)
class Pipeline:
  """The size of a pipeline: its stages, its circular repeats and the microbatches of a step."""

  stages: int = 1
  repeats: int = 1
  microbatches: int = 1

  def __post_init__(self) -> None:
    if self.repeats > 1 and self.microbatches < self.stages:
      raise UserError(
        f'With PIPELINE_REPEATS={self.repeats}, a microbatch comes back to the first of '
        f'{self.stages} stages. So GRADIENT_ACCUMULATION_STEPS must be at least {self.stages}, not '
        f'{self.microbatches}.'
      )

  @property
  def ticks(self) -> int:
    return self.microbatches * self.repeats + self.stages - 1

  def for_rows(self, rows: int) -> 'Pipeline':
    """The pipeline for a batch of another size, as in scoring, with `rows` sequences per pipeline.

    If the microbatches do not divide them, there is one microbatch for each stage instead.
    """
    divides = rows % self.microbatches == 0
    return self if divides else dataclasses.replace(self, microbatches=self.stages)


class Division(NamedTuple):
  """A size that the product of some mesh axes has to divide."""

  what: str
  size: int
  axes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class MeshLayout:
  """How a run is sharded over devices.

  Attributes:
    ici_shape: The size of each mesh axis within one slice.
    dcn_shape: The size of each mesh axis across slices. An axis's size is the product of the two.
    mode: 'explicit' puts shardings in the types; 'auto' leaves their propagation to the compiler.
    zero1: Shards the optimizer's state over the data axis too.
    topology: The TPU slice or the GPUs that the run is meant for. None uses the available devices.
    pipeline_repeats: How many times a microbatch passes through all stages (a circular pipeline).
  """

  ici_shape: MeshShape = dataclasses.field(default_factory=lambda: {'fsdp': -1})
  dcn_shape: MeshShape | None = None
  mode: Literal['explicit', 'auto'] = 'explicit'
  zero1: bool = False
  topology: str | None = None
  _: dataclasses.KW_ONLY
  pipeline_repeats: int = 1

  def __post_init__(self) -> None:
    check_choice('SHARD_MODE', self.mode, AXIS_TYPES)
    check_range('PIPELINE_REPEATS', self.pipeline_repeats, at_least=1, at_most=1024)

  @property
  def target(self) -> topologies.Topology | None:
    """The hardware that `topology` names, with all its slices."""
    if self.topology is None:
      return None
    return topologies.find(self.topology, count_slices(self.dcn_shape))

  def resolved(self, num_devices: int) -> 'MeshLayout':
    """This layout on so many devices. Its `ici_shape` has no -1, and only the axes above size 1."""
    ici, num_slices = named_sizes(self.ici_shape), count_slices(self.dcn_shape)
    fixed = abs(math.prod(ici.values())) * num_slices
    if num_devices % fixed or (-1 not in ici.values() and num_devices != fixed):
      slices = f' in each of {num_slices} slices' if num_slices > 1 else ''
      needed = f'a multiple of {fixed}' if -1 in ici.values() else fixed
      raise MeshMisfitError(
        f'The mesh {self.ici_shape}{slices} needs {needed} devices, but there are {num_devices}. '
        '(--cpu_devices=N simulates N.)'
      )
    ici = {axis: size if size > 0 else num_devices // fixed for axis, size in ici.items()}
    return dataclasses.replace(self, ici_shape={axis: ici[axis] for axis in ici if ici[axis] > 1})

  @functools.cached_property
  def axis_sizes(self) -> dict[str, int]:
    """Every axis's size over all slices. It is negative for an axis that is still -1."""
    ici, dcn = named_sizes(self.ici_shape), named_sizes(self.dcn_shape)
    return {axis: ici[axis] * dcn[axis] for axis in MESH_AXES}

  def sizes(self, num_devices: int) -> dict[str, int]:
    """The shape of the mesh on so many devices. It has no pipeline axis if that has size 1."""
    sizes = self.resolved(num_devices).axis_sizes
    return {axis: size for axis, size in sizes.items() if axis != PIPELINE or size > 1}

  def pipeline(self, num_devices: int, microbatches: int) -> Pipeline:
    stages = self.axis_sizes[PIPELINE]
    stages = stages if stages > 0 else self.sizes(num_devices).get(PIPELINE, 1)
    return Pipeline(stages, self.pipeline_repeats, microbatches) if stages > 1 else Pipeline()

  @property
  def fixed_size(self) -> int | None:
    """The number of devices that the mesh needs. None if an axis is -1, and so fills any number."""
    size = math.prod(named_sizes(self.ici_shape).values()) * count_slices(self.dcn_shape)
    return size if size > 0 else None

  def misfit(self, divisions: Sequence[Division]) -> str | None:
    """Describes the first of `divisions` that this `resolved` layout does not divide, if any."""
    sizes = self.axis_sizes
    for what, size, axes in divisions:
      if size % math.prod(sizes[axis] for axis in axes):
        factors = ' x '.join(f'{axis}={sizes[axis]}' for axis in axes if sizes[axis] > 1)
        return f'The mesh does not divide {what}: {size} is no multiple of {factors}.'
    return None

  def check(self, num_devices: int, divisions: Sequence[Division]) -> None:
    """Raises unless the mesh fits the devices and `divisions`. The error suggests other meshes."""
    ici = named_sizes(self.ici_shape)
    try:
      problem = self.resolved(num_devices).misfit(divisions)
    except MeshMisfitError as error:
      problem = error.problem
    if problem is None:
      return

    def cost(other: MeshLayout) -> tuple[int, float]:
      # Tensor and context parallelism communicate in every layer, so such meshes rank last.
      shape = named_sizes(other.ici_shape)
      distance = sum(abs(math.log2(shape[axis] / abs(ici[axis]))) for axis in MESH_AXES)
      return shape['tensor'] * shape['context'], distance

    stages = math.gcd(ici[PIPELINE], num_devices // count_slices(self.dcn_shape))
    working = (other for other in self.reshaped(num_devices, stages) if not other.misfit(divisions))
    nearest = sorted(working, key=cost)[:3]
    offers = ''.join(f'\n  --fdl.ICI_MESH_SHAPE="{other.ici_shape}"' for other in nearest)
    raise MeshMisfitError(
      problem,
      f'These meshes work:{offers}' if offers else f'No mesh of {num_devices} devices works.',
    )

  def reshaped(self, num_devices: int, stages: int) -> Iterator['MeshLayout']:
    """This layout with each `ici_shape` for these devices that has so many pipeline stages."""
    others = [axis for axis in MESH_AXES if axis != PIPELINE]
    per_stage, rest = divmod(num_devices, count_slices(self.dcn_shape) * stages)
    for factors in () if rest else _factorizations(per_stage, len(others)):
      ici = dict(zip(others, factors, strict=True), pipeline=stages)
      yield dataclasses.replace(self, ici_shape=ici).resolved(num_devices)

  def build(self, devices: Sequence[Any]) -> jax.sharding.Mesh:
    names, slices = tuple(self.sizes(len(devices))), count_slices(self.dcn_shape)
    if devices[0].platform == 'tpu':
      arrange = functools.partial(mesh_utils.create_device_mesh, allow_split_physical_axes=True)
      grid = self._grid(_tpu_slices(devices, slices), arrange)
    else:
      grid = self._in_order(in_node_order(devices))
    return jax.sharding.Mesh(grid, names, axis_types=(AXIS_TYPES[self.mode],) * len(names))

  def homes(self, mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh) -> Homes:
    """Where the devices of `build` or `abstract` are. Absent GPUs have one process to a node."""
    if isinstance(mesh, jax.sharding.Mesh):
      return Homes.of(mesh.axis_names, mesh.devices)
    per_node = mesh.size // count_slices(self.dcn_shape)
    if self.target and isinstance(self.target.chip, Gpu):
      per_node = min(per_node, Gpu.per_node)
    nodes = self._in_order(range(mesh.size)).astype(int) // per_node
    return Homes(mesh.axis_names, nodes, nodes)

  def _in_order(self, devices: Sequence[Any]) -> np.ndarray:
    """The grid in which neighbours in the list are neighbours along the last axes of a slice."""
    slices = np.array(devices, object).reshape(count_slices(self.dcn_shape), -1)
    return self._grid(list(slices), lambda shape, members: members.reshape(shape))

  def _grid(self, slices: Sequence[Any], arrange: Callable[[Any, Any], np.ndarray]) -> np.ndarray:
    """All slices' devices in the mesh's shape. `arrange(shape, members)` lays out one slice."""
    count = sum(map(len, slices))
    names = tuple(self.sizes(count))
    shapes = self.resolved(count).ici_shape, self.dcn_shape
    ici, dcn = ([named_sizes(shape)[axis] for axis in names] for shape in shapes)
    grid = np.empty(np.multiply(ici, dcn), object)
    places = itertools.product(*map(range, dcn))
    for place, members in zip(places, slices, strict=True):
      region = tuple(slice(at * size, (at + 1) * size) for at, size in zip(place, ici, strict=True))
      grid[region] = arrange(ici, members)
    return grid

  def abstract(self, num_devices: int) -> jax.sharding.AbstractMesh:
    """An abstract mesh for tracing. It has the topology's kind of device, if a topology is set."""
    names, sizes = zip(*self.sizes(num_devices).items(), strict=True)
    device, types = self.target and self.target.abstract_device, (AXIS_TYPES[self.mode],)
    return jax.sharding.AbstractMesh(sizes, names, types * len(names), abstract_device=device)


def row_divisions(rows: int, microbatches: int) -> list[Division]:
  """The batch sizes that a mesh must divide. A microbatch is not sharded over pipeline stages."""
  what = f'one of {microbatches} microbatches' if microbatches > 1 else 'a batch'
  within_stage = tuple(axis for axis in TABLE['batch'] if axis != PIPELINE)
  return [
    Division(f'the sequences of {what}', rows // microbatches, within_stage),
    Division('the sequences of a batch', rows, TABLE['batch']),
  ]


def named_sizes(shape: MeshShape | None) -> dict[str, int]:
  """Validates a mesh shape, and returns every axis's size in mesh order. -1 is left unresolved."""
  if isinstance(shape, list | tuple):
    if len(shape) != len(_PAX_AXES):
      raise UserError(f"A mesh shape is a dict, or Pax's [replica, data, mdl]; got {shape}.")
    shape = dict(zip(_PAX_AXES, shape, strict=True))
  shape = shape or {}
  for axis, size in shape.items():
    check_choice('mesh axis', axis, MESH_AXES)
    if size < 1 and size != -1:
      raise UserError(f'The size of the mesh axis {axis} must be positive or -1, not {size}.')
  if list(shape.values()).count(-1) > 1:
    raise UserError(f'Only one axis of a mesh may be -1; got {shape}.')
  return {axis: shape.get(axis, 1) for axis in MESH_AXES}


def count_slices(dcn_shape: MeshShape | None) -> int:
  sizes = named_sizes(dcn_shape).values()
  if -1 in sizes:
    raise UserError(f'DCN_MESH_SHAPE must give the number of slices, not -1; got {dcn_shape}.')
  return math.prod(sizes)


def mini_device_count(ici_shape: MeshShape | None, dcn_shape: MeshShape | None) -> int:
  """How many devices `--mini` simulates: eight, or more if the mesh's axes need them."""
  sizes = named_sizes(ici_shape).values()
  needed = math.prod(map(abs, sizes)) * count_slices(dcn_shape)
  if -1 not in sizes:
    return max(needed, _MINI_DEVICES)
  return needed * max(-(-_MINI_DEVICES // needed), 2)


def _tpu_slices(devices: Sequence[Any], count: int) -> list[Sequence[Any]]:
  def slice_of(device: Any) -> int:
    return getattr(device, 'slice_index', 0)

  groups = [list(group) for _, group in itertools.groupby(sorted(devices, key=slice_of), slice_of)]
  if len(groups) != count:
    raise UserError(f'There are {len(groups)} TPU slices, but DCN_MESH_SHAPE is for {count}.')
  return list(groups)


def _factorizations(number: int, parts: int) -> Iterator[tuple[int, ...]]:
  if parts == 1:
    yield (number,)
    return
  for factor in range(1, number + 1):
    if number % factor == 0:
      yield from ((factor, *rest) for rest in _factorizations(number // factor, parts - 1))
