"""A few training steps of an experiment's mini version, and the record that they leave."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from paxml_moe.config import knobs
from paxml_moe.config.job import Job
from paxml_moe.data.batch import Batch
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.training.step import step_metrics

_STEPS = 3


class Variant:
  """The mini version of an experiment with some knobs changed.

  A pipeline stacks its layers' weights differently. So that any two variants can be compared, all
  weights and gradients are passed in the layout of `unpiped`, the model with no pipeline.
  """

  def __init__(self, job: Job, unpiped: Callable[[], Blueprint]) -> None:
    self.job = job
    self.program = job.program(jax.devices()[: job.experiment.available_devices])
    self._own = self.program.model.stored.as_held()
    self.unpiped = unpiped().as_held() if self._own.pipeline.stages > 1 else self._own

  def put(self, weights: Mapping[str, np.ndarray]) -> dict[str, jax.Array]:
    own = refolded(weights, self.unpiped, self._own)
    return jax.device_put(own, self.program.shardings.weights)

  def get(self, arrays: Mapping[str, jax.Array]) -> dict[str, np.ndarray]:
    return refolded(jax.device_get(arrays), self._own, self.unpiped)

  @functools.cached_property
  def batches(self) -> list[Batch]:
    reader = self.job.train_input.open(self.program.limits)
    return [next(reader) for _ in range(_STEPS)]


class Operation(NamedTuple):
  """One equation in the jaxpr of a training step.

  Attributes:
    primitive: JAX's name for it, such as 'all_gather'.
    inputs: The shapes and dtypes of its inputs.
    results: The shapes and dtypes of its results.
    scope: The names of the layers and `jax.named_scope`s around it, joined by slashes.
    loops: The length of each scan around it, outermost first.
  """

  primitive: str
  params: dict[str, Any]
  inputs: list[Any]
  results: list[Any]
  scope: str
  loops: tuple[int, ...]


class Trial:
  """Trains a variant for a step on each batch. A feature's function receives one as its `run`.

  Attributes:
    weights: The weights before each step, and then those after the last, by path.
    gradients: Each step's gradients before clipping, by path.
    steps: Each step's metrics, by name. `metrics` is the first step's.
    layer_steps: Each step's per-layer metrics, by name and then by the layer's number as a string.
      `layer_metrics` is the first step's.
    knobs: The values of the variant's knobs, by name.
    trace: The jaxpr of the training step.
  """

  def __init__(
    self, variant: Variant, weights: Mapping[str, np.ndarray], batches: Sequence[Batch] = ()
  ) -> None:
    self.variant, self.batches = variant, batches or variant.batches
    self.program = program = variant.program
    self.knobs = knobs.values_of(variant.job.experiment)
    state = program.new_state(variant.put(weights))
    on_devices = [program.put_batch(batch, program.batch_size) for batch in self.batches]
    traced = program.train_step_with_gradients.trace(
      state, on_devices[0], program.step_scalars(state)
    )
    self.trace, step = traced.jaxpr.jaxpr, traced.lower().compile()

    self.weights, self.gradients, self.steps, self.layer_steps = [dict(weights)], [], [], []
    for batch in on_devices:
      state, report, gradients = step(state, batch, program.step_scalars(state))
      of_model, of_layers = step_metrics.of_step(jax.device_get(report), program.blueprint)
      self.steps.append(of_model)
      self.layer_steps.append(of_layers)
      self.gradients.append(variant.get(gradients))
      self.weights.append(variant.get(state.weights))
    self.batch = self.batches[0]
    self.metrics, self.layer_metrics = self.steps[0], self.layer_steps[0]

  def series(self, name: str) -> np.ndarray:
    return np.array([step[name] for step in self.steps])

  def operations(self, primitive: str | None = None) -> list[Operation]:
    """The equations with this primitive, or all, in the forward pass, backward pass and update."""
    return [op for op in self._operations if primitive in (None, op.primitive)]

  @property
  def moved(self) -> list[str]:
    """The names of the weights that the steps changed."""
    first, *_, last = self.weights
    return [name for path in first for name in self.layers_with(path, first[path] != last[path])]

  def layers_with(self, path: str, values: np.ndarray) -> list[str]:
    """The weight's name in each layer for which `values`, of its stacked shape, has a nonzero."""
    names = self.variant.unpiped.layer_names(path)
    return [names[row] for row in np.flatnonzero(values.reshape(len(names), -1).any(1))]

  @functools.cached_property
  def _operations(self) -> list[Operation]:
    return list(_walk(self.trace, '', ()))


def refolded(
  arrays: Mapping[str, np.ndarray], source: Blueprint, target: Blueprint
) -> dict[str, np.ndarray]:
  """Converts arrays from the way `source` stacks layers to the way `target` does.

  If only some layers of a target stack are in `arrays`, the others are masked.
  """
  if source.folding == target.folding:
    return dict(arrays)
  by_name = {name: arrays[key][at] for name, (key, at) in source.locations.items() if key in arrays}
  found = {}
  for path, spec in target.weights.items():
    if by_name.keys() & (names := target.layer_names(path)):
      absent = np.ma.masked_all(spec.shape, spec.dtype)
      layers = [by_name.get(name, absent) for name in names]
      stack = np.stack if by_name.keys() >= {*names} else np.ma.stack
      found[path] = stack(layers).reshape(spec.stacked_shape)
  return found


def _walk(jaxpr: Any, scope: str, loops: tuple[int, ...]) -> Iterator[Operation]:
  for equation in jaxpr.eqns:
    name, params = equation.primitive.name, equation.params
    place = f'{scope}/{equation.source_info.name_stack}'
    inputs, results = ([var.aval for var in side] for side in (equation.invars, equation.outvars))
    yield Operation(name, params, inputs, results, place, loops)
    for inner in core.jaxprs_in_params(params):
      yield from _walk(inner, place, (*loops, params['length']) if name == 'scan' else loops)
