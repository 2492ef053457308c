import functools

import jax
import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.training import optimizers, schedules
from paxml_moe.weights import Constant, WeightSpec
from tests import tiny

SPECS = {
  'matrix': WeightSpec((160, 4, 32), (), Constant(0), matrix=((0,), (1, 2)), layers=(0, 1)),
  'gain': WeightSpec((8,), (), Constant(0), layers=(0, 1)),
}


def first_direction(optimizer, scales=(1, 1)):
  rng = np.random.default_rng(0)
  draw = functools.partial(rng.standard_normal, dtype=np.float32)
  gradients = {
    name: (draw(spec.stacked_shape).T * np.float32(scales)).T for name, spec in SPECS.items()
  }
  weights = jax.tree.map(np.ones_like, gradients)
  rule = optimizer.transformation(SPECS)
  return gradients, *jax.device_get(
    jax.jit(lambda: rule.update(gradients, rule.init(weights), weights))()
  )


def test_an_sgd_step_clips_scales_and_decays_matrices_only_and_leaves_frozen_weights():
  program = tiny.program_of(
    OPTIMIZER='sgd', LEARNING_RATE=0.5, CLIP_NORM=0.25, WARMUP_STEPS=2, FROZEN_WEIGHTS='*.mixer.*'
  )
  metrics, gradients, weights = tiny.one_step(program)
  norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
  assert metrics['grad_norm'] == pytest.approx(norm, 1e-5) and norm > 0.25
  assert metrics['learning_rate'] == 0.25
  for path, old in tiny.first_weights().items():
    decay = 0 if path.endswith('gain') else 0.1 * old
    change = 0 if '.mixer.' in path else 0.25 * (gradients[path] * 0.25 / norm + decay)
    np.testing.assert_allclose(weights[path], old - change, atol=1e-6)


@pytest.mark.slow
def test_rate_multipliers_scale_the_steps_of_the_weights_and_layers_that_they_match():
  multipliers = {'embedding.*': 0, 'layers.1.*': 3, '*.router.*': 0.5}
  program = tiny.program_of(
    OPTIMIZER='sgd',
    LR_SCHEDULE='constant',
    LEARNING_RATE=0.5,
    CLIP_NORM=None,
    LR_MULTIPLIERS=multipliers,
  )
  _, gradients, weights = tiny.one_step(program)
  for path, old in tiny.first_weights().items():
    step = 0.5 * (gradients[path] + (0 if path.endswith('gain') else 0.1 * old))
    if path.startswith('stack.'):
      step = np.stack([step[0], 3 * step[1]]) * (0.5 if 'router' in path else 1)
    np.testing.assert_allclose(weights[path], old - step * ('embedding' not in path), atol=1e-6)


@pytest.mark.parametrize(
  ('pattern', 'message'), [('*.attention.*', 'no weight. '), ('head.*', 'no weight that trains')]
)
def test_a_rate_multiplier_that_would_do_nothing_is_an_error(pattern, message):
  with pytest.raises(UserError, match=f'LR_MULTIPLIERS pattern .* matches {message}'):
    tiny.program_of(LR_MULTIPLIERS={pattern: 2}, FROZEN_WEIGHTS='head.*')


def test_runs_that_differ_in_rate_schedule_length_and_seed_have_the_same_step():
  first = tiny.program_of(DROPOUT=0.1)
  changes = {'LEARNING_RATE': 0.5, 'LR_SCHEDULE': 'wsd', 'NUM_TRAIN_STEPS': 900, 'SEED': 7}
  assert tiny.program_of(DROPOUT=0.1, **changes).lower().as_text() == first.lower().as_text()


def test_a_frozen_pattern_that_matches_nothing_is_an_error():
  with pytest.raises(UserError, match='matches no weight'):
    tiny.program_of(FROZEN_WEIGHTS='*.attention.*')


@pytest.mark.parametrize('dtype', ['float32', 'bfloat16'])
def test_adams_first_step_is_the_gradients_sign_whatever_its_moments_are_stored_in(dtype):
  gradients, direction, state = first_direction(optimizers.AdamW(0.5, moment_dtype=dtype))
  np.testing.assert_allclose(direction['gain'], np.sign(gradients['gain']), atol=1e-4)
  np.testing.assert_allclose(direction['matrix'], np.sign(gradients['matrix']) + 0.5, atol=2e-3)
  assert {leaf.dtype.name for leaf in jax.tree.leaves(state) if leaf.ndim} == {dtype}


def test_a_moment_that_could_not_decay_in_bfloat16_still_decays():
  def last_direction(dtype):
    rule = optimizers.AdamW(beta2=0.999, moment_dtype=dtype).transformation({'gain': SPECS['gain']})
    weights = {'gain': np.ones(1, np.float32)}

    def step(state, gradient):
      return rule.update({'gain': gradient}, state, weights)[::-1]

    gradients = np.repeat(np.float32([[1], [0.01]]), [200, 4000], axis=0)
    return float(jax.lax.scan(step, rule.init(weights), gradients)[1]['gain'][-1, 0])

  assert last_direction('bfloat16') == pytest.approx(last_direction('float32'), rel=0.05)


def test_muon_orthogonalizes_each_layers_matrix():
  gradients, direction, _ = first_direction(optimizers.Muon(), scales=(1, 100))
  for gradient, update in zip(gradients['matrix'], direction['matrix'], strict=True):
    left, _, right = np.linalg.svd(gradient.reshape(160, 128), full_matrices=False)
    assert np.corrcoef((left @ right).ravel(), update.ravel())[0, 1] > 0.97
    assert 0.15 < update.std() < 0.25
  np.testing.assert_allclose(direction['gain'], np.sign(gradients['gain']), atol=1e-4)


def test_adafactor_normalizes_each_layer_alone():
  gradients, direction, _ = first_direction(optimizers.Adafactor(), scales=(1, 100))
  np.testing.assert_allclose(direction['matrix'], np.sign(gradients['matrix']), atol=1e-4)


@pytest.mark.parametrize(
  ('schedule', 'expected'),
  [
    (schedules.Schedule(10), [0.1, 1, 1, 1, 1]),
    (schedules.Cosine(10), [0.1, 1, 0.55, 0.122025, 0.1]),
    (schedules.WarmupStableDecay(10), [0.1, 1, 1, 0.55, 0.1]),
  ],
)
def test_schedules(schedule, expected):
  np.testing.assert_allclose(schedule(np.array([1, 10, 60, 100, 110]), 110), expected, rtol=1e-5)


def test_muon_orthogonalizes_each_factor_of_an_adapter_and_each_experts_alone():
  program = tiny.program_of(LORA_RANK=2, OPTIMIZER='muon')
  specs = program.task.train.learner.trained(program.blueprint)
  picked = {path: specs[path] for path in specs if path.endswith(('query.lora.b', 'lora.in_a'))}
  random, rule = np.random.default_rng(0), optimizers.Muon(weight_decay=0).transformation(picked)
  gradients = {path: random.normal(size=spec.stacked_shape) for path, spec in picked.items()}
  direction, _ = jax.jit(lambda x: rule.update(x, rule.init(x), x))(gradients)
  assert {path.rpartition('.')[2] for path in picked} == {'b', 'in_a'}
  for path, gradient in gradients.items():
    shape = (*gradient.shape[:2], -1) if path.endswith('.b') else gradient.shape
    left, _, right = np.linalg.svd(gradient.reshape(shape), full_matrices=False)
    assert np.corrcoef((left @ right).ravel(), direction[path].ravel())[0, 1] > 0.95, path
