"""A refused `model_type` is told the family that is most like it."""

import json

import pytest

from paxml_moe.errors import UserError
from paxml_moe.hf.published import ModelConfig
from tests.experiments.harness import FIXTURES, read_config
from tests.manual.pages import ROOT


def refusal(config):
  with pytest.raises(UserError) as caught:
    ModelConfig(config)
  return str(caught.value)


@pytest.mark.parametrize(
  ('fields_of', 'model_type'),
  [
    ('deepseek_v32', 'llama5'),
    ('qwen3_next', 'qwen3_moe2'),
    ('mixtral', 'mistral2'),
    ('llama', 'deepseek_v5'),
    ('glm_moe_dsa', 'glm4_moe_lite2'),
    ('gpt_oss', 'mystery'),
    ('gemma4_text', 'mystery'),
  ],
)
def test_the_fields_outweigh_a_misleading_name(fields_of, model_type):
  message = refusal(read_config(FIXTURES / fields_of) | {'model_type': model_type})
  assert f'Unknown model_type {model_type!r}' in message
  assert f'(model_type {fields_of}), which knows all' in message


@pytest.mark.parametrize(
  ('name', 'nearest'), [('kimi_k3', 'kimi_k2'), ('deepseek3', 'deepseek_v3')]
)
def test_the_name_decides_between_families_with_the_same_fields(name, nearest):
  config = read_config(FIXTURES / 'deepseek_v3') | {'model_type': name}
  assert f'(model_type {nearest})' in refusal(config)


def test_it_lists_the_fields_that_the_nearest_family_lacks():
  new = {'model_type': 'deepseek_v2_new', 'twist': 2, 'unused': 0, 'bos_token_id': 5}
  assert 'fields, but not twist. ' in refusal(read_config(FIXTURES / 'deepseek_v2') | new)


def test_a_multimodal_config_is_judged_by_its_text_model():
  config = {'model_type': 'seer', 'text_config': read_config(FIXTURES / 'qwen3'), 'patch_size': 14}
  assert "(model_type qwen3), which knows all its text_config's fields" in refusal(config)


def test_a_text_model_of_a_known_type_is_its_own_nearest_family():
  text = read_config(FIXTURES / 'qwen3_moe') | {'model_type': 'llama'}
  assert '(model_type llama)' in refusal({'model_type': 'seer', 'text_config': text})


@pytest.mark.slow
@pytest.mark.parametrize(
  ('model_type', 'nearest'),
  [
    ('qwen3_vl', 'qwen3'),
    ('qwen3_vl_moe', 'qwen3_moe'),
    ('glm4v_moe', 'glm4_moe'),
    ('solar_open', 'glm4_moe'),
    ('phimoe', 'mixtral'),
    ('gemma3_text', 'gemma4_text'),
    ('bamba', 'nemotron_h'),
    ('olmo_hybrid', 'qwen3_5_text'),
  ],
)
def test_transformers_other_models_are_told_of_their_kin(model_type, nearest):
  transformers = pytest.importorskip('transformers')
  config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
  assert f'(model_type {nearest})' in refusal(config)


@pytest.mark.parametrize(
  ('config', 'expected'),
  [
    ({'model_type': 'Mixtral'}, '(model_type mixtral), by name alone'),
    ({}, 'There is no model_type. docs/'),
    ({'kv_lora_rank': 8, 'index_topk_freq': 4}, 'The nearest family is GlmMoeDsa'),
    ({'model_type': [1], 'text_config': 3}, 'Unknown model_type [1].'),
  ],
)
def test_a_config_with_little_to_go_on_still_gets_the_page(config, expected):
  message = refusal(config)
  assert expected in message and 'docs/families.md' in message and '"Adding a family"' in message
  assert '\n## Adding a family\n' in (ROOT / 'docs/families.md').read_text()
