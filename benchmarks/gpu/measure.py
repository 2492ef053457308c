"""How every side times a training step. It needs only the standard library."""

import math
import statistics
from collections.abc import Callable
from typing import Any, Protocol

WARM_UP_STEPS, TIMED_STEPS = 3, 10


class Step(Protocol):
  def __call__(self) -> float:
    """Trains on the next batch, waits for the device, and returns the seconds."""

  @property
  def loss(self) -> float: ...


def time_steps(
  step: Step, tokens: int, after_warm_up: Callable[[], Any] = lambda: None
) -> dict[str, Any]:
  seconds, losses = [], []
  for number in range(1, WARM_UP_STEPS + TIMED_STEPS + 1):
    if number == WARM_UP_STEPS + 1:
      after_warm_up()
    seconds.append(step())
    losses.append(step.loss)
    print(f'Step {number}: {seconds[-1]:.4f} s, loss {losses[-1]:.4f}', flush=True)
    if not math.isfinite(losses[-1]):
      raise SystemExit(f'The loss of step {number} is {losses[-1]}, so its time means nothing.')
  median = statistics.median(seconds[WARM_UP_STEPS:])
  return {
    'step_seconds': median,
    'tokens': tokens,
    'tokens_per_second': tokens / median,
    'compile_seconds': max(seconds[0] - median, 0),
    'warm_up_seconds': seconds[:WARM_UP_STEPS],
    'timed_seconds': seconds[WARM_UP_STEPS:],
    'losses': losses,
  }
