"""Noise, the step and losses that pool rows, however the batch is split."""

import functools

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from paxml_moe.base_layer import Layer
from paxml_moe.base_layer.variables import AUX_LOSSES, SUMMARIES
from paxml_moe.errors import UserError
from paxml_moe.layers.dropout import Dropout
from paxml_moe.layers.moe.router import Router
from paxml_moe.metrics import Max, Mean, Sum
from paxml_moe.training.step import objective
from tests import tiny
from tests.layers.harness import context


class Probe(Layer):
  """Reports what it draws, and has a loss that is not linear in a mean over the batch."""

  @nn.compact
  def __call__(self, x, ctx):
    self.add_summary('bare_draw', Max(jax.random.uniform(self.step_key())))
    noise = self.token_noise(jax.random.uniform, (), ctx)
    self.add_summary('token_draws', Mean.of(noise * ctx.positions, ctx.token_mask))
    self.add_summary('seen_step', Max(ctx.step.max()))
    self.add_pooled_loss('pooled_loss', lambda mean: jnp.square(mean).sum(), [x], ctx)
    return x


class Noisy(tiny.Tiny):
  DROPOUT = 0.25
  ROUTER_JITTER = 0.5
  BALANCE_SCOPE = 'batch'

  def block(self, layer):
    return fdl.copy_with(super().block(layer), output_tpl=fdl.Config(Probe))


@functools.cache
def on_one_device():
  program = tiny.program_of(Noisy)
  return program, *tiny.one_step(program)


@pytest.mark.parametrize(
  'settings',
  [
    {'ICI_MESH_SHAPE': {'data': 2, 'expert': 2, 'context': 2}, 'GRADIENT_ACCUMULATION_STEPS': 2},
    pytest.param(
      {
        'ICI_MESH_SHAPE': {'fsdp': 2, 'tensor': 2},
        'SHARD_MODE': 'auto',
        'USE_REPEATED_LAYER': False,
        'GRADIENT_ACCUMULATION_STEPS': 4,
      },
      marks=pytest.mark.slow,
    ),
  ],
  ids=str,
)
def test_no_way_of_running_changes_the_noise_or_a_pooled_loss(settings):
  _, expected, expected_gradients, _ = on_one_device()
  program = tiny.program_of(Noisy, CHECKPOINT_POLICY='save_nothing', **settings)
  got, gradients, _ = tiny.one_step(program)
  for name in ('loss', 'balance_loss', 'pooled_loss', 'bare_draw', 'token_draws'):
    assert got[name] == pytest.approx(expected[name], 1e-5) and got[name] > 0
  tiny.assert_same_gradients(gradients, expected_gradients)


def test_noise_differs_between_layers_and_steps_and_follows_the_states_step():
  program, first, _, _ = on_one_device()
  state = program.new_state(jax.device_put(tiny.first_weights(), program.shardings.weights))
  state = state._replace(step=jax.device_put(np.int32(40), program.shardings.step))
  batch = program.put_batch(tiny.first_batch(), program.batch_size)
  report = jax.device_get(
    program.train_step_with_gradients(state, batch, program.step_scalars(state))[1]
  )
  later, by_layer = tiny.step_metrics.of_step(report, program.blueprint)
  assert (first['seen_step'], later['seen_step']) == (1, 41)
  for name in ('bare_draw', 'token_draws'):
    assert len({*first['by_layer'][name].values(), *by_layer[name].values()}) == 4


@pytest.mark.parametrize('knob', ['DROPOUT', 'ROUTER_JITTER'])
def test_a_knob_adds_noise_to_training_alone(knob):
  def draws(step, **settings):
    program, batch = tiny.program_of(**settings), tiny.first_batch()
    ctx = objective.context_of(batch, step)
    return 'random_bits' in str(jax.make_jaxpr(program.model)(tiny.first_weights(), ctx))

  assert draws(1, **{knob: 0.1}) and not draws(None, **{knob: 0.1}) and not draws(1)


class MaskProbe(Layer):
  """Reports a fingerprint of each row's mask, in the place of that row in the whole batch."""

  @nn.compact
  def __call__(self, x, ctx):
    ones = jnp.ones_like(x)
    masks = {
      'linen': nn.Dropout(0.5, deterministic=False)(jnp.ones(x.shape)),
      'child': self.child('child', fdl.Config(nn.Dropout, 0.5, deterministic=False))(ones),
      'own': ones * jax.random.bernoulli(self.make_rng('noise'), 0.5, x.shape),
    }
    is_row = ctx.token_index.min(1)[:, None] // x.shape[1] == np.arange(16)
    for name, mask in masks.items():
      marks = (mask * np.random.default_rng(0).random(x.shape[1:], np.float32)).sum((1, 2))
      self.add_summary(name, Sum((is_row * marks[:, None]).sum(0)))
    return x


class Masked(tiny.Tiny):
  GRADIENT_ACCUMULATION_STEPS = 2

  def ffn(self, layer):
    return fdl.Config(MaskProbe)


def distinct_masks(**settings):
  """For each way to draw them, how many of the 32 masks of 2 layers and 16 rows differ."""
  program = tiny.program_of(Masked, **settings)
  batch = program.put_batch(tiny.first_batch(), 16)
  stats = program.jit(functools.partial(objective.gradients, program.task, program.model))
  layers = stats(program.initial_weights(), batch)[1].layers
  return [
    len(np.unique([one.total for path, one in layers.items() if path.endswith(name)]))
    for name in ('linen', 'child', 'own')
  ]


@pytest.mark.parametrize(
  'settings',
  [
    {'ICI_MESH_SHAPE': {'data': 2}},
    pytest.param({'USE_REPEATED_LAYER': False}, marks=pytest.mark.slow),
    pytest.param({'ICI_MESH_SHAPE': {'fsdp': 2, 'context': 2}}, marks=pytest.mark.slow),
    pytest.param({'ICI_MESH_SHAPE': {'pipeline': 2, 'data': 2}}, marks=pytest.mark.slow),
  ],
  ids=str,
)
def test_every_microbatch_replica_and_layer_has_its_own_dropout_mask(settings):
  assert distinct_masks(**settings) == [32] * 3


def test_a_job_from_release_0_2_0_keeps_one_key_for_all_microbatches():
  assert distinct_masks(**{'task.train.conventions': 2}) == [16] * 3


def test_dropout_zeroes_its_share_and_keeps_the_mean():
  ctx = objective.context_of(tiny.first_batch(), step=1)
  y = Dropout(0.25).apply({}, np.ones((16, 16, 64)), ctx, rngs={'dropout': jax.random.key(0)})
  np.testing.assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
  assert (y == 0).mean() == pytest.approx(0.25, abs=0.01)
  assert len(np.unique(np.reshape(y, (256, 64)), axis=0)) == 256
  with pytest.raises(UserError, match='DROPOUT'):
    tiny.program_of(DROPOUT=1)


def test_the_batchs_balance_loss_follows_its_formula():
  logits, real = np.random.default_rng(1).normal(size=(2, 6, 4)), np.arange(6) < [[6], [2]]
  router = Router(4, 2, balance_loss_weight=0.5, balance_scope='batch')
  apply = functools.partial(router.apply, mutable=[AUX_LOSSES, SUMMARIES])
  _, written = jax.jit(apply)({'params': {'kernel': np.eye(4)}}, logits, context(real))
  shares = np.bincount(np.argsort(-logits[real])[:, :2].ravel(), minlength=4) / 16
  probabilities = np.exp(logits[real]) / np.exp(logits[real]).sum(1, keepdims=True)
  expected = 0.5 * 4 * shares @ probabilities.mean(0)
  assert written[AUX_LOSSES]['balance_loss'].total / 8 == pytest.approx(expected, 1e-5)
