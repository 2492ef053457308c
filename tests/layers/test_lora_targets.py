"""What LoRA trains beyond its default targets, and its dropout."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.base_layer import Context
from paxml_moe.base_layer.block_runner import block_context
from paxml_moe.errors import UserError
from paxml_moe.inference.sampling import Sampler
from paxml_moe.kernels.activations import Glu
from paxml_moe.layers.lora import ExpertLora, Lora
from paxml_moe.layers.moe.experts import ExpertBank
from paxml_moe.model.weight_names import in_any_layer
from paxml_moe.sharding import Stored
from paxml_moe.training.step import objective
from tests import tiny
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, imported
from tests.layers.adapters import with_random_adapters

EXPERTS = {'ffn.experts.gate', 'ffn.experts.up', 'ffn.experts.down'}


def adapted_names(family, targets):
  job = harness.job_of('HuggingFace', HF_MODEL=str(FIXTURES / family), LORA_RANK=2, **targets)
  paths = map(in_any_layer, job.program(1).blueprint.adapters)
  return {path.removeprefix('layers.*.').removesuffix('.kernel') for path in paths}


@pytest.mark.parametrize(
  ('family', 'targets', 'expected'),
  [
    ('qwen3_moe', ['q_proj', 'v_proj'], {'mixer.query', 'mixer.value'}),
    ('mixtral', ['w1', 'router'], {'ffn.experts.gate', 'ffn.router'}),
    ('granitemoe', ['input_linear'], EXPERTS - {'ffn.experts.down'}),
    ('qwen2_moe', ['shared_expert.up_proj'], {'ffn.shared.body.up'}),
    ('qwen2_moe', ['shared_expert_gate', 'experts'], {'ffn.shared.gate', *EXPERTS}),
    ('deepseek_v3', ['kv_b_proj', 'lm_head'], {'mixer.key', 'mixer.value', 'head.table'}),
    ('deepseek_v3', ['down_proj'], {'ffn.down', 'ffn.shared.down', 'ffn.experts.down'}),
    ('llama', ['o_proj', 'input_layernorm'], {'mixer.output', 'mixer_norm.gain'}),
  ],
)
def test_a_published_name_selects_its_projections(family, targets, expected):
  assert adapted_names(family, {'LORA_TARGETS': targets}) == expected


def test_a_name_selects_no_other_layers_weight_that_we_call_the_same():
  settings = {'HF_MODEL': str(FIXTURES / 'qwen3_next'), 'LORA_TARGETS': 'q_proj'}
  blueprint = harness.job_of('HuggingFace', LORA_RANK=2, **settings).program(1).blueprint
  published = harness.read_tensors(FIXTURES / 'qwen3_next')
  layers = {int(name.split('.')[2]) for name in published if '.q_proj.' in name}
  assert {layer for path in blueprint.adapters for layer in blueprint.layers_of(path)} == layers
  assert len(layers) < blueprint.num_layers


@pytest.mark.parametrize(
  ('family', 'settings', 'message'),
  [
    ('deepseek_v3', {'LORA_TARGETS': 'q_proj'}, "Unknown entry of LORA_TARGETS 'q_proj'"),
    ('llama', {'LORA_TARGETS': ['attention', 'mlp', 'experts', 'router']}, r"no \['router'\]"),
    ('deepseek_v4', {'LORA_TARGETS': 'wo_a'}, 'cannot reach .*group_kernel'),
    ('deepseek_v32', {'LORA_TARGETS': 'indexer.wk'}, 'no gradient.*INDEXER_LOSS_WEIGHT'),
    ('deepseek_v3', {'LORA_TARGETS': 'e_score_correction_bias'}, 'no gradient'),
    ('llama', {'LORA_TOKENS': [1000]}, 'LORA_TOKENS'),
    ('llama', {'LORA_TOKENS': [1], 'LORA_TARGETS': 'embeddings'}, 'LORA_TOKENS has no effect'),
    ('llama', {'LORA_DROPOUT': 0.1, 'LORA_TARGETS': 'embeddings'}, 'LORA_DROPOUT has no effect'),
    ('llama', {'LORA_DROPOUT': 1}, 'LORA_DROPOUT must be'),
    ('llama', {'LORA_DROPOUT': 0.1, 'OBJECTIVE': 'dpo'}, 'Set LORA_DROPOUT=0'),
    ('llama', {'LORA_DROPOUT': 0.1, 'OBJECTIVE': 'gspo'}, 'Set LORA_DROPOUT=0'),
  ],
)
def test_a_target_that_cannot_work_is_refused(family, settings, message):
  with pytest.raises(UserError, match=message):
    adapted_names(family, settings)


@pytest.mark.parametrize(
  ('family', 'settings'),
  [
    ('granitemoe', {'LORA_TOKENS': [3, 17, 60], 'LORA_TARGETS': ['router', 'output_linear']}),
    pytest.param(
      'mixtral',
      {'LORA_TARGETS': ['embeddings', 'w3', 'norm', 'input_layernorm']},
      marks=pytest.mark.slow,
    ),
    pytest.param(
      'deepseek_v3', {'LORA_TOKENS': [3], 'LORA_TARGETS': 'q_b_proj'}, marks=pytest.mark.slow
    ),
  ],
)
def test_merging_and_decoding_carry_what_was_trained(family, settings, tmp_path):
  run = imported(FIXTURES / family, LORA_RANK=2, MAX_DECODE_STEPS=4, STOP_TOKENS=[], **settings)
  with_random_adapters(run).export(tmp_path, trained=True)
  merged, base = harness.read_tensors(tmp_path), harness.read_tensors(FIXTURES / family)
  name = 'model.embed_tokens.weight'
  changed = np.flatnonzero((merged[name] != base[name]).any(1)).tolist()
  assert changed == settings.get('LORA_TOKENS', list(range(len(base[name]))))
  plain = imported(tmp_path)
  np.testing.assert_allclose(run.logprobs(), plain.logprobs(), atol=2e-5)
  [sample] = Sampler(run.program)(run.weights, [np.array([3, 17, 5])])
  ids = sample.input_ids[None]
  expected = plain.logprobs(ids, np.ones_like(ids))[0]
  np.testing.assert_allclose(sample.logprobs[1:], expected, atol=1e-4)


def random_weights(program):
  weights, random = jax.device_get(program.initial_weights()), np.random.default_rng(0)
  for path in program.blueprint.adapter_paths:
    weights[path] = 0.1 * random.standard_normal(weights[path].shape, np.float32)
  return weights


@pytest.mark.parametrize('is_tied', [True, pytest.param(False, marks=pytest.mark.slow)])
def test_rows_get_the_gradient_that_the_whole_table_gets_there(is_tied):
  ids, shared = [0, 9, 40, 63], {'LORA_RANK': 2, 'TIE_EMBEDDINGS': is_tied}
  mesh = {'fsdp': 2, 'tensor': 2}
  by_rows = tiny.program_of(LORA_TOKENS=ids, LORA_TARGETS='router', ICI_MESH_SHAPE=mesh, **shared)
  whole = tiny.program_of(LORA_TARGETS=['router', 'embeddings'], **shared)
  weights = random_weights(by_rows)
  others = {path: weight for path, weight in weights.items() if not path.endswith('.delta')}
  tables = ['embedding'] + ['head'] * (not is_tied)
  for table in tables:
    others[f'{table}.table_delta'] = delta = np.zeros_like(weights[f'{table}.table'])
    delta[ids] = weights[f'{table}.lora.delta']
  _, got, _ = tiny.one_step(by_rows, weights=weights)
  _, expected, _ = tiny.one_step(whole, weights=others)
  for table in tables:
    expected[f'{table}.lora.delta'] = expected.pop(f'{table}.table_delta')[ids]
  assert got.keys() == expected.keys() and all(one.any() for one in got.values())
  tiny.assert_same_gradients(got, expected)


def test_the_reference_is_the_base_without_its_trained_tables():
  settings = {'LORA_RANK': 2, 'LORA_TARGETS': ['attention', 'embed_tokens'], 'LORA_TOKENS': [5]}
  program = tiny.program_of(**settings, TIE_EMBEDDINGS=False)
  weights, batch = random_weights(program), program.put_batch(tiny.first_batch(), 16)

  class Probe(type(program.task)):
    reads_base = True

    def target_losses(self, prediction, batch):
      return -prediction.frozen['base'].logprobs, {}

  fields = {one.name: getattr(program.task, one.name) for one in dataclasses.fields(program.task)}

  def loss(task, weights):
    def run(weights, batch):
      return objective.loss_stats(task, program.model, weights, batch, objective.context_of(batch))

    return program.jit(run)(jax.device_put(weights, program.shardings.weights), batch).loss.total

  untrained = loss(program.task, jax.device_get(program.initial_weights()))
  np.testing.assert_allclose(loss(Probe(**fields), weights), untrained, rtol=1e-6)


@pytest.mark.slow
def test_dropout_acts_only_in_training_and_alike_on_any_mesh():
  settings = {'LORA_RANK': 2, 'LORA_DROPOUT': 0.3}
  plain, dropping = tiny.program_of(LORA_RANK=2), tiny.program_of(**settings)
  split = {'ICI_MESH_SHAPE': {'expert': 2, 'tensor': 2}, 'GRADIENT_ACCUMULATION_STEPS': 2}
  weights = random_weights(plain)
  (metrics, gradients, _), (without, _, _) = (
    tiny.one_step(program, weights=weights) for program in (dropping, plain)
  )
  assert abs(metrics['loss'] - without['loss']) > 1e-4
  sharded = tiny.one_step(tiny.program_of(**settings, **split), weights=weights)[1]
  tiny.assert_same_gradients(sharded, gradients)


@pytest.mark.slow
def test_evaluation_scoring_and_decoding_have_no_dropout():
  def results(rate):
    settings = {'LORA_RANK': 2, 'LORA_DROPOUT': rate, 'MAX_DECODE_STEPS': 4, 'STOP_TOKENS': []}
    run = with_random_adapters(harness.Run(tiny.Tiny, **settings))
    batch = run.program.put_batch(tiny.first_batch(), 16)
    [sample] = Sampler(run.program)(run.weights, [np.array([3, 17, 5])])
    return (
      run.logprobs(),
      sample.logprobs,
      jax.tree.leaves(run.program.eval_step(run.weights, batch)),
    )

  jax.tree.map(np.testing.assert_array_equal, results(0.3), results(0))


def test_dense_adapters_drop_inputs_by_token_and_experts_by_step():
  """With A and B the identity, an adapter's output is its input after dropout."""
  program, rate, eye = tiny.plain_program(), 0.25, np.eye(16, dtype=np.float32)
  ids = np.zeros((4, 64), np.int32)
  index = np.arange(ids.size, dtype=np.uint32).reshape(ids.shape)

  def dropped(index, key):
    x, settings = jnp.ones((4, 64, 16)), {'rank': 16, 'alpha': 16, 'dropout': rate}
    kernel = Stored.of(jnp.zeros((16, 16)), ('embed', None))
    matrices = Stored.of(jnp.zeros((64, 16, 16)), ('experts', 'embed', 'mlp'))
    bank = ExpertBank(None, matrices.replace(name='up'), None, Glu('silu'))
    stacked, rngs = jnp.broadcast_to(eye, (64, 16, 16)), {'dropout': key}
    with block_context.set_to(Context(ids, ids + 1, ids, training=True, token_index=index)):
      dense = Lora(**settings).apply({'params': {'a': eye, 'b': eye}}, x, kernel, rngs=rngs)
      params = {'params': {'in_a': stacked, 'up_b': stacked}}
      [(a, _)] = ExpertLora(**settings).apply(params, bank, x, 2, rngs=rngs).adapters.factors
    return dense.reshape(-1, 16), a.value.sum(-1)

  first, second = (program.jit(dropped)(index, jax.random.key(seed)) for seed in (0, 1))
  for one, other in zip(first, second, strict=True):
    np.testing.assert_allclose(np.unique(one), [0, 1 / (1 - rate)], rtol=1e-6)
    assert abs(np.mean(one == 0) - rate) < 0.05 and (one != other).any()
    assert len(np.unique(one, axis=0)) > 0.8 * len(one)
