"""A pipeline gives what one device gives, and keeps each layer on its own stage."""

import dataclasses
import functools
import itertools
import logging

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from paxml_moe.base_layer import Layer
from paxml_moe.compilation import hlo
from paxml_moe.errors import UserError
from paxml_moe.inference.sampling import Sampler
from paxml_moe.inference.scoring import Scorer
from paxml_moe.layers.stack import Repeat
from paxml_moe.pipeline import stage_runner
from paxml_moe.pipeline.placement import IDLE, Placement
from paxml_moe.sharding.mesh import Pipeline
from paxml_moe.sweep.trial import refolded
from paxml_moe.training.step import objective
from tests import tiny

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Deep(tiny.Tiny):
  NUM_LAYERS = 5
  DROPOUT = 0.1
  BALANCE_SCOPE = 'batch'


class Unlike(tiny.Tiny):
  """Two periods of four layers, as Llama 4 has them."""

  NUM_LAYERS = 8
  HIDDEN_DIMS = 8
  FFN_PATTERN = ['dense', 'moe']
  ATTENTION_PATTERN = ['sliding', 'sliding', 'sliding', 'full']
  SLIDING_WINDOW = 5
  MOE_DISPATCH = 'dense'


def piped(microbatches, repeats=1, **mesh):
  steps = {'GRADIENT_ACCUMULATION_STEPS': microbatches, 'PIPELINE_REPEATS': repeats}
  return steps | {'ICI_MESH_SHAPE': mesh}


@functools.cache
def alone(experiment):
  program = tiny.program_of(experiment)
  weights = jax.device_get(program.initial_weights())
  return program, weights, tiny.one_step(program, weights=weights)


def weights_for(program, experiment):
  plain, weights, _ = alone(experiment)
  return refolded(weights, plain.blueprint, program.blueprint)


def assert_like_one_device(experiment, **settings):
  plain, _, (metrics, gradients, _) = alone(experiment)
  program = tiny.program_of(experiment, **settings)
  got, found, _ = tiny.one_step(program, weights=weights_for(program, experiment))
  tiny.assert_same_gradients(refolded(found, program.blueprint, plain.blueprint), gradients)
  for name in ('loss', 'aux_loss', 'total_weights'):
    assert got[name] == pytest.approx(metrics[name], rel=1e-5)
  assert got['by_layer']['expert_load'] == metrics['by_layer']['expert_load']
  entropies = (one['by_layer']['router_entropy'] for one in (got, metrics))
  assert next(entropies) == pytest.approx(next(entropies), rel=1e-5)


@pytest.mark.parametrize(
  ('experiment', 'settings'),
  [
    slow(Deep, piped(4, 2, pipeline=2, data=2, expert=2) | {'CHECKPOINT_POLICY': 'save_nothing'}),
    (Unlike, piped(2, pipeline=4, fsdp=2) | {'SHARD_MODE': 'auto'}),
    slow(Unlike, piped(4, pipeline=4, fsdp=2)),
    slow(Unlike, piped(4, 2, pipeline=4) | {'CHECKPOINT_POLICY': 'save_nothing'}),
    slow(Deep, piped(1, pipeline=8)),  # Fewer layers than stages.
    slow(Deep, piped(8, 2, pipeline=2, context=2, tensor=2) | {'SHARD_MODE': 'auto'}),
  ],
)
def test_nan_in_the_bubbles_reaches_no_loss_statistic_or_gradient(
  experiment, settings, monkeypatch
):
  monkeypatch.setattr(stage_runner, '_IDLE_INPUT', np.nan)
  assert_like_one_device(experiment, **settings)


@pytest.mark.slow
def test_scoring_replay_and_sampling_give_what_one_device_gives():
  plain, weights, _ = alone(Deep)
  program = tiny.program_of(Deep, **piped(4, 2, pipeline=2))
  own = jax.device_put(weights_for(program, Deep), program.shardings.weights)
  ids = tiny.first_batch().input_ids[:6]  # Four microbatches do not divide them.
  forced = np.random.default_rng(0).permuted(np.tile(np.arange(8), (6, 16, 5, 1)), axis=3)[..., :2]
  got, expected = Scorer(program)(own, ids, None, forced), Scorer(plain)(weights, ids, None, forced)
  np.testing.assert_array_equal(got.routed_experts, forced)
  np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-5)

  settings = dataclasses.replace(plain.task.decode, max_steps=3)
  (rollout,) = Sampler(program, settings=settings)(own, [ids[0, :4]])
  scored = Scorer(plain)(weights, rollout.input_ids[None])
  np.testing.assert_allclose(rollout.logprobs[1:], scored.logprobs[0], atol=1e-5)


@pytest.mark.slow
def test_a_task_reads_the_outputs_of_piped_layers():
  def outputs(program):
    def read(weights, batch):
      return program.model(weights, objective.context_of(batch), record_layers=True).layer_outputs

    weights = jax.device_put(weights_for(program, Deep), program.shardings.weights)
    return program.jit(read)(weights, program.put_batch(tiny.first_batch(), 16))

  got, expected = outputs(tiny.program_of(Deep, **piped(4, 2, pipeline=2))), outputs(alone(Deep)[0])
  assert list(got) == [0, 1, 2, 3, 4]
  np.testing.assert_allclose(list(got.values()), list(expected.values()), atol=1e-4)


def test_weights_stay_on_their_stages_and_cross_the_replicas_once():
  def traffic(width):
    settings = piped(4, 2, pipeline=2, data=2) | {'MOE_DISPATCH': 'dense', 'EXPERT_DIMS': width}
    program = tiny.program_of(NUM_LAYERS=4, CHECKPOINT_POLICY='save_nothing', **settings)
    text, sent = program.lower().compile().as_text(), {}
    for axis, node_of in {'data': [0, 0, 1, 1], 'pipeline': [0, 1, 0, 1]}.items():
      sent[axis] = sum(one.bytes_sent for one in hlo.collectives(text, node_of) if one.nodes > 1)
    return sent, program.state_bytes_per_device

  (narrow, small), (wide, large) = traffic(8), traffic(40)
  more = 4 * 8 * 3 * 16 * 32 * 4 // 2  # The bytes by which the experts of one stage grow.
  assert wide['pipeline'] == narrow['pipeline'] > 0
  assert wide['data'] - narrow['data'] == more
  assert large - small == 3 * more


@pytest.mark.parametrize(
  ('layers', 'stages', 'repeats', 'piped', 'frame', 'fill'),
  [
    ('d' * 3 + 'm' * 58, 4, 2, range(5, 61), 'm', 1),
    ('abac' * 12, 4, 3, range(48), 'abac', 1),
    ('lllllg' * 5, 4, 1, range(6, 30), 'lllllg', 1),
    ('abac' * 2, 4, 1, range(8), 'abc', 2 / 3),
    ('lllllg' * 5, 8, 1, range(6, 30), 'lllg', 3 / 4),
    ('aaa', 4, 1, range(3), 'a', 3 / 4),
  ],
)
def test_layers_are_placed_with_few_idle_blocks(layers, stages, repeats, piped, frame, fill):
  placed = Placement.of(tuple(map(layers.index, layers)), Pipeline(stages, repeats, 8))
  assert (placed.pipelined, placed.fill) == (piped, fill)
  assert ''.join(layers[kind] for kind in placed.block_kinds) == frame
  assert placed.bubble == pytest.approx(1 - fill * 8 * repeats / (8 * repeats + stages - 1))


def test_any_stack_runs_each_layer_once_and_in_order():
  random = np.random.default_rng(0)
  for _ in range(300):
    drawn = random.integers(random.integers(1, 4), size=random.integers(1, 6)).tolist()
    drawn = random.integers(3, size=random.integers(3)).tolist() + drawn * random.integers(1, 9)
    kinds, (stages, repeats) = tuple(map(drawn.index, drawn)), random.integers((2, 1), 5).tolist()
    placed = Placement.of(kinds, Pipeline(stages, repeats, stages))
    order = zip(placed.layer_table.transpose(1, 2, 0).flat, itertools.cycle(placed.block_kinds))
    assert [one for one in order if one[0] != IDLE] == [(at, kinds[at]) for at in placed.pipelined]
    stored = [fold.layers(block) for fold in placed.folds for block in range(fold.period)]
    assert sorted(sum(stored, ())) == list(range(len(kinds)))
    assert all(len({kinds[layer] for layer in layers}) == 1 for layers in stored)


@pytest.mark.parametrize(
  ('settings', 'level', 'message'),
  [
    (piped(8, 2, pipeline=2), 'INFO', 'layers 1 to 4 on 2 stages, 2 repeats; 8 microbatches'),
    (piped(1, pipeline=2), 'WARNING', '1 microbatch; a bubble of 50.0%'),
    (piped(2, 2, fsdp=2), 'WARNING', 'PIPELINE_REPEATS has no effect'),
    (piped(8, pipeline=2) | {'PREFETCH_WEIGHTS': True}, 'WARNING', 'only outside the pipeline'),
  ],
)
def test_the_log_says_what_the_pipeline_does(settings, level, message, caplog):
  with caplog.at_level(logging.INFO):
    tiny.program_of(Deep, **settings).log_kernels()
  assert [one.levelname for one in caplog.records if message in one.getMessage()] == [level]


@struct.dataclass
class _Counted:
  x: jax.Array
  count: jax.Array


class _Count(Layer):
  def __call__(self, x, ctx=None):
    return x.x if isinstance(x, _Counted) else _Counted(x, jnp.zeros(()))


class _Idle(Layer):
  def __call__(self, x, ctx):
    return x


class CarriesAScalar(tiny.Tiny):
  def block(self, layer):
    return fdl.Config(_Idle)

  def model(self):
    return fdl.copy_with(
      super().model(), expand_tpl=fdl.Config(_Count), reduce_tpl=fdl.Config(_Count)
    )


class OwnLoop(tiny.Tiny):
  def model(self):
    model = super().model()
    fdl.update_callable(model.stack_tpl.stage_tpls[0], type('Own', (Repeat,), {}))
    return model


class NoStack(tiny.Tiny):
  def model(self):
    return fdl.copy_with(super().model(), stack_tpl=self.block(0))


@pytest.mark.parametrize(
  ('experiment', 'settings', 'message'),
  [
    (Deep, piped(2, 2, pipeline=4), 'GRADIENT_ACCUMULATION_STEPS must be at least 4, not 2'),
    (Deep, piped(3, pipeline=2) | {'GLOBAL_BATCH_SIZE': 3}, '3 is no multiple of pipeline=2'),
    (Deep, piped(2, pipeline=2) | {'FROZEN_WEIGHTS': '*.stage_0.*'}, 'Name the layers'),
    (CarriesAScalar, piped(2, pipeline=2), 'give _Counted a method row_dims'),
    (OwnLoop, piped(2, pipeline=2), 'each stage must be a Repeat'),
    (NoStack, piped(2, pipeline=2), 'this model has none'),
  ],
)
def test_what_a_pipeline_cannot_honour_is_refused(experiment, settings, message):
  with pytest.raises(UserError, match=message):
    tiny.program_of(experiment, **settings).lower()
