"""Timed comparisons on the hardware at hand, and the registry that `--mode=selfcheck` runs."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

Suite = Callable[[], list[dict[str, Any]]]
"""Gives `name`, `max_error`, `passed` and `seconds` for each of its checks."""

suites: list[Suite] = []


def register(suite: Suite) -> Suite:
  suites.append(suite)
  return suite


class Check(NamedTuple):
  """`function(*args)` must give the arrays of `expected`, in their leading rows."""

  name: str
  function: Callable[..., Any]
  args: tuple[Any, ...]
  expected: Any
  tolerance: float

  def run(self) -> dict[str, Any]:
    """Runs and times the check. A kernel that the device refuses fails only its own check."""
    result = {'name': self.name, 'max_error': None, 'passed': False, 'seconds': None}
    try:
      function, args = jax.jit(self.function), jax.device_put(self.args)
      jax.block_until_ready(function(*args))
      start = time.perf_counter()
      actual = jax.block_until_ready(function(*args))
      seconds = time.perf_counter() - start
    except Exception as error:
      return result | {'detail': f'{type(error).__name__}: {error}'}
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(self.expected), strict=True)
    worst = float(np.max([relative_error(np.asarray(a)[: len(b)], b) for a, b in pairs]))
    return result | {'max_error': worst, 'passed': worst <= self.tolerance, 'seconds': seconds}


def relative_error(actual: Any, expected: Any) -> float:
  actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
  return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-300))
