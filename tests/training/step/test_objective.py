"""However a batch is split, the objective and its gradient are those of the whole."""

import functools

import jax
import numpy as np
import pytest

from paxml_moe.base_layer.remat import POLICIES
from paxml_moe.compilation import hlo
from paxml_moe.experiments.policy_gradient import PolicyGradientTraining
from paxml_moe.inference.scoring import Scorer
from paxml_moe.training.step import objective
from tests import tiny

ROUTER = 'stack.stage_0.block_0.ffn.router.kernel'


@functools.cache
def uneven_batch():
  """Rows with very different numbers of targets."""
  batch = tiny.first_batch()
  return batch._replace(weights=batch.weights * (np.arange(16) <= np.arange(16)[:, None]))


@functools.cache
def whole():
  return tiny.one_step(tiny.plain_program(), uneven_batch())


def test_microbatches_are_weighted_by_their_targets():
  batch = uneven_batch()
  batch = batch._replace(weights=batch.weights * (np.diff(batch.segment_ids, append=-1) == 0))
  scores = Scorer(tiny.plain_program())(tiny.first_weights(), batch.input_ids, batch.segment_ids)
  sums = -(scores.logprobs * batch.weights[:, :-1]).reshape(4, -1).sum(1)
  targets = batch.weights.reshape(4, -1).sum(1)
  metrics, _, _ = tiny.one_step(tiny.program_of(GRADIENT_ACCUMULATION_STEPS=4), batch)
  assert metrics['loss'] == pytest.approx(sums.sum() / targets.sum(), 1e-6)
  assert metrics['loss'] != pytest.approx((sums / targets).mean(), 1e-4)


def test_the_loss_is_the_mean_cross_entropy_with_weight_one_in_every_document():
  batch = tiny.first_batch()
  assert set(batch.weights[batch.segment_ids == 3]) == {1}
  same_document = np.diff(batch.segment_ids, append=-1) == 0
  batch = batch._replace(weights=batch.weights * same_document)
  scores = Scorer(tiny.plain_program())(tiny.first_weights(), batch.input_ids, batch.segment_ids)
  metrics, _, _ = tiny.one_step(tiny.plain_program(), batch)
  assert metrics['loss'] == pytest.approx(-scores.logprobs.sum() / batch.weights.sum(), 1e-6)
  assert metrics['aux_loss'] == pytest.approx(metrics['balance_loss'] + metrics['router_z_loss'])
  assert 0.01 <= metrics['balance_loss'] < 0.02  # Averaged over the two layers, not summed.


@pytest.mark.parametrize(
  'settings',
  [
    {'GRADIENT_ACCUMULATION_STEPS': 4},
    {'USE_REPEATED_LAYER': False, 'CHECKPOINT_POLICY': 'save_nothing'},
    {'ICI_MESH_SHAPE': {'expert': 2}, 'SHARD_MODE': 'auto', 'CHECKPOINT_POLICY': 'save_context'},
    {'ICI_MESH_SHAPE': {'expert': 4}, 'CHECKPOINT_POLICY': 'save_out_proj'},
    {'ICI_MESH_SHAPE': {'context': 2, 'tensor': 4}, 'CHECKPOINT_POLICY': 'save_dot_only'},
    {
      'ICI_MESH_SHAPE': {'data': 2, 'fsdp': 2, 'expert': 2},
      'ZERO1': True,
      'GRADIENT_ACCUMULATION_STEPS': 2,
    },
  ],
  ids=str,
)
def test_no_way_of_running_changes_the_losses_or_the_raw_gradients(settings):
  expected, expected_gradients, _ = whole()
  got, gradients, _ = tiny.one_step(tiny.program_of(**settings), uneven_batch())
  for name in ('loss', 'balance_loss', 'router_z_loss', 'grad_norm', 'total_weights'):
    assert got[name] == pytest.approx(expected[name], 1e-5) and got[name] > 0
  assert got['by_layer']['expert_load'] == expected['by_layer']['expert_load']
  tiny.assert_same_gradients(gradients, expected_gradients)


def test_an_empty_batch_has_loss_zero_and_only_the_auxiliary_gradient():
  batch = tiny.first_batch()
  metrics, gradients, _ = tiny.one_step(
    tiny.plain_program(), batch._replace(weights=0 * batch.weights)
  )
  assert metrics['loss'] == 0 and np.isfinite(metrics['grad_norm'])
  assert np.abs(gradients[ROUTER]).max() > 0
  assert not gradients['head.table'].any()


def test_first_weights_do_not_depend_on_the_mesh_or_the_stacking():
  program = tiny.program_of(ICI_MESH_SHAPE={'fsdp': 2, 'expert': 2, 'tensor': 2}, NUM_LAYERS=3)
  for path, weight in jax.device_get(program.initial_weights()).items():
    np.testing.assert_array_equal(
      weight[:2] if 'stack' in path else weight, tiny.first_weights()[path]
    )


def lowered_text(program, fields=()):
  return program.lower(fields).as_text()


def test_each_checkpoint_policy_gives_its_own_program():
  texts = {lowered_text(tiny.program_of(CHECKPOINT_POLICY=name)) for name in POLICIES}
  assert len(texts) == len(POLICIES)


def test_without_forced_routes_the_step_has_no_trace_of_replay():
  program = tiny.plain_program()
  assert 'replay_mismatch' in lowered_text(program, ['forced_routed_experts'])
  assert 'replay_mismatch' not in lowered_text(program)


def test_under_zero1_nothing_crosses_the_data_axis_inside_the_microbatch_loop():
  settings = {'ICI_MESH_SHAPE': {'data': 4, 'expert': 2}, 'GRADIENT_ACCUMULATION_STEPS': 2}
  program = tiny.program_of(**settings, ZERO1=True)
  assert program.state_bytes_per_device < 0.55 * tiny.program_of(**settings).state_bytes_per_device
  step = program.lower()
  found = hlo.collectives(step.compile().as_text())
  # Only the expert axis has groups of two, and a group of one sends nothing.
  assert {collective.group_size for collective in found if collective.in_loop} - {1} == {2}
  # No device is ever sent more than its own experts' share of a weight.
  experts = tiny.first_weights()['stack.stage_0.block_0.ffn.experts.gate']
  gathers = [one.bytes for one in found if one.op == 'all-gather' and not one.in_loop]
  assert max(gathers) == experts.nbytes // 2
  across_data = {collective.op for collective in found if collective.group_size == 4}
  assert 'all-gather' in across_data and across_data & {'all-reduce', 'reduce-scatter'}


def test_the_policy_gradient_is_the_clipped_surrogates():
  class Learning(PolicyGradientTraining, tiny.Tiny):
    CLIP_HIGH = 0.3

  ratios, advantages = np.array([[0.5, 1.0, 2.0, 0.5, 2.0]]), np.array([[1.0, 1, 1, -1, -1]])
  batch = tiny.first_batch()._replace(
    weights=np.ones((1, 5)), advantages=advantages, sampler_logprobs=np.full((1, 5), -1.0)
  )
  task, logprobs = tiny.program_of(Learning).task, np.log(ratios) - 1
  losses, statistics = task.token_losses(logprobs, batch)
  np.testing.assert_allclose(losses[0], [-0.5, -1, -1.3, 0.8, 2], rtol=1e-6)
  gradient = jax.grad(lambda logprobs: task.token_losses(logprobs, batch)[0].sum())(logprobs)
  np.testing.assert_allclose(gradient[0], [-0.5, -1, 0, 0, 2], rtol=1e-6)
  assert statistics['clipped_share'].compute() == pytest.approx(0.4)


def test_gradients_that_stay_in_bfloat16_until_the_update_are_those_of_plain_autodiff():
  program = tiny.program_of(FPROP_DTYPE='bfloat16', CHECKPOINT_POLICY='save_nothing')
  task, model, weights, batch = program.task, program.model, tiny.first_weights(), uneven_batch()

  def plain(weights):
    stats = objective.loss_stats(task, model, weights, batch, objective.context_of(batch, step=1))
    return stats.loss.compute() + sum(loss.compute() for loss in stats.aux_losses.values())

  ours = jax.jit(lambda weights: objective.gradients(task, model, weights, batch)[0])
  got, expected = ours(weights), jax.jit(jax.grad(plain))(weights)
  for path, gradient in expected.items():
    # The compiler may skip the last rounding to bfloat16 in either of them.
    assert np.linalg.norm(got[path] - gradient) <= 2**-8 * np.linalg.norm(gradient), path
  loops = [step for step in ours.trace(weights).jaxpr.eqns if step.primitive.name == 'scan']
  shape = weights['stack.stage_0.block_0.ffn.experts.down'].shape
  assert {str(out.aval.dtype) for out in loops[-1].outvars if out.aval.shape == shape} == {
    'bfloat16'
  }
