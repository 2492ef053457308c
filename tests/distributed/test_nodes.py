"""The order of GPUs in a mesh, and the nodes and processes that its axes span."""

import dataclasses

import numpy as np
import pytest

from paxml_moe.distributed.nodes import Homes, Span
from paxml_moe.sharding import mesh as mesh_lib
from paxml_moe.sharding.mesh import MeshLayout


@dataclasses.dataclass(frozen=True)
class Gpu:
  id: int
  process_index: int
  slice_index: int
  platform: str = 'gpu'


def grid_of(layout, gpus, monkeypatch):
  """JAX's mesh takes only its own devices."""
  monkeypatch.setattr(mesh_lib.jax.sharding, 'Mesh', lambda grid, names, **_: (names, grid))
  return layout.build(gpus)


@pytest.mark.parametrize('dcn', [None, {'fsdp': 2}])
def test_the_expert_axis_stays_in_a_node_when_ranks_are_dealt_out_to_the_nodes(dcn, monkeypatch):
  """As with `srun --distribution=cyclic`, which starts process i on node i % 2."""
  gpus = [Gpu(rank, rank, slice_index=rank % 2) for rank in range(16)]
  names, grid = grid_of(MeshLayout({'fsdp': -1, 'expert': 8}, dcn), gpus, monkeypatch)
  assert [{gpu.slice_index for gpu in group} for group in grid.reshape(2, 8)] == [{0}, {1}]
  homes = Homes.of(names, grid)
  assert (homes.span(['expert']), homes.span(['fsdp'])) == (Span(1, 8), Span(2, 2))


@pytest.mark.parametrize(
  ('node_sizes', 'shape', 'nodes'),
  [
    ([4, 4], (1, 8), 2),
    ([4, 4], (2, 4), 1),
    ([6, 2], (2, 4), 2),  # Only the second group leaves its node.
    ([6, 2], (4, 2), 1),
    ([16], (1, 16), 2),  # XLA's kernel takes at most eight GPUs.
  ],
)
def test_nodes_are_counted_as_they_are(node_sizes, shape, nodes):
  hosts = np.repeat(range(len(node_sizes)), node_sizes)
  grid = np.array([Gpu(place, host, host) for place, host in enumerate(hosts)]).reshape(shape)
  assert Homes.of(['fsdp', 'expert'], grid).span(['expert']).nodes == nodes


@pytest.mark.parametrize(
  ('topology', 'ici', 'dcn', 'nodes'),
  [
    ('h100-32', {'fsdp': 4, 'expert': 8}, None, 1),
    ('h100-32', {'expert': 32}, None, 4),
    ('h100-32', {'fsdp': 2, 'expert': 8, 'tensor': 2}, None, 2),
    ('h100-8', {'data': 4, 'expert': 2}, {'expert': 2}, 2),
    ('v5p-32', {'expert': 16}, None, 1),
  ],
)
def test_the_nodes_of_a_topology_that_is_not_here(topology, ici, dcn, nodes):
  layout = MeshLayout(ici, dcn, topology=topology)
  homes = layout.homes(layout.abstract(layout.target.num_devices))
  assert homes.span(['expert']) == Span(nodes, nodes) and homes.span([]) == Span(1, 1)
