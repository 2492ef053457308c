"""The output's z-loss, QK-clip and the spike guard, against plain formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Job, Overrides
from paxml_moe.errors import UserError
from paxml_moe.kernels import attention
from paxml_moe.training.spikes import SpikeGuard
from paxml_moe.training.step import objective
from tests import tiny

LIMIT = 0.05
SPREAD = {
  'ICI_MESH_SHAPE': {'data': 2, 'tensor': 2, 'context': 2},
  'GRADIENT_ACCUMULATION_STEPS': 2,
  'ZERO1': True,
}
experiments.register_all()


@pytest.mark.slow
def test_the_z_loss_adds_the_gradient_of_its_formula():
  program, batch, weights = tiny.plain_program(), tiny.first_batch(), tiny.first_weights()

  def plain(weights):
    hidden = program.model(weights, objective.context_of(batch, 1)).readout.hidden
    squares = jax.nn.logsumexp(hidden @ weights['head.table'].T, -1) ** 2
    return 0.1 * (squares * batch.weights).sum() / batch.weights.sum()

  value, added = jax.device_get(program.jit(jax.value_and_grad(plain))(weights))
  before, without, _ = tiny.one_step(program)
  metrics, gradients, _ = tiny.one_step(tiny.program_of(Z_LOSS_WEIGHT=0.1, **SPREAD))
  assert (metrics['z_loss'], metrics['loss']) == pytest.approx(
    (float(value), before['loss']), rel=1e-5
  )
  tiny.assert_same_gradients(gradients, {path: without[path] + added[path] for path in without})


@pytest.mark.parametrize('window', [None, 5])
def test_peak_logits_are_those_of_the_plain_product(window):
  draw, at = np.random.default_rng(0), np.arange(24)
  query, key = (draw.normal(size=(2, 24, heads, 8)).astype(np.float32) for heads in (4, 2))
  groups = np.repeat([[1, 2, 0], [1, 1, 2]], 8, axis=1)
  logits = np.einsum('bqnh,bknh->nbqk', query, np.repeat(key, 2, axis=2))
  behind = at[:, None] - at
  is_seen = (groups[:, :, None] == groups[:, None]) & (groups[:, None] > 0)
  is_seen &= (behind >= 0) & (behind < (window or 24))
  peak_logits = functools.partial(attention.peak_logits, window=window)
  peaks = tiny.plain_program().jit(peak_logits)(query, key, groups)
  np.testing.assert_allclose(peaks, np.where(is_seen, logits, -np.inf).max((1, 2, 3)), rtol=1e-5)


def first_peak(metrics):
  """Of the first layer that is clipped. The input of a later one changes with it."""
  peaks = metrics['by_layer']['max_attention_logit']
  return peaks[min(peaks, key=int)]


def assert_clips_to_the_limit(program, batch, weights):
  before, _, clipped = tiny.one_step(program, batch, weights)
  after, _, _ = tiny.one_step(program, batch, clipped)
  assert first_peak(before) > 2 * LIMIT
  assert first_peak(after) == pytest.approx(LIMIT, rel=1e-4)
  return clipped


@pytest.mark.slow
def test_qk_clip_brings_the_largest_logit_to_the_limit_on_any_mesh():
  weights, knobs = tiny.first_weights(), {'QK_CLIP': LIMIT, 'LEARNING_RATE': 0}
  clipped = assert_clips_to_the_limit(tiny.program_of(**knobs), tiny.first_batch(), weights)
  changed = [path for path in weights if not np.array_equal(weights[path], clipped[path])]
  assert sorted(path.split('.')[-2] for path in changed) == ['key', 'query']
  others = {'OPTIMIZER': 'muon', 'SHARD_MODE': 'auto', 'USE_REPEATED_LAYER': True}
  tiny.assert_same_gradients(
    tiny.one_step(tiny.program_of(**knobs, **SPREAD, **others))[2], clipped
  )


def test_qk_clip_leaves_heads_below_the_limit_as_they_are():
  stepped = tiny.one_step(tiny.program_of(QK_CLIP=1e4, LEARNING_RATE=0))[2]
  assert all(np.array_equal(stepped[path], old) for path, old in tiny.first_weights().items())


@pytest.mark.parametrize(
  'name',
  [
    name if name == 'DeepSeekV3Ring3D' else pytest.param(name, marks=pytest.mark.slow)
    for name in (entry.experiment.__name__ for entry in experiment_registry.entries())
    if name != 'HuggingFace'
  ],
)
@pytest.mark.slow
def test_every_experiment_takes_all_three_or_says_that_qk_clip_has_nothing_to_clip(name):
  knobs = {'QK_CLIP': LIMIT, 'Z_LOSS_WEIGHT': 1e-4, 'SKIP_SPIKES': True, 'LEARNING_RATE': 0}
  knobs |= {'FPROP_DTYPE': 'float32', 'ICI_MESH_SHAPE': {}, 'DCN_MESH_SHAPE': None, 'ZERO1': False}

  def ready(**changes):
    overrides = Overrides.of(knobs | changes)
    job = Job.create(experiment_registry.get(name), overrides, mini=True, num_devices=1)
    program = job.program(jax.devices()[:1])
    batch = next(job.train_input.open(program.limits))
    return program, batch, jax.device_get(program.initial_weights())

  try:
    assert_clips_to_the_limit(*ready())
  except UserError as error:
    assert 'QK_CLIP has nothing to clip' in str(error)
    program, *rest = ready(QK_CLIP=None)
    assert any('query_norm' in path for path in program.blueprint.weights)
    assert tiny.one_step(program, *rest)[0]['z_loss'] > 0


def test_a_spike_is_six_deviations_above_the_mean_once_half_a_window_has_passed():
  guard, known = SpikeGuard(), np.random.default_rng(0).uniform(1, 2, (200, 2))

  def is_spike(count, deviations):
    seen = known[:count][-128:]
    metrics = jnp.array(seen.mean(0) + np.array(deviations) * seen.std(0), jnp.float32)
    return bool(guard.judge(jnp.array(guard.start(known[:count].tolist())), metrics)[0])

  cases = [(200, [6.1, 0]), (200, [0, 6.1]), (200, [5.9, 5.9]), (200, [-9, -9])]
  assert [is_spike(*case) for case in cases] == [True, True, False, False]
  assert (is_spike(63, [99, 99]), is_spike(64, [99, 99])) == (False, True)


def test_a_guard_can_watch_the_gradient_norm_alone():
  guard = SpikeGuard(window=4)
  recent = jnp.array(guard.start([[0, 1], [0, 2]]))
  assert not guard.judge(recent, jnp.array([1e-9, 1]), watches_loss=False)[0]
  assert guard.judge(recent, jnp.array([0, 9]), watches_loss=False)[0]
