"""A mesh for any number of GPU nodes."""

import math
from typing import Any

from paxml_moe.experiments.transformer import DenseTransformer
from paxml_moe.hardware import topologies
from paxml_moe.sharding.mesh import named_sizes


def mesh_of(experiment: DenseTransformer, **fixed: int) -> dict[str, int]:
  """The `fixed` axes, and FSDP over as many of the TOPOLOGY's devices as divide the model's width.

  What is left, such as the 3 of three nodes, is data parallelism.
  """
  count = topologies.find(experiment.TOPOLOGY).num_devices if experiment.TOPOLOGY else 1
  replicas = count // math.gcd(count, experiment.MODEL_DIMS)
  return ({'data': replicas} if replicas > 1 else {}) | {'fsdp': -1, **fixed}


def on_any_nodes(**fixed: int) -> Any:
  """`mesh_of`, as a value for ICI_MESH_SHAPE in a class's body."""
  return property(lambda experiment: mesh_of(experiment, **fixed))


def beside_replicas() -> Any:
  """A value for ZERO1: on if the GPUs have a data axis, which would else repeat the whole state."""

  def has_replicas(experiment: DenseTransformer) -> bool:
    is_for_gpus = experiment.TOPOLOGY is not None and experiment.platform() == 'gpu'
    return is_for_gpus and named_sizes(experiment.ICI_MESH_SHAPE)['data'] != 1

  return property(has_replicas)
