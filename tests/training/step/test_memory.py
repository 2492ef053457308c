"""What remat by name, offload, prefetching and chunks keep. None changes a result."""

import collections
import logging

import jax
import pytest

from paxml_moe.errors import UserError
from paxml_moe.hardware import gpu_pipelining
from paxml_moe.training.step import objective
from tests import tiny
from tests.tiny import Tiny

TOKENS = Tiny.GLOBAL_BATCH_SIZE * Tiny.MAX_SEQ_LEN
ACTIVATION = 4 * TOKENS * Tiny.MODEL_DIMS
DEVICE, HOST = jax.memory.Space.Device, jax.memory.Space.Host
EVERY_SAVING = {
  'CHECKPOINT_POLICY': ['ffn.*', 'attention_context'],
  'OFFLOAD': ['optimizer', 'layer_inputs', 'mixer.query', 'ffn.experts.up'],
  'PREFETCH_WEIGHTS': True,
  'MOE_CHUNK_TOKENS': 12,
  'MOE_CHUNK_EXPERTS': 2,
}


def kept(**settings):
  """The bytes in each memory that the backward pass gets from the forward, weights apart."""
  program = tiny.program_of(**{'CHECKPOINT_POLICY': 'save_nothing', **settings})

  def pullback(weights, batch):
    def loss(weights):
      ctx = objective.context_of(batch, step=1)
      return objective.loss_stats(program.task, program.model, weights, batch, ctx).loss.total

    return jax.vjp(loss, weights)[1]

  with program.tracing():
    trace = jax.make_jaxpr(pullback)(program.abstract_state.weights, program.abstract_batch())
  # An array's type has its sharding, so a gathered weight is not taken for a stored one.
  sizes, stored = collections.Counter(), [one for one in trace.in_avals if one.dtype == 'float32']
  for array in {id(one): one.aval for one in trace.jaxpr.outvars}.values():
    sizes[array.memory_space] += array.size * array.dtype.itemsize * (array not in stored)
  return sizes


def kept_by_a_layer(**settings):
  return kept(NUM_LAYERS=3, **settings) - kept(NUM_LAYERS=2, **settings)


@pytest.mark.parametrize(
  ('settings', 'on_device', 'on_host'),
  [
    ({}, ACTIVATION, 0),
    ({'OFFLOAD': 'layer_inputs'}, 0, ACTIVATION),
    # Keys and values are half as wide as queries. Any listed name brings the routes with it.
    ({'CHECKPOINT_POLICY': ['mixer.[kv]*']}, 2 * ACTIVATION + 4 * TOKENS * 2, 0),
    ({'OFFLOAD': ['mixer.query']}, ACTIVATION + 4 * TOKENS * 2, ACTIVATION),
    ({'PREFETCH_WEIGHTS': True, 'ICI_MESH_SHAPE': {'fsdp': 2}}, ACTIVATION, 0),
    ({'MOE_CHUNK_TOKENS': 64, 'MOE_CHUNK_EXPERTS': 2}, ACTIVATION, 0),
  ],
)
def test_a_layer_keeps_its_input_and_what_is_named(settings, on_device, on_host):
  found = kept_by_a_layer(**settings)
  assert found[HOST] == on_host
  assert 0 <= found[DEVICE] - on_device <= 16  # The layer's number, and the loop's turn.


@pytest.mark.parametrize(
  'settings',
  [
    {'ICI_MESH_SHAPE': {'fsdp': 2, 'expert': 2}, 'MOE_BUFFER_FACTOR': 1},
    pytest.param(
      {
        'ICI_MESH_SHAPE': {'data': 2, 'expert': 2, 'context': 2},
        'SHARD_MODE': 'auto',
        'ZERO1': True,
        'GRADIENT_ACCUMULATION_STEPS': 2,
        'MOE_DISPATCH': 'all_to_all',
        'USE_REPEATED_LAYER': False,
      },
      marks=pytest.mark.slow,
    ),
  ],
)
@pytest.mark.slow
def test_all_of_them_at_once_give_the_gradients_of_one_device(settings):
  _, got, _ = tiny.one_step(tiny.program_of(**EVERY_SAVING, **settings))
  tiny.assert_same_gradients(got, tiny.one_step(tiny.plain_program())[1])


@pytest.mark.slow
@pytest.mark.parametrize('policy', ['save_nothing', 'save_everything'])
def test_the_step_that_xla_pipelines_on_gpus_has_the_results_of_one_device(policy, monkeypatch):
  monkeypatch.setattr(gpu_pipelining, 'is_available', lambda platform: True)
  monkeypatch.setattr(gpu_pipelining, 'flags', lambda chip, state_bytes: {})
  settings = {'PREFETCH_WEIGHTS': True, 'ICI_MESH_SHAPE': {'fsdp': 2}, 'CHECKPOINT_POLICY': policy}
  program = tiny.program_of(**settings)
  assert any('by XLA' in impl.name for impl in program.implementations)
  _, got, _ = tiny.one_step(program)
  tiny.assert_same_gradients(got, tiny.one_step(tiny.plain_program())[1])


@pytest.mark.parametrize(
  ('settings', 'message'),
  [
    ({'CHECKPOINT_POLICY': ['mixer.querry']}, "names nothing.*'?mixer.query"),
    ({'CHECKPOINT_POLICY': 'save_nothing', 'OFFLOAD': ['optimiser']}, "in OFFLOAD.*'?optimizer"),
    ({'OFFLOAD': ['layer_inputs']}, 'save_everything has no use for layer_inputs'),
    ({'MOE_CHUNK_EXPERTS': 3}, "does not divide a device's 8 experts"),
    ({'MOE_CHUNK_TOKENS': 8, 'MOE_DISPATCH': 'dense'}, 'needs a dispatch that sorts'),
  ],
)
def test_a_setting_that_cannot_act_is_an_error(settings, message):
  with pytest.raises(UserError, match=message):
    tiny.program_of(**settings).lower()


@pytest.mark.parametrize(
  ('settings', 'warning'),
  [
    ({'PREFETCH_WEIGHTS': True}, 'not prefetched, because no mesh axis shards the weights'),
    ({'PREFETCH_WEIGHTS': True, 'NUM_LAYERS': 1}, 'not prefetched, because no layer repeats'),
    ({'OFFLOAD': ['optimizer']}, 'OFFLOAD saves nothing'),
    ({'MATMUL_DTYPE': 'int8', 'MOE_DISPATCH': 'dense'}, 'experts: not in int8'),
  ],
)
def test_a_setting_that_gains_nothing_here_is_logged(settings, warning, caplog):
  with caplog.at_level(logging.WARNING):
    tiny.program_of(**settings).log_kernels()
  assert warning in caplog.text
