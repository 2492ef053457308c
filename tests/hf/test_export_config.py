"""An export's config keeps its source's fields, up to date, and has those that engines need."""

import json

import pytest

from paxml_moe.errors import UserError
from paxml_moe.hf.export import Export
from paxml_moe.hf.published import ModelConfig
from paxml_moe.model.blueprint import Blueprint
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, job_of, read_config

_YARN = {'type': 'yarn', 'factor': 4.0, 'original_max_position_embeddings': 16}
_LINEAR = {'rope_type': 'linear', 'factor': 2.0}
_METADATA = {
  'base_model_ep_plan': {'layers.*.mlp.gate': 'router'},
  'early_stopping': True,
  'gradient_checkpointing': True,
  'use_cache': True,
  'use_a_later_feature': False,
}


@pytest.fixture
def exported(tmp_path):
  """The config that is written for a source's config, with these knobs set."""

  def export(config, **knobs):
    (tmp_path / 'source.json').write_text(json.dumps(config))
    job = job_of('HuggingFace', HF_MODEL=str(tmp_path / 'source.json'), TOKENIZER=None, **knobs)
    return Export(job, str(tmp_path / 'out'))._config

  return export


@pytest.mark.parametrize('family', harness.FAMILIES)
def test_no_field_is_lost_when_a_knob_changes_the_model(family, exported):
  source = read_config(FIXTURES / family) | _METADATA
  written = exported(source, NORM_EPSILON=0.125)
  assert source.keys() - written.keys() <= {'dtype'}  # That comes with the tensors.
  epsilon = 'layer_norm_epsilon' if family == 'nemotron_h' else 'rms_norm_eps'
  assert written[epsilon] == 0.125 and written.items() >= _METADATA.items()


@pytest.mark.parametrize(
  ('family', 'source', 'knobs', 'expected'),
  [
    (
      'qwen3_next',
      {'full_attention_interval': 4},
      {'NUM_LAYERS': 6, 'ATTENTION_PATTERN': ['linear', 'linear', 'full']},
      {'full_attention_interval': 3},
    ),
    (
      'qwen3_next',
      {'full_attention_interval': 4},
      {'NUM_LAYERS': 4, 'ATTENTION_PATTERN': ['full', 'linear']},
      {'full_attention_interval': None},
    ),
    (
      'deepseek_v4',
      {'num_hash_layers': 1, 'qk_rope_head_dim': 8, 'compress_rate_csa': 4},
      {'NUM_LAYERS': 3, 'FIRST_SLIDING_LAYERS': 1, 'ATTENTION_PATTERN': ['indexed', 'compressed']}
      | {'INDEXED_RATE': 2, 'COMPRESSED_RATE': 16, 'HASH_LAYERS': [0, 1], 'ROTATED_DIMS': 4},
      {'compress_ratios': [0, 2, 16], 'compress_rate_csa': 2}
      | {'num_hash_layers': 2, 'qk_rope_head_dim': 4},
    ),
    ('deepseek_v4', {'num_hash_layers': 1}, {'HASH_LAYERS': [1]}, {'num_hash_layers': None}),
    (
      'deepseek_v3',
      {'num_local_experts': 8, 'num_mtp_layers': 1},
      {'NUM_EXPERTS': 16, 'ROTATED_DIMS': 6, 'UNROTATED_DIMS': 10},
      {'num_local_experts': 16, 'num_mtp_layers': 0, 'head_dim': 6, 'qk_head_dim': 16},
    ),
    (
      'qwen2',
      {'max_window_layers': 1},
      {'NUM_LAYERS': 4, 'SLIDING_WINDOW': 4, 'ATTENTION_PATTERN': ['full'] * 3 + ['sliding']},
      {'max_window_layers': 3},
    ),
    (
      'llama4_text',
      {'no_rope_layer_interval': 4},
      {'NUM_LAYERS': 6, 'ATTENTION_PATTERN': ['chunked', 'chunked', 'full']},
      {'no_rope_layer_interval': 3},
    ),
    (
      'llama',
      {'rope_scaling': _YARN, 'original_max_position_embeddings': 16},
      {'ROPE_THETA': 7.0, 'ROPE_SCALING': _LINEAR},
      {'rope_scaling': _LINEAR | {'type': 'linear'}, 'original_max_position_embeddings': None}
      | {'rope_parameters': _LINEAR | {'rope_theta': 7.0}},
    ),
    ('minimax_m2', {'use_mtp': True, 'num_mtp_modules': 3}, {}, {'use_mtp': False}),
    (
      'llama',
      {'quantization_config': {'quant_method': 'fp8'}, 'auto_map': {'AutoModel': 'code.Model'}},
      {},
      {'quantization_config': None, 'auto_map': None},
    ),
  ],
)
def test_a_field_follows_the_model_or_is_left_out(family, source, knobs, expected, exported):
  written = exported(read_config(FIXTURES / family) | source, **knobs)
  assert {name: written.get(name) for name in expected} == expected


def test_mrope_sections_stay_while_they_add_up(exported):
  source = read_config(FIXTURES / 'qwen3_5_text') | {'head_dim': 32}
  sections = {'mrope_section': [2, 1, 1], 'mrope_interleaved': True}
  source['rope_parameters'] |= sections | {'partial_rotary_factor': 0.25}
  assert exported(source, ROPE_THETA=7.0)['rope_parameters'].items() >= sections.items()
  assert 'mrope_section' not in exported(source, ROPE_SHARE=0.5)['rope_parameters']


# vLLM 0.36.0 or SGLang 1.0.1 reads each of these with no default, or with one that is wrong here.
@pytest.mark.parametrize(
  ('family', 'fields', 'of_rope_scaling'),
  [
    ('minimax_m2', {'scoring_func': 'sigmoid', 'use_routing_bias': True, 'use_qk_norm': True}, {}),
    ('gpt_oss', {}, {'beta_fast': 32, 'beta_slow': 1}),
    ('qwen3_next', {'full_attention_interval': 4}, {}),
    (
      'deepseek_v4',
      {'compress_ratios': [0, 0, 4, 128], 'num_hash_layers': 3, 'qk_rope_head_dim': 64}
      | {'num_key_value_heads': 1, 'topk_method': 'noaux_tc'},
      {'factor': 16, 'original_max_position_embeddings': 65536},
    ),
  ],
)
def test_a_model_trained_from_scratch_has_the_fields_that_engines_read(
  family, fields, of_rope_scaling, tmp_path
):
  written = Export(job_of(harness.EXPERIMENTS[family], NUM_LAYERS=4), str(tmp_path))._config
  assert written.items() >= fields.items()
  assert (written['rope_scaling'] or {}).items() >= of_rope_scaling.items()


def test_qwen38_is_built_with_its_published_size(tmp_path):
  config = _METADATA | {
    'model_type': 'qwen3_5_moe_text',
    'output_gate_type': 'swish',
    'distributed_config': None,
    'hidden_size': 8192,
    'num_hidden_layers': 92,
    'num_attention_heads': 64,
    'num_key_value_heads': 4,
    'linear_num_value_heads': 128,
    'num_experts': 512,
    'num_experts_per_tok': 10,
    'moe_intermediate_size': 2048,
    'shared_expert_intermediate_size': 2048,
  }
  (tmp_path / 'config.json').write_text(json.dumps(config))
  model = job_of('HuggingFace', HF_MODEL=str(tmp_path / 'config.json')).task.model
  assert Blueprint.of(model, seq_len=64).parameters == 2_419_804_697_984
  with pytest.raises(UserError, match="output_gate_type='sigmoid' is not implemented"):
    ModelConfig(config | {'output_gate_type': 'sigmoid'})


@pytest.mark.slow
def test_every_setting_that_transformers_has_for_all_models_is_accepted(oracle):
  library = oracle.transformers
  names = library.GenerationConfig._get_default_generation_params().keys()
  names |= {name for name in dir(library.PreTrainedConfig) if name.endswith('_plan')}
  config = read_config(FIXTURES / 'llama')
  assert ModelConfig(config | dict.fromkeys(names, 2)).knobs == ModelConfig(config).knobs
