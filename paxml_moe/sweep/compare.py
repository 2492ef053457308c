"""What it means for two runs to agree. Each function raises `Mismatch`, or returns the margin."""

import numpy as np
from numpy.typing import ArrayLike

from paxml_moe.sweep.subject import Trial

LOSS_TOLERANCE = 1e-5
MODE_TOLERANCE = 5e-7  # Between `explicit` and `auto`.
GRADIENT_TOLERANCE = 1e-4
LOGPROB_TOLERANCE = 1e-4
MOVEMENT_TOLERANCE = 0.02
# A weight whose true gradient is zero, such as a key's bias, has only rounding to compare.
_SMALLEST_SHARE_OF_NORM = 1e-3


class Mismatch(Exception):
  """A check's finding, as opposed to a crash."""


def relative(what: str, got: ArrayLike, expected: ArrayLike, tolerance: float) -> str:
  got, expected = np.asarray(got, float), np.asarray(expected, float)
  error = np.max(np.abs(got - expected) / np.maximum(np.abs(expected), 1e-12))
  if not error <= tolerance:
    raise Mismatch(
      f'{what} differs by {error:.1e} relative, above {tolerance:g}:\n'
      f'- {expected.tolist()}\n+ {got.tolist()}'
    )
  return f'{what} {error:.1e}'


def absolute(what: str, got: np.ndarray, expected: np.ndarray) -> str:
  if not (error := np.abs(got - expected).max()) <= LOGPROB_TOLERANCE:
    raise Mismatch(f'{what} differ by {error:.1e}, above {LOGPROB_TOLERANCE:g}.')
  return f'{what} {error:.1e}'


def gradient_errors(got: Trial, expected: Trial) -> dict[str, float]:
  """For each weight, the first step's error as a share of that gradient's norm."""
  floor = _SMALLEST_SHARE_OF_NORM * expected.steps[0]['grad_norm']
  return {
    path: float(
      np.linalg.norm(np.ma.filled(got.gradients[0][path] - gradient, 0))
      / max(np.linalg.norm(gradient), floor)
    )
    for path, gradient in expected.gradients[0].items()
  }


def trials(got: Trial, expected: Trial) -> str:
  """Raw gradients first, since Adam hides a wrong scale from the losses."""
  errors = gradient_errors(got, expected)
  if wrong := {path: error for path, error in errors.items() if not error <= GRADIENT_TOLERANCE}:
    lines = [f'{path}: off by {error:.1e} of its norm' for path, error in wrong.items()]
    raise Mismatch('\n'.join([f'{len(wrong)} raw gradients differ:', *lines[:8]]))
  relative('aux_loss', got.series('aux_loss'), expected.series('aux_loss'), GRADIENT_TOLERANCE)
  losses = relative('loss', got.series('loss'), expected.series('loss'), LOSS_TOLERANCE)
  error = np.linalg.norm(got.movement - expected.movement)
  if not error <= MOVEMENT_TOLERANCE * np.linalg.norm(expected.movement):
    raise Mismatch('The gradients agree, but the optimizer moved the weights differently.')
  return f'{losses}, gradients {max(errors.values()):.1e}'
