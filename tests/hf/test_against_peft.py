"""Adapters go to PEFT and come from it, for every family."""

import numpy as np
import pytest

from paxml_moe.hf.export import Export
from tests.experiments import harness
from tests.experiments.comparisons import assert_match
from tests.experiments.harness import INPUT_IDS, SEGMENT_IDS
from tests.experiments.make_fixtures import config_of, multimodal_model, name_the_family
from tests.layers.adapters import with_random_adapters

pytestmark = pytest.mark.slow
# A family for each way of naming and calling a router.
ROUTED = [
  'mixtral',
  'granitemoe',
  'minimax_m2',
  'gpt_oss',
  'llama4_text',
  'gemma4_text',
  'deepseek_v4',
]


def base_model(family, oracle, folder):
  model = oracle.random_model(config_of(family))
  model.save_pretrained(folder)
  name_the_family(folder, family)
  return model


def export_adapter(run, folder, weights=None):
  Export(run.job, str(folder)).write_adapter(run.program.blueprint, weights or run.weights)
  return folder


@pytest.mark.parametrize('family', harness.FAMILIES)
def test_peft_gives_our_scores_from_our_adapter(family, oracle, tmp_path):
  import peft

  model = base_model(family, oracle, tmp_path / 'base')
  before = oracle.logprobs(model, INPUT_IDS, SEGMENT_IDS)
  run = with_random_adapters(harness.imported(tmp_path / 'base', LORA_RANK=3, LORA_ALPHA=5))
  assert np.abs(run.logprobs() - before).max() > 0.1
  adapted = peft.PeftModel.from_pretrained(model, export_adapter(run, tmp_path / 'adapter'))
  assert_match(run, oracle, adapted)
  run.export(tmp_path / 'merged', trained=True)
  assert_match(run, oracle, oracle.load(tmp_path / 'merged'))


@pytest.mark.parametrize(
  ('family', 'modules', 'parameters', 'options'),
  [
    ('llama', ['q_proj', 'v_proj'], [], {'use_rslora': True}),
    ('mixtral', ['o_proj'], ['gate_up_proj', 'down_proj'], {}),
    ('qwen3_moe', ['k_proj'], ['gate_up_proj'], {'alpha_pattern': {'k_proj': 2}}),
    ('gpt_oss', ['q_proj'], ['down_proj'], {}),
    ('llama4_text', ['q_proj'], ['gate_up_proj', 'down_proj'], {}),
    ('deepseek_v3', ['kv_b_proj', 'kv_a_proj_with_mqa'], ['down_proj'], {}),
    ('qwen3_next', ['in_proj_qkvz', 'q_proj'], [], {'rank_pattern': {'q_proj': 2}}),
  ],
)
def test_we_give_pefts_scores_from_its_adapter(
  family,
  modules,
  parameters,
  options,
  oracle,
  tmp_path,
):
  import peft

  model = base_model(family, oracle, tmp_path / 'base')
  targets = {'target_modules': modules, 'target_parameters': [f'experts.{p}' for p in parameters]}
  config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **targets, **options)
  adapted = peft.get_peft_model(model, config).eval()
  adapted.save_pretrained(tmp_path / 'adapter')
  assert_match(
    harness.imported(tmp_path / 'base', LORA_FROM=f'{tmp_path}/adapter'), oracle, adapted
  )


def test_the_adapters_gradients_are_pefts(oracle, tmp_path):
  import peft

  model = base_model('qwen3_moe', oracle, tmp_path / 'base')
  run = with_random_adapters(harness.imported(tmp_path / 'base', LORA_RANK=3))
  adapted = peft.PeftModel.from_pretrained(
    model, export_adapter(run, tmp_path / 'adapter'), is_trainable=True
  )
  oracle.loss(adapted, INPUT_IDS, SEGMENT_IDS).backward()
  ours = harness.read_tensors(export_adapter(run, tmp_path / 'gradients', run.gradients()[0]))
  theirs = {
    name.replace('.default', ''): one.grad.numpy()
    for name, one in adapted.named_parameters()
    if one.requires_grad
  }
  assert ours.keys() == theirs.keys() and any('experts' in name for name in ours)
  for name, gradient in theirs.items():
    assert np.linalg.norm(ours[name] - gradient) < 1e-4 * np.linalg.norm(gradient), name


def loaded_in_peft(model, folder):
  """Fails if PEFT has to make up a tensor of the adapter, or leaves one out."""
  import peft

  adapted = peft.PeftModel.from_pretrained(model, folder)
  report = adapted.load_adapter(folder, 'default')
  assert not report.missing_keys and not report.unexpected_keys
  return adapted.eval()


@pytest.mark.parametrize(
  ('family', 'settings'),
  [
    *((family, {'LORA_TARGETS': ['router', 'experts']}) for family in ROUTED),
    ('mixtral', {'LORA_TARGETS': ['w3', 'k_proj'], 'LORA_TOKENS': [3, 5]}),
    ('qwen3_moe', {'LORA_TARGETS': ['experts.down_proj', 'embeddings', 'input_layernorm']}),
    ('mixtral', {'LORA_TARGETS': ['q_proj', 'lm_head'], 'LORA_TOKENS': [3, 5]}),
    ('granitemoe', {'LORA_TOKENS': [3, 5]}),
    ('granitemoe', {'LORA_TARGETS': ['attention', 'embeddings']}),
    ('gemma4_text', {'LORA_TOKENS': [3, 5]}),
  ],
)
def test_peft_loads_routers_tables_and_single_projections(family, settings, oracle, tmp_path):
  model = base_model(family, oracle, tmp_path / 'base')
  run = with_random_adapters(harness.imported(tmp_path / 'base', LORA_RANK=3, **settings))
  folder = export_adapter(run, tmp_path / 'adapter')
  assert_match(run, oracle, loaded_in_peft(model, folder))
  assert_match(harness.imported(tmp_path / 'base', LORA_FROM=str(folder)), oracle, model)


def test_peft_loads_added_tokens_into_a_resized_model(oracle, tmp_path):
  model = base_model('mixtral', oracle, tmp_path / 'base')
  size = model.config.vocab_size + 2
  run = harness.imported(tmp_path / 'base', LORA_RANK=3, VOCAB_SIZE=size, ADDED_TOKENS=2)
  folder = export_adapter(with_random_adapters(run), tmp_path / 'adapter')
  model.resize_token_embeddings(size)
  assert_match(
    run, oracle, loaded_in_peft(model, folder), np.where(INPUT_IDS == 3, size - 1, INPUT_IDS)
  )


@pytest.mark.parametrize(
  ('family', 'options', 'settings'),
  [
    ('qwen3_moe', {'target_modules': 'all-linear'}, {}),
    ('mixtral', {'target_modules': 'all-linear'}, {}),
    ('qwen3_next', {'target_modules': 'all-linear'}, {}),
    ('deepseek_v3', {'modules_to_save': ['embed_tokens', 'lm_head', 'norm', 'mlp.gate']}, {}),
    ('mixtral', {'target_modules': ['o_proj', 'embed_tokens', 'lm_head']}, {}),
    ('mixtral', {'trainable_token_indices': {'embed_tokens': [4, 3], 'lm_head': [5]}}, {}),
    ('mixtral', {'target_parameters': ['gate.weight'], 'alpha_pattern': {'gate.weight': 20}}, {}),
    ('granitemoe', {'trainable_token_indices': [4, 3]}, {}),
    ('granitemoe', {'modules_to_save': ['embed_tokens', 'lm_head']}, {'TIE_EMBEDDINGS': False}),
    ('granitemoe', {'modules_to_save': ['embed_tokens'], 'ensure_weight_tying': True}, {}),
  ],
)
def test_we_load_all_that_peft_trains(family, options, settings, oracle, tmp_path):
  model = base_model(family, oracle, tmp_path / 'base')
  adapted = trained_in_peft(model, tmp_path / 'adapter', **{'target_modules': ['o_proj']} | options)
  run = harness.imported(tmp_path / 'base', LORA_FROM=f'{tmp_path}/adapter', **settings)
  assert_match(run, oracle, adapted)


def trained_in_peft(model, folder, **options):
  import peft
  import torch

  torch.manual_seed(0)
  adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, **options)).eval()
  for parameter in adapted.parameters():
    if parameter.requires_grad:
      parameter.data += 0.1 * torch.randn_like(parameter)
  adapted.save_pretrained(folder)
  return adapted


@pytest.mark.parametrize('family', ['qwen3_5_moe_text', 'gemma4_text', 'llama4_text'])
def test_a_multimodal_models_adapters_go_both_ways(family, oracle, tmp_path):
  def fresh():
    return multimodal_model(family, oracle)

  fresh().save_pretrained(tmp_path / 'base')
  targets = r'.*language_model.*\.(q_proj|o_proj)'
  theirs = trained_in_peft(fresh(), tmp_path / 'theirs', target_modules=targets)
  run = harness.imported(tmp_path / 'base', LORA_FROM=f'{tmp_path}/theirs', LORA_TOKENS=[3])
  assert_match(run, oracle, theirs)
  folder = export_adapter(with_random_adapters(run), tmp_path / 'ours')
  assert_match(run, oracle, loaded_in_peft(fresh(), folder))
