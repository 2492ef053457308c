"""Fits loss = floor + coefficient * (compute / reference) ** -exponent, with its uncertainty.

The fit is by least squares. Its uncertainty comes from a parametric bootstrap: the losses are
refitted many times with new normal noise. Each refit first draws the noise's size from what the
residuals allow, so that with few runs the intervals widen as Student's t does.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
# A law with an interval has more budgets than parameters. The floor waits for two more, since with
# only one to spare its interval takes in nearly every possible value.
BUDGETS_FOR_INTERVAL, BUDGETS_FOR_FLOOR = 3, 5
_DRAWS = 2000
_TAILS = ((1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2)
_EXPONENTS = np.linspace(-1, 2, 31)
_ZOOM, _ZOOMS = np.linspace(-1, 1, 9), 10


class Estimate(NamedTuple):
  """A value and its interval. An end is None if the runs do not bound it."""

  value: float
  low: float | None
  high: float | None

  @classmethod
  def of(cls, values: np.ndarray) -> 'Estimate':
    """From a quantity's value [1 + B] in the fit and in each refit. NaN counts at both ends."""
    if len(values) == 1:
      return cls(float(values[0]), None, None)
    ends = (
      np.quantile(np.where(np.isnan(values[1:]), worst, values[1:]), tail, method='nearest')
      for worst, tail in zip((-np.inf, np.inf), _TAILS, strict=True)
    )
    return cls(float(values[0]), *(float(end) if np.isfinite(end) else None for end in ends))


@dataclasses.dataclass(frozen=True)
class ScalingLaw:
  """A fit and its B refits. B is 0 if there are too few budgets for an interval.

  Attributes:
    reference: The geometric mean of the budgets. With compute in this unit, the coefficient is the
      loss above the floor in the middle of the study, which the runs determine well.
    floor, coefficient, exponent: Arrays [1 + B]. The first entry is the fit itself.
  """

  reference: float
  has_floor: bool
  floor: np.ndarray
  coefficient: np.ndarray
  exponent: np.ndarray

  @property
  def has_interval(self) -> bool:
    return len(self.exponent) > 1

  @property
  def is_too_steep(self) -> bool:
    return bool(self.exponent[0] >= _EXPONENTS[-1])

  def estimate_exponent(self) -> Estimate:
    """An end of the interval that lies at the edge of the search is no bound."""
    value, *ends = Estimate.of(self.exponent)
    inside = (
      end if end is not None and _EXPONENTS[0] < end < _EXPONENTS[-1] else None for end in ends
    )
    return Estimate(value, *inside)

  def loss_at(self, compute: float) -> np.ndarray:
    """The loss [1 + B] in the fit and in each refit."""
    return self.floor + self.coefficient * (compute / self.reference) ** -self.exponent

  def compute_for(self, loss: float) -> np.ndarray:
    """The compute [1 + B] that reaches this loss. NaN where a curve never falls to it."""
    with np.errstate(all='ignore'):
      compute = self.reference * ((loss - self.floor) / self.coefficient) ** (-1 / self.exponent)
    return np.where((self.exponent > 0) & (loss > self.floor) & (compute > 0), compute, np.nan)


def fit(compute: np.ndarray, loss: np.ndarray, seed: int = 0) -> ScalingLaw:
  """Fits the final losses [n] of runs with at least two distinct amounts of compute [n].

  Runs of equal compute are repeats. Laws that will be compared need different seeds.
  """
  budgets, budget_of, repeats = np.unique(compute, return_inverse=True, return_counts=True)
  means = np.bincount(budget_of, loss) / repeats
  reference = float(np.exp(np.log(budgets).mean()))
  has_floor, sizes = len(budgets) >= BUDGETS_FOR_FLOOR, budgets / reference
  best = _least_squares(sizes, means[None], repeats, has_floor)
  law = ScalingLaw(reference, has_floor, *best)
  if len(budgets) < BUDGETS_FOR_INTERVAL:
    return law
  rng = np.random.default_rng(seed)
  misfit = repeats @ (means - [law.loss_at(budget)[0] for budget in budgets]) ** 2
  scatter = np.sum((loss - means[budget_of]) ** 2)
  spare_budgets, spare_runs = len(budgets) - 2 - has_floor, len(loss) - len(budgets)
  squares, freedom = misfit + scatter, spare_budgets + spare_runs
  # More seeds do not make a wrong formula right. If the means stray from the curve by more than
  # their seeds explain (the F test for lack of fit), only that misfit measures the error.
  if spare_runs:
    critical = np.quantile(rng.f(spare_budgets, spare_runs, 10 * _DRAWS), CONFIDENCE)
    if misfit / spare_budgets > critical * scatter / spare_runs:
      squares, freedom = misfit, spare_budgets
  deviation = np.sqrt(squares / rng.chisquare(freedom, (_DRAWS, 1)) / repeats)
  refits = _least_squares(sizes, rng.normal(means, deviation), repeats, has_floor)
  return ScalingLaw(reference, has_floor, *np.concatenate([best, refits], axis=1))


def _least_squares(
  sizes: np.ndarray, losses: np.ndarray, weights: np.ndarray, has_floor: bool
) -> np.ndarray:
  """The floor, coefficient and exponent [3, B] for each row of losses [B, k] at these sizes [k].

  For a given exponent the problem is linear. So only the exponent is searched for, on a grid that
  closes in on its best point, which needs no first guess.
  """
  share, rows = weights / weights.sum(), np.arange(len(losses))
  exponents, spacing = _EXPONENTS[:, None], _EXPONENTS[1] - _EXPONENTS[0]
  wanted = losses.T[:, None]

  def mean(values: np.ndarray) -> np.ndarray:
    return np.einsum('k,k...->...', share, values)

  for _ in range(_ZOOMS + 1):
    powers = np.exp(-np.log(sizes)[:, None, None] * exponents)  # [k, grid, B]
    coefficient = mean(powers * wanted) / mean(powers**2)
    floor = np.zeros_like(coefficient)
    if has_floor:
      centred = powers - (middle := mean(powers))
      slope = mean(centred * wanted) / np.maximum(mean(centred**2), 1e-30)
      offset = mean(wanted) - slope * middle
      is_valid = (slope >= 0) & (offset >= 0)
      floor, coefficient = np.where(is_valid, offset, 0), np.where(is_valid, slope, coefficient)
    errors = mean((floor + coefficient * powers - wanted) ** 2)
    best = np.stack(np.broadcast_arrays(floor, coefficient, exponents))[:, errors.argmin(0), rows]
    exponents, spacing = best[2] + spacing * _ZOOM[:, None], spacing * (_ZOOM[1] - _ZOOM[0])
  return best
