"""Which node and which process each device of a mesh belongs to."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paxml_moe.hardware.chips import Gpu


class Span(NamedTuple):
  """The most nodes, and the most processes, that one group of a collective reaches."""

  nodes: int = 1
  processes: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Homes:
  """A label for each device's node and for its process, in two arrays of the mesh's shape.

  A node is up to eight GPUs that XLA found on one host or in one NVLink domain, or a TPU slice.
  """

  axis_names: tuple[str, ...]
  nodes: np.ndarray
  processes: np.ndarray

  @classmethod
  def of(cls, axis_names: Sequence[str], devices: np.ndarray) -> 'Homes':
    labels: dict[tuple[int, int], int] = {}
    nodes, counts = {}, collections.Counter[int]()
    for device in in_node_order(list(devices.flat)):
      domain = _domain(device)
      part = counts[domain] // Gpu.per_node if device.platform == 'gpu' else 0
      nodes[device.id] = labels.setdefault((domain, part), len(labels))
      counts[domain] += 1
    pairs = np.array([(nodes[device.id], device.process_index) for device in devices.flat])
    return cls(tuple(axis_names), *(column.reshape(devices.shape) for column in pairs.T))

  def span(self, axes: Sequence[str]) -> Span:
    """How far the groups of devices along these mesh axes reach."""
    dims = [self.axis_names.index(axis) for axis in axes]
    size = np.prod([self.nodes.shape[dim] for dim in dims], dtype=int)

    def most_distinct(labels: np.ndarray) -> int:
      groups = np.moveaxis(labels, dims, range(-len(dims), 0)).reshape(-1, size)
      return 1 + int(np.count_nonzero(np.diff(np.sort(groups)), axis=1).max())

    return Span(most_distinct(self.nodes), most_distinct(self.processes))


def in_node_order(devices: Sequence[Any]) -> list[Any]:
  """The devices, node by node. JAX lists them by process, and a scheduler may deal those out."""
  return sorted(devices, key=lambda device: (_domain(device), device.id))


def _domain(device: Any) -> int:
  """XLA numbers the TPU slices, and the hosts or NVLink domains of GPUs."""
  return getattr(device, 'slice_index', 0)
