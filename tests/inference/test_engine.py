"""Continuous batching, and what each kind of layer keeps in its cache."""

import jax
import numpy as np
import pytest

from paxml_moe.base_task import Decode
from paxml_moe.inference.decode_loop import Decoder, Prepared
from paxml_moe.inference.engine import Engine, Request
from paxml_moe.inference.sampling import Sampler
from paxml_moe.inference.scoring import Scorer, stack_examples
from paxml_moe.kernels import backend
from tests import tiny
from tests.experiments import harness

slow = pytest.mark.slow


@pytest.fixture(scope='module')
def engine():
  program = tiny.plain_program()
  return Engine(program, Decoder(program.model, Decode(), stops=()))


def random_requests(seed, count, shortest=1, longest=10):
  random = np.random.default_rng(seed)
  prompts = [random.integers(61, size=random.integers(1, 12)) for _ in range(count)]
  lengths = random.integers(shortest, longest + 1, count).tolist()
  return {at: Request(prompts[at], [at], lengths[at], limit=61) for at in range(count)}


def finished(engine, requests, slots=8, halvings=0):
  samples = engine.run(tiny.first_weights(), requests, slots, 64, halvings)
  return {sample.index: sample.tokens for sample in samples if sample.is_done}


def test_slots_stay_live_when_lengths_vary_tenfold(engine):
  requests = random_requests(0, 64, shortest=5, longest=50)
  engine.live_slots = engine.decoded_slots = 0
  found = finished(engine, requests)
  new_tokens = [len(found[at].ids) - len(request.ids) for at, request in requests.items()]
  assert new_tokens == [request.max_tokens for request in requests.values()]
  assert engine.live_slots == sum(new_tokens) > 0.85 * engine.decoded_slots


@pytest.mark.parametrize('seed', range(3))
def test_no_bit_of_a_sample_depends_on_its_neighbours_or_its_slot(engine, seed):
  requests = random_requests(seed, 30)
  together = finished(engine, requests)
  for index in 0, 13, 29:
    alone = finished(engine, {index: requests[index]})
    jax.tree.map(np.testing.assert_array_equal, alone[index], together[index])


def test_a_later_turn_replays_its_routes_and_goes_on_with_its_random_stream(engine):
  request = Request(np.array([5, 6, 7]), [9], max_tokens=8, limit=61)
  whole = finished(engine, {0: request})[0]
  later = Request(whole.ids[:7], [9], 4, 61, routes=whole.routes[:7], resumed_at=4)
  np.testing.assert_array_equal(finished(engine, {0: later})[0].ids, whole.ids)
  shifted = (whole.routes[:5] + 1) % tiny.Tiny.NUM_EXPERTS
  forced = finished(engine, {0: later._replace(routes=shifted)})[0]
  np.testing.assert_array_equal(forced.routes[:5], shifted)
  assert np.abs(forced.logprobs[:7] - whole.logprobs[:7]).max() > 1e-5


def test_on_one_cpu_a_layer_shares_its_stacks_memory_and_outlives_its_donation():
  program = tiny.plain_program()
  decoder, weights = Decoder(program.model, Decode(), ()), program.initial_weights()
  path = next(path for path in weights if path.endswith('experts.up'))
  layers = decoder.completed(Prepared({}, None), weights, program.replicated).weights[path].layers
  assert (
    layers[1].unsafe_buffer_pointer() == weights[path].unsafe_buffer_pointer() + layers[0].nbytes
  )
  expected = np.array(layers[1])
  jax.jit(lambda stack: stack + 1, donate_argnums=0)(weights[path]).block_until_ready()
  np.testing.assert_array_equal(layers[1], expected)


def test_the_caller_can_end_a_sample_and_its_slot_is_reused(engine):
  requests, lengths = random_requests(0, 9, shortest=50, longest=50), {}
  for sample in engine.run(tiny.first_weights(), requests, 8, 64):
    sample.is_done |= sample.index == 0
    lengths[sample.index] = len(sample.new_ids)
  assert lengths.pop(0) < 50 and list(lengths.values()) == [50] * 8


@pytest.mark.parametrize(
  ('devices', 'settings'),
  [
    # Dropping is for training alone. A tensor axis of 4 repeats the 2 key heads.
    ('gpu', {'MOE_DROP_OVERFLOW': True, 'ICI_MESH_SHAPE': {'expert': 2, 'tensor': 4}}),
    pytest.param('gpu', {'ICI_MESH_SHAPE': {'fsdp': 2, 'pipeline': 2}}, marks=slow),
    pytest.param(
      'gpu', {'MOE_DISPATCH': 'all_to_all', 'ICI_MESH_SHAPE': {'expert': 4}}, marks=slow
    ),
    pytest.param(
      'cpu', {'SHARD_MODE': 'auto', 'ICI_MESH_SHAPE': {'data': 2, 'context': 2}}, marks=slow
    ),
    pytest.param(
      'cpu',
      {'MOE_CHUNK_EXPERTS': 2, 'PREFETCH_WEIGHTS': True, 'ICI_MESH_SHAPE': {'fsdp': 2}},
      marks=slow,
    ),
  ],
  ids=str,
)
def test_a_mesh_decodes_what_one_device_scores(devices, settings):
  """As a 'gpu', simulated devices run the XLA code of an accelerator."""
  program = tiny.program_of(MAX_DECODE_STEPS=4, MOE_BUFFER_FACTOR=0.25, **settings)
  program.backend = backend.Backend(devices, 'cpu', plain=frozenset(backend.SWITCHES))
  weights = jax.device_put(tiny.first_weights(), program.shardings.weights)
  prompts = [harness.INPUT_IDS[0, length : 2 * length] for length in range(1, 13)]
  assert_scored_alike(Sampler(program, shape=(8, 12))(weights, prompts), tiny.plain_program())


def assert_scored_alike(rollouts, program, weights=None):
  rows = stack_examples(rollouts)
  scores = Scorer(program)(weights or tiny.first_weights(), rows['input_ids'], rows['segment_ids'])
  for rollout, logprobs in zip(rollouts, scores.logprobs, strict=True):
    scored = logprobs[: len(rollout.input_ids) - 1]
    np.testing.assert_allclose(rollout.logprobs[1:], scored, atol=1e-4)


def cache_shapes(family, size):
  program = harness.imported(harness.FIXTURES / family).program
  prefill = program.jit(Decoder(program.model, Decode(), ()).prefill, static_argnums=0)
  prompt = np.zeros((1, 8), np.int32), np.ones(1, np.int32), None
  sequences, _ = prefill.eval_shape(size, program.abstract_state.weights, *prompt)
  return {array.shape[1:] for array in jax.tree.leaves(sequences.cache)}


def test_a_window_keeps_only_its_window_and_latent_attention_only_its_latent():
  window = harness.read_config(harness.FIXTURES / 'gpt_oss')['sliding_window']
  assert {shape[0] for shape in cache_shapes('gpt_oss', 1000)} == {window, 1000}
  config = harness.read_config(harness.FIXTURES / 'deepseek_v3')
  latent = config['kv_lora_rank'] + config['qk_rope_head_dim']
  assert cache_shapes('deepseek_v3', 1000) == {(1000, 1, latent)}


@pytest.mark.parametrize(
  ('family', 'settings'),
  [
    ('deepseek_v3', {'LORA_RANK': 2, 'FROZEN_DTYPE': 'float32'}),
    pytest.param('deepseek_v32', {'ICI_MESH_SHAPE': {'tensor': 2, 'fsdp': 2}}, marks=slow),
    *(
      pytest.param(family, {}, marks=slow)
      for family in ('gpt_oss', 'gemma4_text', 'llama4_text', 'deepseek_v4', 'qwen3_next')
    ),
  ],
  ids=str,
)
def test_long_samples_in_reused_slots_are_scored_alike(family, settings):
  """They cross blocks of the cache, and wrap around windows. Adapters are not zero."""
  devices = int(np.prod([1, *settings.get('ICI_MESH_SHAPE', {}).values()]))
  run = harness.imported(
    harness.FIXTURES / family, devices=devices, MAX_DECODE_STEPS=100, STOP_TOKENS=[], **settings
  )
  adapters = {path: run.weights[path] + 0.1 for path in run.program.blueprint.adapter_paths}
  prompts = [harness.INPUT_IDS[0, :length] for length in (1, 7, 18, 33, 40)]
  rollouts = Sampler(run.program, shape=(2, 40))(run.weights | adapters, prompts)
  assert_scored_alike(rollouts, run.program, run.weights | adapters)
