"""One experiment under test, and short training runs of its mini version."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import knobs
from paxml_moe.config.job import Job, Overrides, configure
from paxml_moe.data.batch import Batch
from paxml_moe.execution import step_metrics
from paxml_moe.execution.objective import context_of
from paxml_moe.execution.program import Program
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.forward import Weights, step_key
from paxml_moe.sharding.mesh import MeshLayout, mini_device_count
from paxml_moe.sweep import features

NUM_DEVICES = 8  # Those that an experiment with no topology is taken to have.
_STEPS = 3
# The steps are those of a warm-up. At the full rate, Adam turns rounding in the smallest gradients
# into differences that flip a close routing choice by the third step.
_RUN = {'GLOBAL_BATCH_SIZE': 16, 'WARMUP_STEPS': 100}


@dataclasses.dataclass(frozen=True)
class Trial:
  """What a few training steps gave.

  Attributes:
    steps: Each step's metrics.
    gradients: Each step's raw gradients, by path.
    weights: Those that each step started from, and those after the last.
  """

  steps: list[step_metrics.Metrics]
  gradients: list[dict[str, np.ndarray]]
  weights: list[dict[str, np.ndarray]]

  @property
  def movement(self) -> np.ndarray:
    """How far the steps moved every trained value, as one vector."""
    first, *_, last = self.weights
    return np.concatenate([(last[path] - first[path]).ravel() for path in self.gradients[0]])

  def series(self, name: str) -> np.ndarray:
    return np.array([step[name] for step in self.steps])


class Variant:
  """The mini experiment under some settings. It compiles its step once.

  Arrays come and go by the paths of `unpiped()`, which a pipeline stores in its own way.
  """

  def __init__(
    self, job: Job, num_devices: int, unpiped: Callable[[], Blueprint] | None = None
  ) -> None:
    self.job = job
    self.program: Program = job.program(jax.devices()[:num_devices])
    self._own = self.program.model.stored
    self._usual = unpiped() if unpiped and self._own.pipeline.stages > 1 else self._own

  def put(self, weights: Mapping[str, np.ndarray]) -> dict[str, jax.Array]:
    own = refolded(weights, self._usual, self._own)
    return jax.device_put(own, self.program.shardings.weights)

  @functools.cached_property
  def batches(self) -> list[Batch]:
    reader = self.job.train_input.open(self.program.limits)
    return [next(reader) for _ in range(_STEPS)]

  @functools.cached_property
  def knobs(self) -> dict[str, Any]:
    return knobs.values_of(self.job.experiment)

  @functools.cached_property
  def trace(self) -> Any:
    """The jaxpr of its training step."""
    program = self.program
    batch = program.abstract_batch(self.job.train_input.batch_fields(program.limits))
    return program.train_step_with_gradients.trace(program.abstract_state, batch).jaxpr.jaxpr

  def train(self, weights: Mapping[str, np.ndarray], batches: Sequence[Batch] = ()) -> Trial:
    program, trial = self.program, Trial([], [], [dict(weights)])
    state = program.new_state(self.put(weights))
    for batch in batches or self.batches:
      on_devices = program.put_batch(batch, program.batch_size)
      state, *results = program.train_step_with_gradients(state, on_devices)
      report, gradients = jax.device_get(results)
      trial.steps.append(step_metrics.of_step(report, program.blueprint)[0])
      trial.gradients.append(refolded(gradients, self._own, self._usual))
      trial.weights.append(refolded(jax.device_get(state.weights), self._own, self._usual))
    return trial

  def routes_in_training(self, trial: Trial) -> list[np.ndarray]:
    """Those that each step of a trial on `batches` took. Scoring would leave its noise out."""
    program = self.program

    def record(weights: Weights, batch: Batch, step: jax.Array) -> jax.Array | None:
      ctx, key = context_of(batch, step), step_key(program.task.train.seed, step)
      return program.model(weights, ctx, key=key, record_routes=True).routes

    run, steps = program.jit(record), enumerate(zip(trial.weights, self.batches, strict=False), 1)
    return [
      np.asarray(run(self.put(weights), program.put_batch(batch, program.batch_size), step))
      for step, (weights, batch) in steps
    ]


def refolded(
  arrays: Mapping[str, np.ndarray], source: Blueprint, target: Blueprint
) -> dict[str, np.ndarray]:
  """The same values by name, in another folding. A layer that `arrays` lack is masked."""
  if source.folding == target.folding:
    return dict(arrays)
  by_name = {
    name: array[index] if source.weights[path].layers else array
    for path, array in arrays.items()
    for index, name in enumerate(source.layer_names(path))
  }
  found = {}
  for path, spec in target.weights.items():
    if by_name.keys() & (names := target.layer_names(path)):
      absent = np.ma.masked_all(spec.shape, spec.dtype)
      layers = [by_name.get(name, absent) for name in names]
      stack = np.stack if by_name.keys() >= {*names} else np.ma.stack
      found[path] = stack(layers).reshape(spec.stacked_shape)
  return found


class Subject:
  """An experiment with the user's overrides, and with further `settings` of the sweep's."""

  def __init__(
    self, experiment: type[BaseExperiment], overrides: Overrides, settings: Mapping[str, Any] = {}
  ) -> None:
    self.experiment, self.overrides = experiment, overrides
    self._knobs = {**experiment().stand_ins(), **overrides.knobs}
    self._settings = {**_RUN, **features.EXACT, **settings}

  @functools.cached_property
  def full_size(self) -> Job:
    return Job(configure(self.experiment, self._knobs, False, lambda: NUM_DEVICES), self.overrides)

  @functools.cached_property
  def knobs(self) -> dict[str, Any]:
    """Those of the mini version."""
    return knobs.values_of(configure(self.experiment, self._knobs, True, lambda: NUM_DEVICES))

  def variant(self, settings: Mapping[str, Any] = {}) -> Variant:
    """Settings for knobs that the experiment lacks are left out."""
    ours = {
      name: value for name, value in {**self._settings, **settings}.items() if name in self.knobs
    }
    ici, dcn = ({**self.knobs, **ours}.get(f'{name}_MESH_SHAPE') for name in ('ICI', 'DCN'))
    count = MeshLayout(ici or {}, dcn).fixed_size or mini_device_count(ici, dcn)
    experiment = configure(self.experiment, self._knobs | ours, True, lambda: count)
    # Whether each override takes effect is checked at full size.
    job = Job(experiment, Overrides(edits=self.overrides.edits))
    return Variant(job, count, lambda: self.plain.program.model.stored)

  @functools.cached_property
  def plain(self) -> Variant:
    return self.variant(features.REFERENCE)

  @functools.cached_property
  def first_weights(self) -> dict[str, np.ndarray]:
    return jax.device_get(self.plain.program.initial_weights())

  @functools.cached_property
  def reference(self) -> Trial:
    return self.plain.train(self.first_weights)
