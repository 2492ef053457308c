"""The sort plan and each back end's kernels, against NumPy."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from paxml_moe.kernels import backend, verify
from paxml_moe.kernels.activations import Glu, Ungated
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.expert_mlp import case
from paxml_moe.kernels.expert_mlp.choice import ExpertsSpec
from paxml_moe.kernels.expert_mlp.params import Adapters, Tokens
from paxml_moe.kernels.expert_mlp.routing import sort_slots
from paxml_moe.kernels.expert_mlp.unfused import tpu_rows, xla


def kernels_for(target, *tiles):
  return ExpertsSpec('float32', 2048, 256, *tiles).implementation(target).code


def fault_of(target, *use):
  return verify.check('experts', ExpertsSpec(*use).case(target), target).fault


@pytest.fixture(autouse=True)
def _small_cases(monkeypatch):
  monkeypatch.setattr('paxml_moe.kernels.expert_mlp.case.MAX_TOKENS', 50)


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


@pytest.mark.parametrize('target', [Backend('cpu'), Backend('gpu'), Backend('tpu', interpret=True)])
def test_kernels_match_the_formula(target):
  # In Pallas, both axes of the weights take two blocks.
  assert fault_of(target, 'float32', 2048, 256, 32, 256, 128) is None


@pytest.mark.parametrize(
  ('target', 'adapted'),
  [
    (Backend('cpu'), {'up'}),
    (Backend('gpu'), {'gate', 'down'}),
    pytest.param(Backend('tpu', interpret=True), {'down'}, marks=pytest.mark.slow),
  ],
)
def test_an_adapter_may_cover_only_some_matrices(target, adapted, monkeypatch):
  def on_some(factors, scale):
    kept = [(a, {name: bs[name] for name in bs.keys() & adapted}) for a, bs in factors]
    return Adapters([(a, bs) for a, bs in kept if bs], scale)

  monkeypatch.setattr(case, 'Adapters', on_some)
  problem = case.ExpertsProblem('float32', 128, 128, case.ExpertOptions(Glu(), lora_rank=2))
  assert verify.check('experts', problem.case(kernels_for(target)), target).fault is None


@pytest.mark.parametrize(
  'target',
  [
    Backend('cpu'),
    pytest.param(Backend('gpu'), marks=pytest.mark.slow),
    pytest.param(Backend('tpu', interpret=True), marks=pytest.mark.slow),
  ],
)
def test_experts_without_a_gate_match_the_formula(target):
  options = case.ExpertOptions(Ungated('relu2'), has_biases=True, lora_rank=2)
  call = ExpertsSpec('float32', 256, 128, options=options).case(target)
  assert call.make_inputs(np.random.default_rng(0))[-1].gate is None
  assert verify.check('experts', call, target).fault is None


def test_the_plain_loop_counts_no_tile_twice_where_its_last_turn_overlaps(monkeypatch):
  monkeypatch.setattr(xla, '_MAX_GATHERED_ENTRIES', 3 * 2048 * 256)
  assert len(kernels_for(Backend('gpu')).plan(jnp.zeros((50, 2), int), 4, 100).tile_group) % 3
  assert fault_of(Backend('gpu'), 'float32', 2048, 256) is None


@pytest.mark.parametrize('at_once', [2, 7, 1000])
def test_on_a_gpu_each_group_sums_its_own_tiles_however_many_go_at_once(monkeypatch, at_once):
  """Groups 2 and 7 are empty, and a NaN in group 5 must stay there."""
  random, shape = np.random.default_rng(at_once), (8, at_once % 9 + 1, 3)
  monkeypatch.setattr(xla, '_MAX_GATHERED_ENTRIES', at_once * shape[1] * shape[2])
  ids = random.choice([-1, 0, 1, 1, 1, 3, 4, 5, 6], (200, 1))
  x, y = (random.normal(size=(200, width)).astype(np.float32) for width in shape[1:])
  x[ids[:, 0] == 5] = np.nan
  kernels = xla.Kernels(row_tile=8)
  with backend.use(Backend('gpu')):
    plan = kernels.plan(jnp.asarray(ids), groups=8, capacity=200)
    left, right = ([kernels.gather(Tokens(jnp.asarray(z)), plan)] for z in (x, y))
    ((found,),) = kernels.weight_gradients(left, right, plan, shape)
  expected = [x[ids[:, 0] == group].T @ y[ids[:, 0] == group] for group in range(8)]
  np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize('dtype', ['float32', 'bfloat16'])
def test_pallas_kernels_stay_in_bounds_on_a_simulated_tpu(dtype, monkeypatch):
  # The simulator cannot split a grid of dynamic size between cores.
  def compiler_params(semantics, **options):
    return pltpu.CompilerParams(semantics if len(semantics) > 1 else None, **options)

  patched = types.SimpleNamespace(**vars(pltpu) | {'CompilerParams': compiler_params})
  monkeypatch.setattr(tpu_rows, 'pltpu', patched)
  simulated = Backend('tpu', interpret=pltpu.InterpretParams())
  assert fault_of(simulated, dtype, 200, 256, 32, 256, 128) is None


def test_interpreted_pallas_leaves_nan_in_dead_tiles():
  """So the dispatch tests that use it show that unwritten rows do no harm."""
  target = Backend('tpu', interpret=True)
  kernels = kernels_for(target, 32, 256, 128)
  plan = kernels.plan(jnp.zeros((4, 1), int), groups=1, capacity=64)
  with backend.use(target):
    rows = kernels.gather(Tokens(jnp.ones((4, 8, 128))), plan)
  np.testing.assert_array_equal(rows[:, 0, 0], [1] * 4 + [0] * 28 + [np.nan] * 64)
