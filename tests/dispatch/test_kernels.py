"""The sort plan and each back end's kernels, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.experts import plain, tpu_rows
from paxml_moe.kernels.experts.choice import ExpertsUse
from paxml_moe.kernels.experts.plan import sort_slots
from paxml_moe.layers.moe.dispatch import selfcheck
from paxml_moe.layers.moe.dispatch.problem import Problem


def kernels_for(target, *tiles):
  return ExpertsUse('float32', 2048, 256, *tiles).path(target).code


PALLAS = kernels_for(Backend('tpu', interpret=True), 32, 256, 128)
# In Pallas, both axes of the weights take two blocks.
PROBLEM = Problem(batch=1, length=50, width=2048, hidden=256, experts=3, top_k=2)


def failures(checks):
  return [result for check in checks if not (result := check.run())['passed']]


@pytest.mark.parametrize(
  ('tokens', 'min_tiles', 'chunk'), [(3000, 0, 4096), (3000, 0, 2**31), (7, 1, 4096)]
)
def test_plan_sorts_slots_into_whole_tiles(tokens, min_tiles, chunk):
  groups, tile = 5, 8
  ids = np.random.default_rng(0).choice([-1, 0, 1, 3, 4, 9], (tokens, 3))
  plan = jax.device_get(
    sort_slots(ids, groups=groups, capacity=ids.size, tile=tile, min_tiles=min_tiles, chunk=chunk)
  )

  slots, tile_groups = [], []
  for group in range(groups):
    members = np.flatnonzero(group == ids.T).tolist()
    tiles = max(-(-len(members) // tile), min_tiles)
    slots += members + [ids.size] * (tiles * tile - len(members))
    tile_groups += [group] * tiles
  slots = np.pad(slots, (0, len(plan.slot_of_row) - len(slots)), constant_values=ids.size)
  has_token = slots < ids.size
  rows = np.full(ids.size, len(slots))
  rows[slots[has_token]] = np.flatnonzero(has_token)

  np.testing.assert_array_equal(np.minimum(plan.slot_of_row, ids.size), slots)
  np.testing.assert_array_equal(plan.row_of_slot.ravel(), rows)
  np.testing.assert_array_equal(plan.tile_group[: plan.live_tiles], tile_groups)
  np.testing.assert_array_equal(plan.tile_fill, has_token.reshape(-1, tile).sum(axis=1))


@pytest.mark.parametrize(
  'kernels',
  [kernels_for(Backend('cpu')), kernels_for(Backend('gpu')), PALLAS],
  ids=['cpu', 'plain', 'pallas'],
)
def test_kernels_match_numpy(kernels):
  assert not failures(selfcheck.kernel_checks(kernels, PROBLEM))


def test_the_plain_loop_counts_no_tile_twice_where_its_last_turn_overlaps(monkeypatch):
  monkeypatch.setattr(plain, '_MAX_GATHERED_ENTRIES', 3 * 2048 * 256)
  kernels = kernels_for(Backend('gpu'))
  assert len(kernels.plan(jnp.zeros((50, 2), int), 3, 100).tile_group) % 3
  assert not failures(selfcheck.kernel_checks(kernels, PROBLEM))


@pytest.mark.slow
@pytest.mark.parametrize('dtype', ['float32', 'bfloat16'])
def test_pallas_kernels_stay_in_bounds_on_a_simulated_tpu(dtype, monkeypatch):
  # The simulator cannot split a grid of dynamic size between cores.
  monkeypatch.setattr(tpu_rows, '_compiler_params', lambda _: pltpu.CompilerParams())
  kernels = dataclasses.replace(PALLAS, interpret=pltpu.InterpretParams())
  problem = dataclasses.replace(PROBLEM, width=200, top_k=3, length=70, dtype=dtype)
  assert not failures(selfcheck.kernel_checks(kernels, problem))


def test_interpreted_pallas_leaves_nan_in_dead_tiles():
  """So the dispatch tests that use it show that unwritten rows do no harm."""
  plan = PALLAS.plan(jnp.zeros((4, 1), int), groups=1, capacity=64)
  rows = PALLAS.gather(jnp.ones((4, 8, 128)), None, plan, jnp.float32)
  np.testing.assert_array_equal(rows[:, 0, 0], [1] * 4 + [0] * 28 + [np.nan] * 64)


def test_selfcheck_reports_a_wrong_result_and_a_crash():
  wrong = selfcheck.Check('wrong', lambda x: 1.01 * x, (np.ones(3),), np.ones(3), 1e-3).run()
  assert not wrong['passed']
  assert wrong['max_error'] == pytest.approx(0.01, rel=1e-3)
  crashed = selfcheck.Check('crash', lambda x: x @ x, (np.ones((2, 3)),), np.ones(3), 1e-3).run()
  assert not crashed['passed']
  assert 'TypeError' in crashed['detail']


@pytest.mark.slow
def test_selfcheck_passes_on_this_host():
  results = selfcheck.run()
  assert [result['name'] for result in results if not result['passed']] == []
  assert {'dispatch ring_3d', 'kernel combine'} <= {result['name'] for result in results}
