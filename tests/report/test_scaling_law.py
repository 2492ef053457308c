import itertools

import numpy as np
import pytest
from scipy import optimize, stats

from paxml_moe.report.scaling_law import Estimate, fit


def law(size, floor, coefficient, exponent):
  return floor + coefficient * size**-exponent


def study(budgets, seeds):
  """Each run's compute, and the same in units of the geometric mean."""
  compute = np.repeat(np.geomspace(1e17, 1e20, budgets), seeds)
  return compute, compute / 10**18.5


@pytest.mark.parametrize(
  ('budgets', 'planted'),
  [(2, (0, 3, 0.05)), (4, (0, 2, 0.3)), (5, (1.69, 1.2, 0.154)), (9, (0.5, 0.1, 0.9))],
)
def test_a_planted_law_is_recovered(budgets, planted):
  compute, sizes = study(budgets, 1)
  found = fit(compute, law(sizes, *planted))
  values = found.floor[0], found.coefficient[0], found.exponent[0]
  np.testing.assert_allclose(values, planted, atol=1e-5)
  assert (found.has_floor, found.has_interval) == (budgets >= 5, budgets >= 3)
  assert found.compute_for(law(7, *planted))[0] == pytest.approx(7 * 10**18.5, rel=1e-4)


@pytest.mark.parametrize('floor', [1.7, -0.5])  # A negative one is held at 0.
def test_the_fit_is_that_of_scipy(floor):
  compute, sizes = (one[1:] for one in study(7, 2))  # The first budget has one seed.
  loss = np.random.default_rng(0).normal(law(sizes, floor, 2, 0.2), 0.01)
  found = fit(compute, loss)
  wanted, _ = optimize.curve_fit(law, sizes, loss, (1, 1, 0.1), bounds=(0, 9), xtol=1e-14)
  values = found.floor[0], found.coefficient[0], found.exponent[0]
  np.testing.assert_allclose(values, wanted, atol=1e-4)


@pytest.mark.parametrize(('budgets', 'seeds'), [(4, 1), (4, 3), (8, 2)])
def test_with_little_noise_the_intervals_are_students(budgets, seeds):
  compute, sizes = study(budgets, seeds)
  floor = 1.7 * (budgets >= 5)
  loss = np.random.default_rng(1).normal(law(sizes, floor, 2, 0.2), 1e-3)
  formula = law if floor else lambda size, *rest: law(size, 0, *rest)
  wanted, covariance = optimize.curve_fit(formula, sizes, loss, (1, 2, 0.2)[not floor :])
  half = stats.t.ppf(0.975, len(loss) - len(wanted)) * np.sqrt(covariance[-1, -1])
  _, low, high = Estimate.of(fit(compute, loss).exponent)
  assert (high - low) / 2 == pytest.approx(half, rel=0.15)  # 2,000 refits have this much noise.


def test_more_seeds_do_not_narrow_the_interval_of_a_formula_that_does_not_fit():
  widths = []
  for seeds in 1, 20:
    compute, sizes = study(4, seeds)
    loss = np.random.default_rng(0).normal(law(sizes, 2, 1, 0.3), 1e-4)
    _, low, high = Estimate.of(fit(compute, loss).exponent)
    widths.append(high - low)
  assert widths[1] == pytest.approx(widths[0], rel=0.2)


def test_the_edge_of_the_search_is_not_given_as_a_bound():
  found = fit(np.geomspace(1, 16, 5), np.array([3, 2.02, 2.01, 2.005, 2]))
  assert found.is_too_steep and found.estimate_exponent().high is None


@pytest.mark.slow
@pytest.mark.parametrize(('budgets', 'seeds', 'floor'), [(3, 1, 0), (5, 1, 1.7), (6, 2, 0.2)])
def test_the_intervals_cover_a_planted_law_as_often_as_they_claim(budgets, seeds, floor):
  rng, (compute, sizes) = np.random.default_rng(0), study(budgets, seeds)
  losses = rng.normal(law(sizes, floor, 1.2, 0.15), 0.01, (300, len(sizes)))
  laws = [fit(compute, loss, seed) for seed, loss in enumerate(losses)]

  def coverage(truth, quantities):
    ends = (Estimate.of(values)[1:] for values in quantities)
    return np.mean([(low or 0) <= truth <= (high or np.inf) for low, high in ends])

  # The bounds are three standard errors of 300 trials from 0.95.
  assert 0.912 <= coverage(0.15, (one.exponent for one in laws)) <= 0.988
  assert 0.912 <= coverage(floor + 1.2, (one.loss_at(10**18.5) for one in laws)) <= 0.988
  # An interval that ends at 0, or one of a ratio of two uncertain values, may be more cautious.
  assert coverage(floor, (one.floor for one in laws)) >= 0.912
  needed = [one.compute_for(floor + 1.2) for one in laws]
  assert coverage(1, (first / second for first, second in itertools.pairwise(needed))) >= 0.912
