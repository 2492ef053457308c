"""The sizes and FLOPs of a training step that do not depend on the mesh, found by tracing."""

import collections
import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from paxml_moe.base_layer import remat
from paxml_moe.cost_model.operations import Operations, flops_per_token, is_split
from paxml_moe.data.batch import Batch
from paxml_moe.kernels.attention.choice import AttentionSpec
from paxml_moe.model.blueprint import Blueprint, on_no_devices
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.training.step import objective
from paxml_moe.weights import WeightSpec

ATTENTION_CONTEXT = 'attention_context'


class Activation(NamedTuple):
  """An activation that remat can either save or recompute. Sizes are per sequence, for all layers.

  Attributes:
    names: Its names in a remat policy. Saving any of them saves it.
    bytes: Its size. Inside the experts, a token counts once for each expert that it is routed to.
    flops: The FLOPs that it takes to recompute.
    is_split: Whether tensor parallelism shards it.
    is_of_experts: Whether it is computed inside the experts, so that it grows with their buffer.
    is_dense_product: Whether it is the result of a dense matmul, which `save_dot_only` saves.
    reruns_experts: Whether recomputing it takes a matmul of the experts.
  """

  names: tuple[str, ...]
  bytes: float
  flops: float
  is_split: bool = False
  is_of_experts: bool = False
  is_dense_product: bool = False
  reruns_experts: bool = False


class Workload:
  """The work of training the unsharded model on one row, which is one sequence of a batch.

  Attributes:
    trained: The weights that get a gradient.
    optimizer_share: The bytes of optimizer state for each byte of those weights.
    blocks: The weights of each kind of block, by the prefix of their paths.
    activations: The activations that remat can save.
    input_bytes_per_row: The bytes of all the blocks' inputs.
    other_bytes_per_row: The bytes of all else that is saved for the backward pass, with full remat
      (key True) and with no remat (key False).
    carried_bytes: The bytes that pass from block to block for one token.
    token_bytes: The bytes of one token's hidden state [D], where D is `width`.
    routed_bytes: The bytes of one token as its experts take it, which may be in a latent.
    scratch_bytes: The largest temporary memory of any kernel, per token.
    head_flops_per_row: The forward FLOPs of the output head.
    has_ring: Whether context parallelism uses ring attention, or all-gathers keys and values.
    passes: A step's FLOPs, without recomputation, in forward passes.
    frozen_passes: The part of `passes` that is a teacher's or a reference model's.
    task: Its objective decides whether the backward pass recomputes the logits.
  """

  def __init__(self, program: Program, batch_fields: Collection[str] = ()) -> None:
    self.blueprint = blueprint = program.model.stored
    self.task, self.seq_len, self.passes = program.task, program.seq_len, program.passes
    self.num_layers = sum(map(len, blueprint.stacks.values()))
    self.top_k = max((router.top_k for router in blueprint.routers.values()), default=0)
    table = next(spec for spec in blueprint.weights.values() if 'vocab' in spec.axes)
    self.width, self.token_bytes = table.shape[-1], table.shape[-1] * itemsize_in_use(table)
    widths = (
      spec.shape[spec.axes.index('embed')]
      for spec in blueprint.weights.values()
      if {'experts', 'embed'} <= {*spec.axes}
    )
    self.routed_bytes = max(widths, default=self.width) * itemsize_in_use(table)
    self.blocks = {
      prefix: [spec for path, spec in blueprint.weights.items() if path.startswith(prefix)]
      for prefix in blueprint.stacks
    }
    trained = program.task.train.learner.trained(program.blueprint)
    self.trained = [blueprint.weights[path] for path in trained]
    shapes = program.partitioning.shapes
    trained_bytes = bytes_of([shapes.weights[path] for path in trained])
    self.optimizer_share = bytes_of(shapes.optimizer) / max(trained_bytes, 1)

    trace = functools.partial(_trace, program, batch_fields)
    step, saved = trace(remat.NOTHING, 1)
    needed = remat.named_bytes(step, only_recomputed=True)
    self.input_bytes_per_row = inputs = needed.pop(remat.LAYER_INPUTS, 0)
    self.carried_bytes = inputs / (self.seq_len * max(self.num_layers, 1))
    self.activations = _activations(program.blueprint, needed, self.seq_len)
    # Bytes saved for the backward pass per sequence: those at batch size 2 minus those at batch
    # size 1, so that the weights cancel out.
    self.other_bytes_per_row = others = {True: trace(remat.NOTHING, 2)[1] - saved - inputs}
    if blueprint.auto or not (blueprint.remat or remat.Remat()).recomputes:
      others[False] = trace(remat.EVERYTHING, 2)[1] - trace(remat.EVERYTHING, 1)[1] - inputs

    ops = blueprint.op_specs
    self.has_ring = any(isinstance(spec, AttentionSpec) for spec in ops)
    self.scratch_bytes = max((spec.scratch_bytes(program.backend) for spec in ops), default=0)
    self.head_flops_per_row = _head_flops(blueprint, self.seq_len)
    self.trains_head = any('vocab' in spec.axes for spec in self.trained)
    self.frozen_passes = self.passes - (2 if program.blueprint.adapters else 3)
    self.moe_layers = sum(
      len(block[0].layers or ())
      for block in self.blocks.values()
      if any('experts' in spec.axes for spec in block)
    )
    self._program = program

  @functools.cached_property
  def operations(self) -> Operations:
    """Only the estimate of time needs these. That of memory runs at every launch on a GPU."""
    return Operations(self._program, self.head_flops_per_row)


def _trace(program: Program, fields: Collection[str], policy: str, rows: int) -> tuple[Any, int]:
  """The step's jaxpr under this remat policy, and the bytes saved for its backward pass."""
  task, model = program.task, program.model

  def both_passes(weights: Weights, batch: Batch) -> Any:
    def loss(trained: Weights) -> jax.Array:
      ctx = objective.context_of(batch, step=1)
      return objective.loss_stats(task, model, weights | trained, batch, ctx).loss.total

    paths = task.train.learner.trained(program.blueprint)
    pullback = jax.vjp(loss, {path: weights[path] for path in paths})[1]
    return pullback, pullback(1.0)

  batch = jax.tree.map(
    lambda field: jax.ShapeDtypeStruct((rows, *field.shape[1:]), field.dtype),
    program.abstract_batch(fields),
  )
  with on_no_devices(), remat.forced.set_to(remat.Remat(policy)):
    traced = jax.make_jaxpr(both_passes, return_shape=True)
    step, (saved, _) = traced(program.partitioning.shapes.weights, batch)
  return step.jaxpr, bytes_of(saved)


def itemsize_in_use(spec: WeightSpec) -> int:
  return np.dtype(spec.dtype if spec.cast is None else spec.cast).itemsize


def output_width(spec: WeightSpec) -> float:
  """How many outputs a matrix computes for each token."""
  return spec.active_share * math.prod(spec.shape) / spec.fan_in


def _activations(
  blueprint: Blueprint, needed: Mapping[str, int], length: int
) -> tuple[Activation, ...]:
  """Describes each named activation in `needed`, which maps its name to its bytes per sequence."""
  matrices: dict[str, list[WeightSpec]] = collections.defaultdict(list)
  for prefix in blueprint.stacks:
    for path, spec in blueprint.weights.items():
      if path.startswith(prefix) and len(spec.shape) > 1 and not path.endswith('bias'):
        matrices[path.removeprefix(prefix).removesuffix('.kernel')].append(spec)

  def flops(names: Iterable[str]) -> float:
    return length * sum(flops_per_token(spec) for name in names for spec in matrices[name])

  # Saving the output of a residual branch (`mixer_output`, `ffn_output`) avoids recomputing the
  # matmuls that project back to the model width. `ends` lists those for each branch.
  ends: dict[str, list[str]] = collections.defaultdict(list)
  for name, (spec, *_) in matrices.items():
    if spec.axes[-1] == 'embed':
      is_latent = 'experts' in spec.axes and remat.ROUTED_OUTPUT in needed
      ends[remat.ROUTED_OUTPUT if is_latent else f'{name.partition(".")[0]}_output'].append(name)
  last = set().union(*ends.values())

  def describe(name: str, size: float) -> Activation:
    if name == ATTENTION_CONTEXT:
      attention = blueprint.flops_per_row - flops(matrices) - _head_flops(blueprint, length)
      return Activation((name,), size, max(attention, 0), is_split=True)
    if name not in matrices:
      names = (name, *ends[name]) if len(ends[name]) == 1 else (name,)
      has_experts = any('experts' in matrices[end][0].axes for end in ends[name])
      return Activation(names, size, flops(ends[name]), False, False, len(names) > 1, has_experts)
    specs = matrices[name]
    # The traced size of an expert activation includes CPU-only padding, so use the weights' shapes.
    if is_of_experts := 'experts' in specs[0].axes:
      sizes = (
        output_width(spec) * itemsize_in_use(spec) * len(spec.layers or ()) for spec in specs
      )
      size = length * sum(sizes)
    is_sharded = any(map(is_split, specs[0].axes))
    kind = is_of_experts, not is_of_experts, is_of_experts
    return Activation((name,), size, flops([name]), is_sharded, *kind)

  return tuple(describe(name, size) for name, size in needed.items() if name not in last)


def _head_flops(blueprint: Blueprint, length: int) -> float:
  return 2 * length * blueprint.vocab_size * blueprint.width * (1 + len(blueprint.mtp_prefixes))


def bytes_of(arrays: object) -> int:
  return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))
