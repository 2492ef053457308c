"""What a run shows of itself, so that a check can tell whether a setting has acted."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from paxml_moe.model.blueprint import Blueprint
from paxml_moe.sweep.subject import Trial, Variant


class Operation(NamedTuple):
  """One equation of a traced step.

  Attributes:
    primitive: JAX's name for it, such as 'all_gather'.
    inputs: Their shapes and dtypes.
    results: The same.
    scope: The names of the layers and `jax.named_scope`s around it, joined by slashes.
    loops: The length of each scan around it.
  """

  primitive: str
  params: dict[str, Any]
  inputs: list[Any]
  results: list[Any]
  scope: str
  loops: tuple[int, ...]

  def crosses(self, axis: str) -> bool:
    """For a collective: whether it runs along this mesh axis."""
    return axis in np.atleast_1d(self.params['axis_name'])


class Evidence:
  """A few steps of training, and the trace of their step.

  Attributes:
    knobs: The run's, by name.
    batch: The first step's.
    metrics: The first step's, by name.
    layer_metrics: The same for each layer, by name and then by the layer's number as text.
  """

  def __init__(self, variant: Variant, trial: Trial) -> None:
    self.job, self.trial, self._variant = variant.job, trial, variant
    self.knobs, self.program, self.trace = variant.knobs, variant.program, variant.trace
    self.batch = trial.batches[0]
    self.metrics, self.layer_metrics = trial.steps[0], trial.layer_steps[0]

  @property
  def unpiped(self) -> Blueprint:
    """The blueprint by whose paths the trial has its weights and gradients."""
    return self._variant.unpiped

  def operations(self, primitive: str | None = None) -> list[Operation]:
    """Those of the whole step, with its backward pass and its update."""
    return [one for one in self._operations if primitive in (None, one.primitive)]

  @functools.cached_property
  def moved(self) -> list[str]:
    """The names of the weights that the steps changed."""
    blueprint, (first, *_, last) = self.unpiped, self.trial.weights
    return [
      name
      for path in first
      for names in [blueprint.layer_names(path)]
      for name, row in zip(names, (first[path] != last[path]).reshape(len(names), -1), strict=True)
      if row.any()
    ]

  @functools.cached_property
  def _operations(self) -> list[Operation]:
    return list(_walk(self.trace, '', ()))


def _walk(jaxpr: Any, scope: str, loops: tuple[int, ...]) -> Iterator[Operation]:
  for equation in jaxpr.eqns:
    name, params = equation.primitive.name, equation.params
    place = f'{scope}/{equation.source_info.name_stack}'
    inputs, results = ([one.aval for one in side] for side in (equation.invars, equation.outvars))
    yield Operation(name, params, inputs, results, place, loops)
    for inner in core.jaxprs_in_params(params):
      yield from _walk(inner, place, (*loops, params['length']) if name == 'scan' else loops)
