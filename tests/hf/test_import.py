"""Reading folders in all their layouts, and refusing those that do not fit."""

import logging

import ml_dtypes
import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from tests.experiments import harness
from tests.experiments.harness import (
  FIXTURES,
  assert_same_arrays,
  files_of,
  imported,
  job_of,
  write_model,
)
from tests.experiments.make_fixtures import CONFIGS

_QUERY = 'model.layers.1.self_attn.q_proj.weight'


def model_of(folder, **settings):
  return job_of('HuggingFace', HF_MODEL=str(folder), **settings).config.task.model


@pytest.mark.parametrize('family', CONFIGS)
def test_the_published_spelling_builds_what_the_saved_one_does(family, tmp_path):
  folder = write_model(tmp_path / 'm', {'model_type': family, **CONFIGS[family]})
  assert model_of(folder / 'config.json') == model_of(FIXTURES / family)


@pytest.mark.parametrize(
  ('family', 'changes', 'message'),
  [
    ('llama', {'model_type': 'lama'}, "model_type 'lama'. The nearest family is Llama "),
    ('llama', {'attention_dropout': 0.1}, 'attention_dropout'),
    ('llama', {'hidden_act': 'mish'}, "hidden_act 'mish'"),
    ('llama', {'hidden_size': 'wide'}, 'hidden_size'),
    ('llama', {'num_attention_heads': 0}, 'num_attention_heads'),
    ('llama', {'sliding_window': 8}, 'sliding_window'),
    ('llama', {'partial_rotary_factor': 0.5}, 'partial_rotary_factor'),
    ('llama', {'rope_scaling': {'type': 'dynamic', 'factor': 2}}, "rope_scaling: .*'dynamic'"),
    ('llama', {'rope_scaling': {'type': 'linear', 'factor': 2, 'twist': 1}}, 'twist'),
    ('llama', {'quantization_config': {'quant_method': 'gptq'}}, 'quantization_config.*gptq'),
    ('mixtral', {'router_jitter_noise': 0.1}, 'router_jitter_noise'),
    ('qwen3_next', {'layer_types': ['sliding_attention'] * 2}, 'layer_types'),
    ('qwen3_5_text', {'attn_output_gate': False}, 'attn_output_gate'),
    ('deepseek_v3', {'scoring_func': 'softmax'}, 'scoring_func'),
    ('glm4_moe', {'scoring_func': 'softmax'}, 'scoring_func'),
    ('gpt_oss', {'swiglu_alpha': 1.0}, 'swiglu_alpha'),
    ('gpt_oss', {'experts_per_token': 2}, 'experts_per_token'),
    ('minimax_m2', {'qk_norm_type': 'per_head'}, 'qk_norm_type'),
    ('minimax_m2', {'attn_type_list': [1, 0]}, 'attn_type_list'),
    ('olmoe', {'head_dim': 16}, 'head_dim'),
    ('gemma4_text', {'num_kv_shared_layers': 1}, 'num_kv_shared_layers'),
    ('gemma4_text', {'per_layer_config': {'0': {'sliding_window': 3}}}, 'per_layer_config'),
  ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(family, changes, message, tmp_path):
  folder = write_model(tmp_path / 'm', harness.read_config(FIXTURES / family) | changes)
  with pytest.raises(UserError, match=message):
    model_of(folder / 'config.json')


def test_a_field_can_be_ignored_on_request(tmp_path):
  config, tensors = files_of('llama')
  folder = write_model(tmp_path / 'm', config | {'attention_dropout': 0.1}, tensors)
  run = imported(folder, HF_IGNORED_FIELDS=['attention_dropout'])
  assert run.job.config.task.model == model_of(FIXTURES / 'llama')


@pytest.mark.parametrize(
  ('changes', 'message'),
  [
    ({_QUERY: None}, f'lacks the tensor {_QUERY}'),
    ({_QUERY: np.zeros((24, 96), np.float32)}, rf'{_QUERY} .* \[24, 96\], .* \[96, 24\]'),
    ({_QUERY: np.zeros((96, 24), np.int32)}, f'{_QUERY} .* is int32'),
    ({_QUERY: np.zeros((96, 24), ml_dtypes.float8_e4m3fn)}, f'{_QUERY}_scale_inv'),
    ({'model.stray': np.ones(1, np.float32)}, 'no place for the tensor model.stray'),
    ({'lm_head.weight': np.ones((72, 24), np.float32)}, 'ties its head.*lm_head.weight'),
  ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(changes, message, tmp_path):
  config, tensors = files_of('llama')
  tensors = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
  with pytest.raises(UserError, match=message):
    imported(write_model(tmp_path / 'm', config, tensors))


def test_missing_or_damaged_files_are_clear_errors(tmp_path):
  config, tensors = files_of('llama')
  with pytest.raises(UserError, match='needs HF_MODEL'):
    job_of('HuggingFace')
  with pytest.raises(UserError, match='no such file or folder'):
    imported(tmp_path / 'nowhere')
  folder = write_model(tmp_path / 'm', config)
  (folder / 'pytorch_model.bin').touch()
  with pytest.raises(UserError, match='has no weights'):
    imported(folder)
  file = write_model(folder, config, tensors) / 'model.safetensors'
  for content, message in [(file.read_bytes()[:-9], 'cut short'), (b'version 1', 'not a safet')]:
    file.write_bytes(content)
    with pytest.raises(UserError, match=message):
      imported(folder)


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
  config, tensors = files_of('llama')
  tensors['lm_head.weight'] = tensors.pop('model.embed_tokens.weight')
  run = imported(write_model(tmp_path / 'm', config, tensors))
  assert_same_arrays(run.weights, imported(FIXTURES / 'llama').weights)
  run.export(tmp_path / 'out')
  assert_same_arrays(harness.read_tensors(tmp_path / 'out'), tensors)


@pytest.mark.parametrize(
  ('family', 'kept', 'dropped'),
  [
    ('qwen3_moe', {'use_qk_norm': True}, {}),
    ('deepseek_v4', {'topk_method': 'noaux_tc'}, {'expert_dtype': 'fp4'}),
    ('kimi_k2', {'moe_layer_freq': 1, 'ep_size': 1, 'seq_aux': True, 'aux_loss_alpha': 0.001}, {}),
    ('gpt_oss', {'initial_context_length': 4096, 'experts_per_token': 3}, {}),
    ('minimax_m2', {'use_routing_bias': True, 'mtp_transformer_layers': 1}, {}),
  ],
)
def test_a_harmless_field_is_accepted_and_exported_while_it_is_true(
  family, kept, dropped, tmp_path
):
  config, tensors = files_of(family)
  folder = write_model(tmp_path / 'm', config | kept | dropped, tensors)
  assert model_of(folder) == model_of(FIXTURES / family)
  imported(folder).export(tmp_path / 'out')
  written = harness.read_config(tmp_path / 'out')
  assert kept.items() <= written.items() and not dropped.keys() & written.keys()


def test_a_vision_tower_and_prediction_layers_are_skipped_with_a_notice(tmp_path, caplog):
  config, tensors = files_of('qwen3_5_text')
  nested = {'model_type': 'qwen3_5', 'text_config': config, 'vision_config': {'depth': 2}}
  stored = {
    name.replace('language_model.', '').replace('model.', 'model.language_model.'): tensor
    for name, tensor in tensors.items()
  }
  stored |= dict.fromkeys(['model.visual.pos_embed.weight', 'mtp.fc.weight'], np.ones(3))
  log = logging.getLogger('paxml_moe.hf')
  log.addHandler(caplog.handler)  # The launcher stops this log from reaching the root.
  weights = imported(write_model(tmp_path / 'm', nested, stored)).weights
  log.removeHandler(caplog.handler)
  assert_same_arrays(weights, imported(FIXTURES / 'qwen3_5_text').weights)
  assert 'vision tower' in caplog.text and 'multi-token-prediction' in caplog.text


def test_fused_experts_load_as_separate_ones_do(tmp_path):
  config, tensors = files_of('qwen3_moe')
  experts = 'model.layers.0.mlp.experts'
  gate, up, down = (
    np.stack([tensors.pop(f'{experts}.{expert}.{name}_proj.weight') for expert in range(8)])
    for name in ('gate', 'up', 'down')
  )
  tensors |= {
    f'{experts}.gate_up_proj': np.concatenate([gate, up], 1),
    f'{experts}.down_proj': down,
  }
  fused = imported(write_model(tmp_path / 'm', config, tensors))
  assert_same_arrays(fused.weights, imported(FIXTURES / 'qwen3_moe').weights)


def test_weights_go_into_their_shards_and_come_back_out(tmp_path):
  folder, mesh = FIXTURES / 'qwen3_next', {'fsdp': 2, 'expert': 2, 'tensor': 2}
  run = imported(folder, devices=8, ICI_MESH_SHAPE=mesh)
  assert {path: w.sharding for path, w in run.weights.items()} == run.program.shardings.weights
  assert_same_arrays(run.weights, imported(folder).weights)
  run.export(tmp_path)
  assert_same_arrays(harness.read_tensors(tmp_path), harness.read_tensors(folder))


def test_a_subclass_and_the_command_line_override_the_config():
  class Mine(HuggingFace):
    HF_MODEL = str(FIXTURES / 'deepseek_v3')
    EXPERTS_PER_TOKEN = 4

    def router(self, layer):
      router = super().router(layer)
      router.weight_scale *= 2
      return router

  stack = job_of(Mine, ROUTE_SCALE=3.0).config.task.model.stack_tpl
  router = stack.stage_tpls[-1].block_tpls[-1].ffn_tpl.router_tpl
  assert (router.num_experts, router.top_k, router.weight_scale) == (12, 4, 6.0)
  assert (router.balance_loss_weight, router.bias_update_rate) == (0, 0)
  with pytest.raises(UserError, match='no knob NUM_EXPERTS'):
    model_of(FIXTURES / 'llama', NUM_EXPERTS=4)


def test_mhc_needs_fresh_weights():
  with pytest.raises(UserError, match='no mHC'):
    model_of(FIXTURES / 'llama', MHC_EXPANSION_RATE=4)
  for fresh, settings in [('llama/config.json', {}), ('llama', {'HF_WEIGHTS': False})]:
    assert model_of(FIXTURES / fresh, MHC_EXPANSION_RATE=4, **settings).expand_tpl.rate == 4


@pytest.mark.parametrize('settings', [{}, {'HF_MODEL': str(FIXTURES / 'gemma4_text')}])
def test_mini_shrinks_the_model_and_draws_its_weights(settings):
  task = job_of('HuggingFace', mini=True, **settings).config.task
  assert task.model.embedding_tpl.vocab_size == 512
  assert task.train.initial_weights is None
