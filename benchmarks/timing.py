"""Times several functions in alternation, so that all see the same load on the machine."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.config.job import Job, Overrides
from paxml_moe.hardware import heap, platforms


def seconds_of(function: Callable[..., Any], *args: Any) -> float:
  start = time.perf_counter()
  with heap.keeping_large_blocks():  # As the trainer runs a step.
    jax.block_until_ready(function(*args))
  return time.perf_counter() - start


def take_turns(timers: Sequence[Callable[[], float]], repeats: int) -> list[float]:
  """The median time of each function. The first round, which compiles, does not count."""
  turns = [[timer() for timer in timers] for _ in range(repeats + 1)]
  return np.median(turns[1:], axis=0).tolist()


class TrainingStep:
  """Each call trains on the next batch, and returns the seconds that it took."""

  def __init__(self, experiment: Any, settings: Mapping[str, Any]) -> None:
    self.job = job = Job.create(experiment, Overrides.of(settings))
    self.program, self._data = job.program(platforms.start_devices()), job.train_input
    self.fields = job.train_input.batch_fields(self.program.limits)
    self._state = self.program.new_state(self.program.initial_weights())
    self._batches = job.train_input.open(self.program.limits)

  def __call__(self) -> float:
    self.batch = next(self._batches)
    return self._train_on(self.program.put_batch(self.batch, self.program.batch_size))

  def _train_on(self, batch: Any) -> float:
    def step() -> Any:
      scalars = self.program.step_scalars(self._state)
      self._state, self._report = self._step(self._state, batch, scalars)
      return self._state, self._report

    return seconds_of(step)

  @functools.cached_property
  def _step(self) -> Any:
    """The first call compiles, so a caller can check the kernels before it."""
    return self.program.compile(self.fields)

  @property
  def loss(self) -> float:
    """The last step's."""
    return float(jax.device_get(self._report.stats.loss).compute())
