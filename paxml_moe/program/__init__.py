"""`Program`: a task on a mesh, with its initial state and its compiled steps."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend import core, source_info_util

from paxml_moe.base_layer import remat
from paxml_moe.data.batch import Batch
from paxml_moe.errors import UserError
from paxml_moe.kernels import mosaic_gpu, op_spec, verify
from paxml_moe.model import frozen_weights
from paxml_moe.model.model import Weights
from paxml_moe.program import initial_weights
from paxml_moe.program.collectives import in_use
from paxml_moe.program.collectives.verify import Checker
from paxml_moe.program.sharded_task import ShardedTask
from paxml_moe.sharding import ops
from paxml_moe.training.step import objective, optimizer_step
from paxml_moe.training.step.optimizer_step import StepScalars
from paxml_moe.training.step.state import TrainState, as_result, result_sharding
from paxml_moe.utils import activity

_log = logging.getLogger(__name__)
_LARGE_BUBBLE = 0.25
_CALLBACKS = ('debug_print', 'debug_callback', 'pure_callback', 'io_callback')


class PolicyChooser(Protocol):
  """Chooses the remat policy for CHECKPOINT_POLICY=auto. `AutoPolicy` documents the members."""

  samples: bool
  earlier: remat.Choice | None

  @property
  def choice(self) -> remat.Choice: ...

  def confirm(self, peak_bytes: int) -> bool: ...


class Program(ShardedTask):
  """A `ShardedTask` with the code that runs it: kernel checks, the first state and the steps.

  Attributes:
    auto_policy: Set by `Job.program` for a model whose remat policy is `auto`.
    kernel_failures: A warning for each kernel that `verify_kernels` found wrong and replaced.
  """

  auto_policy: PolicyChooser | None = None
  kernel_failures: Sequence[str] = ()

  def log_kernels(self) -> None:
    _log.info('Back end: %s.', self.backend)
    for impl in self.implementations:
      _log.log(logging.WARNING if impl.unsupported_reason else logging.INFO, '  %s.', impl)
    for stack, placed in self.blueprint.placements.items():
      if placed.pipelined:
        level = logging.WARNING if placed.bubble > _LARGE_BUBBLE else logging.INFO
        _log.log(level, '  Pipeline, in %s: %s.', stack[:-1] or 'the model', placed)
    if self.task.mesh.pipeline_repeats > 1 and self.blueprint.pipeline.stages == 1:
      _log.warning('  PIPELINE_REPEATS has no effect, because the mesh has no pipeline axis.')
    policy = self.blueprint.remat
    offloads = self.task.train.offload_optimizer or (policy and policy.offload)
    if offloads and self.backend.name == 'cpu':
      _log.warning("  OFFLOAD saves nothing, because a CPU's memory is the host's.")
    if self.task.train.offload_optimizer and not self.offloaded_state_bytes:
      _log.warning('  The optimizer has no state for OFFLOAD to move.')
    self.log_frozen_formats()

  def log_frozen_formats(self) -> None:
    task = self.task
    frozen = [(self.blueprint, task.train.initial_weights)] if self.blueprint.adapters else []
    for name, other in self.model.frozen.items():
      frozen.append((other.blueprint, task.frozen_models[name].weights))
    for blueprint, source in frozen:
      frozen_weights.log_formats(task.frozen_dtype, blueprint, source)

  def verify_kernels(self, specs: Sequence[op_spec.OpSpec] | None = None) -> None:
    """Checks each tuned kernel on these devices, and replaces a wrong one by its XLA fallback.

    Call it before the kernels are traced. By default it checks those of the training step.
    """
    specs = self.model.stored.op_specs if specs is None else specs
    self.backend, failures = verify.without_faulty_kernels(
      specs, self.backend, self._compiler_options(), self.tracing
    )
    self.kernel_failures = [*self.kernel_failures, *failures]

  @activity.doing('checking the collectives')
  def verify_collectives(self) -> None:
    """Runs the step's kinds of collective on this mesh, and raises if one is wrong or hangs.

    It logs their bandwidth, and warns if that is far below the chip's. All processes must call it.
    """
    if self.mesh.size > 1:
      with self.tracing():
        collectives = in_use.of_step(self.model.stored, self.task.mesh.zero1)
      Checker(self.mesh, self.backend, self._compiler_options()).verify(collectives)

  def initial_weights(self) -> Weights:
    """The weights at step 0, those of the task's frozen models included."""
    return initial_weights.load(self)

  def new_state(self, weights: Weights) -> TrainState:
    """The state at step 0."""
    trained = self.task.train.learner.trained(self.blueprint)
    optimizer = self.task.train.learner.optimizer.transformation(trained)

    def start(weights: Weights) -> Any:
      init = ops.auto_sharded(optimizer.init, self.partitioning.specs.optimizer)
      return np.int32(0), init({path: weights[path] for path in trained})

    out_shardings = (self.shardings.step, self.shardings.optimizer)
    zero, optimizer_state = self.jit(start, out_shardings=out_shardings)(weights)
    return TrainState(zero, weights, optimizer_state, self.spike_window([]))

  def spike_window(self, known: list[list[float]]) -> jax.Array | None:
    guard = self.task.train.learner.spike_guard
    return None if guard is None else self.replicate(guard.start(known))

  def step_scalars(self, state: TrainState) -> StepScalars:
    """The last argument of the step that follows `state`. It does not wait for the devices."""
    return self._scalars_after(state.step)

  @functools.cached_property
  def _scalars_after(self) -> Any:
    def step_scalars(steps_done: jax.Array) -> StepScalars:
      return optimizer_step.scalars_after(self.task, steps_done)

    return self.jit(step_scalars)

  @functools.cached_property
  def train_step(self) -> Any:
    """(state, batch, scalars) -> (state, StepReport). The old state's buffers are donated.

    With CHECKPOINT_POLICY=auto, its remat policy is provisional until `compile` has been called.
    """
    with_gradients = self._step_under_policy()

    def train_step(state: TrainState, batch: Batch, scalars: StepScalars) -> Any:
      state, report, _ = with_gradients(state, batch, scalars)
      return jax.tree.map(as_result, state, self.shardings), report

    return self.jit(
      train_step,
      out_shardings=(jax.tree.map(result_sharding, self.shardings), self.replicated),
      donate_argnums=0,
      compiler_options=self._compiler_options(),
    )

  def building_kernels(self) -> contextlib.AbstractContextManager[Any]:
    """A context in which tuned GPU kernels can be lowered, even if the GPU is not here."""
    if self.backend.name == 'gpu' and any(impl.is_tuned for impl in self.implementations):
      return mosaic_gpu.building_for(self.mesh_device.device_kind)
    return contextlib.nullcontext()

  def trace(self, batch_fields: Collection[str] = ()) -> jax.stages.Traced:
    """`train_step`, traced for batches with these optional fields."""
    rate, seed = (
      jax.ShapeDtypeStruct((), dtype, sharding=self.replicated) for dtype in (np.float32, np.uint32)
    )
    batch = self.abstract_batch(batch_fields)
    return self.train_step.trace(self.abstract_state, batch, StepScalars(rate, seed))

  def lower(self, batch_fields: Collection[str] = ()) -> jax.stages.Lowered:
    """`train_step` for batches with these optional fields. It needs no devices and no compiler."""
    traced = self.trace(batch_fields)
    device, is_real = self.mesh_device, isinstance(self.mesh, jax.sharding.Mesh)
    platforms = None if is_real else ('cuda' if device.platform == 'gpu' else device.platform,)
    with self.building_kernels():
      try:
        return traced.lower(lowering_platforms=platforms)
      except (RuntimeError, ValueError):
        place = _first_callback(traced.jaxpr.jaxpr)
        if place is None or device.platform == jax.default_backend():
          raise
        raise UserError(
          f'{place} calls back into Python, as jax.debug.print does. JAX compiles that only for '
          'devices that are here. Remove the call, or try it with --mini.'
        ) from None

  def compile(
    self, batch_fields: Collection[str] = (), lowered: jax.stages.Lowered | None = None
  ) -> jax.stages.Compiled:
    """Compiles `train_step`. With CHECKPOINT_POLICY=auto, it tries policies until one fits.

    `lowered` is the result of `lower` for these fields, if the caller already has it.
    """
    compiled = (lowered or self.lower(batch_fields)).compile()
    while self.auto_policy and not self.auto_policy.confirm(self.peak_bytes(compiled)):
      del self.train_step
      compiled = self.lower(batch_fields).compile()
    return compiled

  def peak_bytes(self, compiled: jax.stages.Compiled) -> int:
    """The peak memory of a compiled step on one device."""
    memory: Any = compiled.memory_analysis()
    if self.backend.name == 'tpu':
      return memory.peak_memory_in_bytes
    # XLA's `peak_memory_in_bytes` omits temporaries on a CPU, and counts host memory on a GPU.
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return kept + memory.temp_size_in_bytes

  @functools.cached_property
  def train_step_with_gradients(self) -> Any:
    """As `train_step`, but it returns the raw gradients too, and keeps the old state."""
    out_shardings = (self.shardings, self.replicated, self.replicated)
    return self.jit(self._step_under_policy(), out_shardings=out_shardings)

  @functools.cached_property
  def eval_step(self) -> Any:
    """(weights, batch) -> the loss and the task's statistics, by name."""

    def eval_step(weights: Weights, batch: Batch) -> Any:
      stats = objective.loss_stats(
        self.task, self.model, weights, batch, objective.context_of(batch)
      )
      return {'loss': stats.loss, **stats.task}

    return self.jit(eval_step)

  def _step_under_policy(self) -> Callable[[TrainState, Batch, StepScalars], Any]:
    """The step under the policy that `auto` picks now. It cannot pick one during a trace."""
    choice = self.auto_policy.choice if self.auto_policy else None

    def train_step(state: TrainState, batch: Batch, scalars: StepScalars) -> Any:
      with remat.auto_choice.set_to(choice):
        return optimizer_step.train_step(
          self.task, self.model, self.partitioning, state, batch, scalars
        )

    return train_step

  def _compiler_options(self) -> dict[str, Any]:
    """The XLA flags. The user's are tried on a trivial program, to catch a mistake early."""
    if not isinstance(self.mesh, jax.sharding.Mesh):
      return {}
    options = self.xla_flags
    if self.task.train.xla_flags:
      try:
        self.jit(lambda: 0, compiler_options=options).lower().compile()
      except jax.errors.JaxRuntimeError as error:
        raise UserError(f'The compiler refuses XLA_FLAGS: {str(error).splitlines()[0]}') from error
    return options


def _first_callback(jaxpr: core.Jaxpr) -> str | None:
  """The file and line of a call back into Python, such as `jax.debug.print`, if there is one."""
  for equation in jaxpr.eqns:
    if equation.primitive.name in _CALLBACKS:
      return source_info_util.summarize(equation.source_info)
    for inner in core.jaxprs_in_params(equation.params):
      if found := _first_callback(inner):
        return found
  return None
