"""A task on a mesh: the shapes and shardings of its state and batches, and tracing on that mesh."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import linen as nn
from jax.sharding import NamedSharding, PartitionSpec

from paxml_moe.base_task import BaseTask
from paxml_moe.context import TOKEN_AXES
from paxml_moe.data.batch import INTEGER_FIELDS, Batch
from paxml_moe.errors import UserError, check_choice, check_range, suggest
from paxml_moe.hardware import chips, gpu_pipelining, host
from paxml_moe.kernels import backend, op_spec, precision
from paxml_moe.model import frozen_weights
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import DrawnWeights, WeightSource
from paxml_moe.model.model import Model, Weights
from paxml_moe.sharding import axes, storage
from paxml_moe.sharding.mesh import Division, row_divisions
from paxml_moe.training.step.state import StatePartitioning, TrainState, bytes_per_device, offloaded

# The XLA flags that affect correctness, and so apply to every compiled function. The others only
# tune the training step.
_FLAGS_FOR_ALL_FUNCTIONS = {
  *chips.GPU_NUMERICS_FLAGS,
  *chips.GPU_EXCHANGE_FLAGS,
  *host.ORDERED_CPU_SCHEDULE,
}


class ShardedTask:
  """A task on a mesh. Creating one checks that the mesh divides it, and allocates no arrays.

  `devices` may be just a number of devices, for a task that is only described or lowered.
  """

  def __init__(
    self, task: BaseTask, batch_size: int, seq_len: int, devices: Sequence[Any] | int
  ) -> None:
    check_range('The batch size', batch_size, at_least=1, at_most=2**20)
    check_range('MAX_SEQ_LEN', seq_len, at_least=1, at_most=2**24)
    check_range('The tokens in a batch', batch_size * seq_len, at_most=2**32)
    for kernel in task.plain_kernels:
      check_choice('kernel in PLAIN_KERNELS', kernel, (*backend.SWITCHES, 'all'))
    self.task, self.batch_size, self.seq_len = task, batch_size, seq_len
    num_devices = devices if isinstance(devices, int) else len(devices)
    pipeline = task.mesh.pipeline(num_devices, task.train.accumulation_steps)
    blueprint = Blueprint.of(task.model, seq_len, pipeline)
    if pipeline.stages > 1 and not blueprint.placements:
      raise UserError('The pipeline axis takes the layers of a Stack, and this model has none.')
    self.blueprint = frozen_weights.held_as(
      task.frozen_dtype, blueprint, blueprint.base_paths, task.train.initial_weights
    )
    if blueprint.adapters and task.train.learner.qk_clip is not None:
      raise UserError('QK_CLIP shrinks weights that LoRA keeps frozen. Choose one.')
    task.train.learner.multipliers(self.blueprint)  # Reports a wrong pattern before any work.
    frozen = {
      name: Model(
        other.model,
        frozen_weights.held_as(task.frozen_dtype, theirs, theirs.weights, other.weights),
      )
      for name, other in task.frozen_models.items()
      for theirs in [Blueprint.of(other.model, seq_len, pipeline)]
    }
    self.model = Model(task.model, self.blueprint, frozen)
    # Token ids must fit every model: a teacher's vocabulary may be padded less than the student's.
    vocab_size = min(model.blueprint.vocab_size for model in (self.model, *frozen.values()))
    self.limits = self.blueprint.limits._replace(
      vocab_size=vocab_size, extra_fields=tuple(task.extra_fields), pairs=task.reads_pairs
    )
    task.mesh.check(num_devices, self.divisions)
    self.mesh: Any = (
      task.mesh.abstract(devices) if isinstance(devices, int) else task.mesh.build(devices)
    )
    self.replicated = NamedSharding(self.mesh, PartitionSpec())
    self.homes = task.mesh.homes(self.mesh)
    with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
      plain = backend.SWITCHES if 'all' in task.plain_kernels else task.plain_kernels
      self.backend = dataclasses.replace(
        backend.current(),
        plain=frozenset(plain),
        expert_span=self.homes.span(axes.mesh_axes('experts')),
      )
      self.partitioning = StatePartitioning(task, self.model)
      self.batch_sharding = NamedSharding(self.mesh, axes.spec(TOKEN_AXES))
    self.shardings: TrainState = jax.tree.map(
      lambda spec: NamedSharding(self.mesh, spec), self.partitioning.specs
    )
    if task.train.offload_optimizer:
      on_host = jax.tree.map(
        offloaded, self.shardings.optimizer, self.partitioning.shapes.optimizer
      )
      self.shardings = self.shardings._replace(optimizer=on_host)

  @property
  def divisions(self) -> list[Division]:
    """Every size that the mesh has to divide."""
    steps = self.task.train.accumulation_steps
    if self.batch_size % steps:
      raise UserError(
        f'GRADIENT_ACCUMULATION_STEPS={steps} does not divide the batch size {self.batch_size}.'
      )
    return [*self.model.stored.divisions, *row_divisions(self.batch_size, steps)]

  def with_module(self, module: nn.Module) -> Self:
    """A copy for forward passes of another module with the same weights, with no tuned kernels."""
    other = copy.copy(self)
    # `module` may compute in a different dtype, so no weight is cast for it in advance.
    specs = self.blueprint.weights.items()
    uncast = {path: dataclasses.replace(spec, cast=None) for path, spec in specs}
    other.model = Model(module, dataclasses.replace(self.blueprint, weights=uncast))
    other.backend = dataclasses.replace(self.backend, plain=frozenset(backend.SWITCHES))
    return other

  @contextlib.contextmanager
  def tracing(self) -> Iterator[None]:
    """Sets the current mesh and kernel back end, for tracing. The mesh needs no real devices."""
    with (
      jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh),
      backend.use(self.backend),
      precision.true_float32(self.backend),
    ):
      yield

  @property
  def implementations(self) -> list[op_spec.Implementation]:
    """The distinct kernel implementations that the model uses on these devices."""
    with self.tracing():
      return list(
        dict.fromkeys(spec.implementation(self.backend) for spec in self.model.stored.op_specs)
      )

  def jit(
    self, fn: Callable[..., Any], xla_flags: dict[str, Any] | None = None, **options: Any
  ) -> Any:
    """`jax.jit` of a function that is traced on this mesh. Results are replicated by default."""

    @functools.wraps(fn)
    def on_mesh(*args: Any) -> Any:
      with self.tracing():
        return fn(*args)

    defaults: dict[str, Any] = {'out_shardings': self.replicated}
    if isinstance(self.mesh, jax.sharding.Mesh):
      defaults['compiler_options'] = {
        name: value for name, value in self.xla_flags.items() if name in _FLAGS_FOR_ALL_FUNCTIONS
      } | (xla_flags or {})
    return jax.jit(on_mesh, **defaults | options)

  @property
  def mesh_device(self) -> Any:
    """A device, perhaps abstract, with the `platform` and `device_kind` that the step is for."""
    return self.mesh.abstract_mesh.abstract_device or jax.devices()[0]

  @property
  def chip(self) -> chips.Chip | None:
    """The specs of the accelerator that the step is for. None for a CPU or an unknown chip."""
    return chips.of_kind(self.mesh_device.device_kind)

  @property
  def xla_flags(self) -> dict[str, Any]:
    """The training step's compiler options: the chip's defaults, overridden by XLA_FLAGS."""
    device = self.mesh_device
    defaults = chips.default_xla_flags(device.platform, device.device_kind, self.mesh.size)
    with self.tracing():
      if self.blueprint.prefetches and storage.xla_can_prefetch(device.platform):
        defaults = {**defaults, **gpu_pipelining.flags(self.chip, self.state_bytes_per_device)}
    given = self.task.train.xla_flags
    for name, value in given.items():
      if value is None and name not in defaults:
        hint = suggest(name, defaults) if defaults else 'These devices have none.'
        raise UserError(f'XLA_FLAGS removes {name}, which is not a default. {hint}')
    return {name: value for name, value in {**defaults, **given}.items() if value is not None}

  @property
  def passes(self) -> float:
    """A training step's FLOPs, without recomputation, in forward passes of the model."""
    frozen = sum(other.blueprint.flops_per_row for other in self.model.frozen.values())
    # Under LoRA, the backward pass computes no gradient for the base weights.
    passes = 2 if self.blueprint.adapters else 3
    return passes + self.task.reads_base + frozen / (self.blueprint.flops_per_row or 1)

  @property
  def flops_per_step(self) -> int:
    return round(self.passes * self.blueprint.flops_per_row * self.batch_size)

  @property
  def abstract_state(self) -> TrainState:
    return jax.tree.map(
      lambda shape, sharding: shape.update(sharding=sharding),
      self.partitioning.shapes,
      self.shardings,
    )

  @property
  def state_bytes_per_device(self) -> int:
    _, *arrays = self.abstract_state
    return bytes_per_device(arrays)

  @property
  def offloaded_state_bytes(self) -> int:
    """The bytes of optimizer state that the host holds for each device."""
    return bytes_per_device(self.abstract_state, on_host=True)

  def abstract_batch(self, optional_fields: Collection[str] = ()) -> Batch:
    def field(name: str) -> Any:
      if name == 'extras':
        return dict.fromkeys(self.limits.extra_fields, field('weights')) or None
      if name in Batch._field_defaults and name not in optional_fields:
        return None
      shape: tuple[int, ...] = (self.batch_size, self.seq_len)
      if name == 'forced_routed_experts':
        if (routes := self.blueprint.limits.routes) is None:
          raise UserError('Routes cannot be forced on a model that has no experts.')
        shape += (len(routes.moe_layers), routes.top_k)
      dtype = np.int32 if name in INTEGER_FIELDS else np.float32
      return jax.ShapeDtypeStruct(shape, dtype, sharding=self.batch_sharding)

    return Batch(*map(field, Batch._fields))

  def local_rows(self, batch_size: int) -> list[int]:
    """The indices of the sequences of a global batch that this host's devices hold."""
    shards: Any = self.batch_sharding.addressable_devices_indices_map((batch_size, self.seq_len))
    return sorted({row for index in shards.values() for row in range(batch_size)[index[0]]})

  def put_batch(self, local: Batch, batch_size: int) -> Batch:
    """Sends this host's `local_rows` of a batch to its devices."""
    places = {row: place for place, row in enumerate(self.local_rows(batch_size))}

    def put(field: np.ndarray) -> jax.Array:
      def shard(index: Any) -> np.ndarray:
        return field[[places[row] for row in range(batch_size)[index[0]]]][:, index[1]]

      return jax.make_array_from_callback(
        (batch_size, *field.shape[1:]), self.batch_sharding, shard
      )

    return jax.tree.map(put, local)

  def replicate(self, value: Any) -> jax.Array:
    """Puts a value that every process has on every device."""
    return jax.make_array_from_callback(value.shape, self.replicated, lambda _: value)

  def loaded(self, blueprint: Blueprint, source: WeightSource | None, prefix: str = '') -> Weights:
    """Loads a blueprint's weights from `source`, or initializes them. Paths get `prefix`."""
    shardings = {path: self.shardings.weights[prefix + path] for path in blueprint.weights}
    found = (source or DrawnWeights(self.task.train.seed)).load(blueprint, shardings)
    return {prefix + path: weight for path, weight in found.items()}
