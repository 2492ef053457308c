"""What a training step asks of any mesh, found once."""

import dataclasses
import math
from collections.abc import Collection

import jax
import numpy as np

from paxml_moe.data.batch import Batch
from paxml_moe.execution import objective
from paxml_moe.execution.program import Program
from paxml_moe.model.blueprint import Blueprint, on_no_devices
from paxml_moe.model.forward import Weights
from paxml_moe.weights import WeightSpec


@dataclasses.dataclass(frozen=True)
class Workload:
  """Sizes are of the whole model and the whole batch.

  Attributes:
    trained: The paths of the weights that get a gradient.
    optimizer_share: The optimizer's bytes for each byte of those weights.
    saved_bytes_per_row: What the forward pass keeps for the backward pass.
    recomputes: Whether the backward pass runs each block again.
    width: D, the numbers in a token's activation.
    token_bytes: Their size.
  """

  blueprint: Blueprint
  rows: int
  seq_len: int
  trained: frozenset[str]
  optimizer_share: float
  saved_bytes_per_row: int
  recomputes: bool
  width: int
  token_bytes: int

  @classmethod
  def of(cls, program: Program, batch_fields: Collection[str] = ()) -> 'Workload':
    blueprint, shapes = program.model.stored, program.layout.shapes
    trained = program.task.train.learner.trained(program.blueprint)

    def backward_pass(weights: Weights, batch: Batch) -> object:
      def loss(some: Weights) -> jax.Array:
        ctx = objective.context_of(batch, step=1)
        return objective.tally(program.task, program.model, weights | some, batch, ctx).loss.total

      return jax.vjp(loss, {path: weights[path] for path in trained})[1]

    def saved_bytes(rows: int) -> int:
      batch = jax.tree.map(
        lambda field: jax.ShapeDtypeStruct((rows, *field.shape[1:]), field.dtype),
        program.abstract_batch(batch_fields),
      )
      with on_no_devices():
        return _bytes_of(jax.eval_shape(backward_pass, shapes.weights, batch))

    table = next(spec for spec in blueprint.weights.values() if 'vocab' in spec.axes)
    stack = getattr(program.task.model, 'stack_tpl', None)
    return cls(
      blueprint,
      program.batch_size,
      program.seq_len,
      frozenset(trained),
      _bytes_of(shapes.optimizer) / max(_bytes_of([shapes.weights[path] for path in trained]), 1),
      saved_bytes(2) - saved_bytes(1),  # The difference leaves the weights out.
      getattr(stack, 'checkpoint_policy', None) != 'save_everything',
      table.shape[-1],
      table.shape[-1] * itemsize_in_use(table),
    )

  @property
  def blocks(self) -> list[list[WeightSpec]]:
    """The weights of each kind of block."""
    return [
      [spec for path, spec in self.blueprint.weights.items() if path.startswith(prefix)]
      for prefix in self.blueprint.stacks
    ]

  @property
  def num_layers(self) -> int:
    return sum(map(len, self.blueprint.stacks.values()))


def itemsize_in_use(spec: WeightSpec) -> int:
  return np.dtype(spec.dtype if spec.cast is None else spec.cast).itemsize


def _bytes_of(arrays: object) -> int:
  return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))
