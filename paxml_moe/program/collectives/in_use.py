"""The collectives that a model's step makes on a mesh.

They follow from the sharding rules, so no step need be traced or compiled first. Only groups that
the step uses are listed, since NCCL keeps GPU memory for each group that it has connected.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from paxml_moe.expert_parallel import weights
from paxml_moe.expert_parallel.all_to_all import ExchangeSpec
from paxml_moe.kernels import backend
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.program.collectives import kinds
from paxml_moe.sharding import storage
from paxml_moe.sharding.axes import MESH_AXES, mesh_axes, mesh_size


class Collective(NamedTuple):
  kind: kinds.Kind
  axes: tuple[str, ...]  # In the mesh's order.

  def __str__(self) -> str:
    return f'{self.kind.name} over {" x ".join(self.axes)}'


def of_step(blueprint: Blueprint, zero1: bool) -> list[Collective]:
  """The distinct collectives of a training step on the current mesh and back end."""
  found = (
    Collective(kind, tuple(axis for axis in MESH_AXES if axis in axes))
    for axes, used in _by_axes(blueprint, zero1)
    for kind in used
    if axes
  )
  return list(dict.fromkeys(found))


def of_every_kind(target: backend.Backend) -> list[Collective]:
  """Each kind over the expert axis of the current mesh, and over all axes that split the batch."""
  dense = kinds.ALL_GATHER, kinds.REDUCE_SCATTER, kinds.ALL_REDUCE, kinds.PERMUTE, kinds.ALL_TO_ALL
  groups = dict.fromkeys([mesh_axes('experts'), mesh_axes('batch')])
  found = [Collective(kind, axes) for axes in groups if axes for kind in dense]
  if ExchangeSpec().implementation(target).code:
    found.append(Collective(kinds.RAGGED_ALL_TO_ALL, mesh_axes('experts')))
  return found


def _by_axes(
  blueprint: Blueprint, zero1: bool
) -> Iterator[tuple[tuple[str, ...], Iterable[kinds.Kind]]]:
  there_and_back, stages = (kinds.ALL_GATHER, kinds.REDUCE_SCATTER), mesh_axes('stages')
  for logical in dict.fromkeys(spec.axes for spec in blueprint.weights.values()):
    stored = tuple(axis for axis in mesh_axes('storage') if axis in storage.storage_axes(logical))
    # A pipelined layer's weights stay on their stage.
    for axes in stored, tuple(axis for axis in stored if axis not in stages):
      yield axes, there_and_back
      if 'experts' in logical and mesh_size(axes) >= weights.FEWEST_TO_REGROUP:
        yield axes, [kinds.ALL_TO_ALL]
  yield mesh_axes('batch') + mesh_axes('length'), [kinds.ALL_REDUCE]
  yield mesh_axes('replicas'), [kinds.ALL_REDUCE, *(there_and_back if zero1 else ())]
  yield mesh_axes('mlp'), [kinds.ALL_REDUCE, kinds.ALL_GATHER]
  yield mesh_axes('length'), [kinds.PERMUTE, kinds.ALL_GATHER]
  yield stages, [kinds.PERMUTE, kinds.ALL_TO_ALL, *there_and_back]
  if blueprint.routers:
    yield mesh_axes('experts'), there_and_back
  for spec in blueprint.op_specs:
    if isinstance(spec, ExchangeSpec) and spec.implementation(backend.current()).code:
      yield mesh_axes('experts'), [kinds.RAGGED_ALL_TO_ALL]
