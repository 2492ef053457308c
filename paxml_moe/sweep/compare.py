"""Compares two training runs. Each check raises `Mismatch`, or returns the error as text."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from paxml_moe.sweep.trial import Trial
from paxml_moe.utils.formatting import first_few

LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
LOGPROB_TOLERANCE = 1e-4
MOVEMENT_TOLERANCE = 0.02  # How far two runs' total changes to the weights may differ, relatively.
ROUNDED_LOSS_TOLERANCE, ROUNDED_NORM_TOLERANCE = 1e-2, 0.2
# About the cross-entropy of an untrained mini model. Differences between two runs' losses are
# divided by at least this, because rounding error does not shrink when a loss is near zero.
_NEXT_TOKEN_LOSS = 6.0
# A gradient that should be zero, such as that of a key's bias, is only rounding noise. So a
# weight's error is divided by at least this fraction of the global gradient norm.
_SMALLEST_SHARE_OF_NORM = 1e-3
# A gradient element below this fraction of the global gradient norm counts as rounding noise.
_ROUNDING_SHARE_OF_NORM = 1e-9
# Mini models differ tenfold in how much they amplify rounding errors, but within one model all
# weights are affected alike. So in low precision, a gradient's tolerance is a multiple of the run's
# median error, clipped to a range that depends on the bits of the narrowest dtype. For scale: a
# gradient with the wrong sign has a relative error of about 2.
_MEDIANS_ALLOWED = 4
_ROUNDED_GRADIENT_TOLERANCES = {16: (0.1, 0.5), 8: (0.5, 1.5)}
# In low precision, a gradient below this fraction of the global norm can be mostly noise.
_SMALLEST_ROUNDED_SHARE_OF_NORM = 3e-3


class Mismatch(Exception):
  """A check found a wrong result. Any other exception is reported as a crash."""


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
  """Each weight's relative gradient error in the first step, by path."""
  floor = _SMALLEST_SHARE_OF_NORM * expected.metrics['grad_norm']
  return {
    path: float(
      np.linalg.norm(np.ma.filled(got.gradients[0][path] - gradient, 0))
      / max(np.linalg.norm(gradient), floor)
    )
    for path, gradient in expected.gradients[0].items()
  }


def trials(got: Trial, expected: Trial) -> str:
  """Compares two float32 runs: gradients, losses, and the change to the weights.

  Gradients come first, because Adam normalizes them, so a wrong scale never shows in the loss.
  """
  errors = gradient_errors(got, expected)
  _check_gradients(errors, GRADIENT_TOLERANCE)
  relative('aux_loss', got.series('aux_loss'), expected.series('aux_loss'), GRADIENT_TOLERANCE)
  losses = relative('loss', got.series('loss'), expected.series('loss'), LOSS_TOLERANCE)
  ours, theirs = _movements(got, expected)
  if not np.linalg.norm(ours - theirs) <= MOVEMENT_TOLERANCE * np.linalg.norm(theirs):
    raise Mismatch('The gradients agree, but the optimizer moved the weights differently.')
  return f'{losses}, gradients {max(errors.values()):.1e}'


def _movements(*trials: Trial) -> np.ndarray:
  """[trials, elements]: how far training moved each weight element.

  Elements whose gradient is only rounding noise are left out, because Adafactor scales such a
  gradient up to a full step in a random direction.
  """
  floor, parts = _ROUNDING_SHARE_OF_NORM * trials[0].metrics['grad_norm'], []
  for path, first in trials[0].weights[0].items():
    gradients = [trial.gradients[0].get(path, np.zeros(first.shape)) for trial in trials]
    size = np.ma.abs(np.ma.stack(gradients)).max(0)
    counts = (size == 0) | (size > floor)
    parts.append([(trial.weights[-1][path] - first)[counts] for trial in trials])
  return np.concatenate(parts, axis=1)


def rounded_trials(got: Trial, expected: Trial, bits: int) -> str:
  """Compares a low-precision run with a float32 one. They must differ, but only slightly.

  Both runs must force the same expert routes. `bits` is the width of the narrowest dtype.
  """
  if not any(gradient_errors(got, expected).values()):
    raise Mismatch('Lower precision changed nothing.')
  # Multi-token prediction layers always route freely, so rounding sends some of their tokens to
  # other experts. A model with such routers gets the wider, 8-bit tolerance.
  forced = expected.variant.unpiped.limits.routes
  if len(expected.layer_metrics.get('expert_load', ())) > len(forced.moe_layers if forced else ()):
    bits = 8
  errors = dict(_errors_by_part(got, expected))
  typical = np.nanmedian(list(errors.values()))
  _check_gradients(errors, np.clip(_MEDIANS_ALLOWED * typical, *_ROUNDED_GRADIENT_TOLERANCES[bits]))
  ours, theirs = got.metrics['grad_norm'], expected.metrics['grad_norm']
  norm = relative('grad_norm', ours, theirs, ROUNDED_NORM_TOLERANCE)
  scale = np.maximum(np.abs(expected.series('loss')), _NEXT_TOKEN_LOSS)
  error = (got.series('loss') - expected.series('loss')) / scale
  losses = relative('loss', 1 + error, np.ones_like(error), ROUNDED_LOSS_TOLERANCE)
  return f'{losses}, {norm}, gradients {max(errors.values()):.1e}'


def _errors_by_part(got: Trial, expected: Trial) -> Iterator[tuple[str, float]]:
  """Relative gradient errors per layer and expert, as a stacked weight would dilute one fault."""
  blueprint = expected.variant.unpiped
  for path, gradient in expected.gradients[0].items():
    spec, names = blueprint.weights[path], blueprint.layer_names(path)
    floor = _SMALLEST_ROUNDED_SHARE_OF_NORM * expected.metrics['grad_norm']
    if spec.axes[:1] == ('experts',):
      names = [f'{name}[{expert}]' for name in names for expert in range(spec.shape[0])]
      floor /= spec.shape[0] ** 0.5  # N equal experts each have 1/sqrt(N) of the weight's norm.
    difference, size = (
      np.linalg.norm(np.ma.filled(array, 0).astype(float).reshape(len(names), -1), axis=1)
      for array in (got.gradients[0][path] - gradient, gradient)
    )
    yield from zip(names, difference / np.maximum(size, floor), strict=True)


def _check_gradients(errors: dict[str, float], tolerance: float) -> None:
  if wrong := {name: error for name, error in errors.items() if not error <= tolerance}:
    lines = [f'{name}: off by {error:.1e} of its norm' for name, error in wrong.items()]
    heading = f'{len(wrong)} raw gradients differ by more than {tolerance:.2g}:\n'
    raise Mismatch(heading + first_few(lines, '\n'))


def connected(trial: Trial) -> str:
  """Checks that every trainable weight gets a nonzero gradient, in every layer."""
  cut_off = []
  for path in trial.gradients[0]:
    # Accept a gradient in any step: weights upstream of a zero-initialized one get none in step 1.
    reached = trial.layers_with(path, np.any([step[path] for step in trial.gradients], 0))
    cut_off += [name for name in trial.variant.unpiped.layer_names(path) if name not in reached]
  if cut_off:
    raise Mismatch(
      f'These weights get no gradient from the loss: {first_few(cut_off)}. '
      "Remove them, or declare them with role='frozen'."
    )
  return f'{len(trial.gradients[0])} weights'
