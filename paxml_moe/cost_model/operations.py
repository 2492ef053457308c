"""A model's matmuls and kernels, as the estimate of their time needs them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.expert_mlp.choice import ExpertsSpec
from paxml_moe.kernels.op_spec import Implementation, OpSpec
from paxml_moe.kernels.quantization import DenseSpec
from paxml_moe.model.blueprint import on_no_devices
from paxml_moe.program import Program
from paxml_moe.sharding.axes import TABLE
from paxml_moe.training.optimizers import Muon
from paxml_moe.weights import WeightSpec


class Matrix(NamedTuple):
  """The matrix of a layer's matmul, or a LoRA factor.

  Attributes:
    experts: How many experts have one each. 0 for a dense matmul.
    splits: Whether tensor parallelism shards its inputs, and its outputs.
  """

  inputs: int
  outputs: int
  experts: int
  splits: tuple[bool, bool]
  is_trained: bool
  is_eight_bit: bool

  def sides(self, tensor: int) -> tuple[float, float]:
    """The inputs and outputs on one of `tensor` devices."""
    return self.inputs / tensor ** self.splits[0], self.outputs / tensor ** self.splits[1]


class Operations:
  """FLOPs are those of the forward pass over one sequence.

  Attributes:
    matrices: The hidden layers' matrices, and how many there are of each.
    dense_flops: The FLOPs of the layers' weights outside the experts.
    expert_flops: The FLOPs of the experts' weights.
    other_flops: The FLOPs of routers, convolutions and custom layers.
    optimizer_flops: The FLOPs of an update's own matmuls, which only Muon has.
  """

  def __init__(self, program: Program, head_flops: float) -> None:
    blueprint, learner = program.blueprint, program.task.train.learner
    self._specs, self._backend = blueprint.op_specs, program.backend

    trained = learner.trained(blueprint)
    self.matrices: collections.Counter[Matrix] = collections.Counter()
    self.dense_flops = self.expert_flops = 0.0
    counted = head_flops + sum(op.flops * layers for op, layers in blueprint.mixing.items())
    for path, spec in blueprint.weights.items():
      flops = program.seq_len * flops_per_token(spec)
      if sides := spec.matrix or spec.factor:
        self.matrices[self._matrix(spec, sides, path in trained)] += len(spec.layers or [None])
        counted += flops
      if 'experts' in spec.axes:
        self.expert_flops += flops
      elif not spec.is_table:
        self.dense_flops += flops
    self.other_flops = max(blueprint.flops_per_row - counted, 0)

    steps = learner.optimizer.newton_schulz_steps if isinstance(learner.optimizer, Muon) else 0
    updated = ((matrix, count) for matrix, count in self.matrices.items() if matrix.is_trained)
    self.optimizer_flops = steps * sum(n * _newton_schulz_flops(matrix) for matrix, n in updated)

  def implementation(
    self, kind: type[OpSpec], where: Callable[[Any], bool] = lambda spec: True, tensor: int = 1
  ) -> Implementation | None:
    """What runs the first op of this kind, with this much tensor parallelism, if there is one."""
    spec = next((spec for spec in self._specs if isinstance(spec, kind) and where(spec)), None)
    if isinstance(spec, ExpertsSpec):
      spec = dataclasses.replace(spec, hidden=spec.hidden // tensor)
    return None if spec is None else _implementation(spec, self._backend)

  def _matrix(self, spec: WeightSpec, sides: tuple[tuple[int, ...], ...], trained: bool) -> Matrix:
    inputs, outputs = (math.prod(spec.shape[dim] for dim in dims) for dims in sides)
    first, second = (any(is_split(spec.axes[dim]) for dim in dims) for dims in sides)
    if 'experts' in spec.axes:
      experts, impl = spec.shape[spec.axes.index('experts')], self.implementation(ExpertsSpec)
      quantizer = impl and impl.code.quantizer
    else:  # A matrix for each of several heads or groups counts as one wide matrix.
      experts, impl = 0, self.implementation(DenseSpec)
      outputs, quantizer = math.prod(spec.shape) // inputs, impl and impl.code
    is_eight_bit = bool(quantizer and spec.matrix)
    return Matrix(inputs, outputs, experts, (first, second), trained, is_eight_bit)


def flops_per_token(spec: WeightSpec) -> float:
  return 2 * spec.size * spec.active_share


def is_split(axis: str | None) -> bool:
  """Whether tensor parallelism shards this logical axis."""
  return axis is not None and 'tensor' in TABLE[axis]


@functools.lru_cache(maxsize=256)
def _implementation(spec: OpSpec, target: Backend) -> Implementation:
  # A cluster has the tuned kernels, even if the machine that plans for it does not.
  with on_no_devices(), mosaic_gpu.as_if_installed.set_to(True):
    return spec.implementation(target)


def _newton_schulz_flops(matrix: Matrix) -> float:
  short, long = sorted((matrix.inputs, matrix.outputs))
  return max(matrix.experts, 1) * (4 * short**2 * long + 2 * short**3)
