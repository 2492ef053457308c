"""Live comparisons with transformers, beyond the committed fixtures. They need torch."""

import json
import random

import numpy as np
import pytest

from paxml_moe.hf import formats
from paxml_moe.hf.published import ModelConfig
from paxml_moe.inference.sampling import Sampler
from paxml_moe.inference.scoring import Scorer
from paxml_moe.launcher.main import main
from tests.experiments import harness
from tests.experiments.comparisons import assert_gradients_match, assert_match, export_gradients
from tests.experiments.harness import INPUT_IDS, SEGMENT_IDS
from tests.experiments.make_fixtures import CONFIGS, config_of, multimodal_model, name_the_family

pytestmark = pytest.mark.slow

_SMOL = 'HuggingFaceTB/SmolLM2-135M-Instruct'
_GRANITE = 'ibm-granite/granite-3.1-1b-a400m-instruct'
_YARN = {'type': 'yarn', 'factor': 3.0}
_LEFT_OUT = object()
_PLAIN = dict.fromkeys(
  ['rms_norm_eps', 'rope_theta', 'rope_scaling', 'max_position_embeddings', 'attention_bias'],
  _LEFT_OUT,
)

# Changes to the fixtures' configs.
_VARIANTS = [
  (
    'llama',
    _PLAIN | {'head_dim': _LEFT_OUT, 'num_key_value_heads': None, 'hidden_act': 'gelu_new'},
  ),
  (
    'llama',
    {
      'rope_scaling': _YARN | {'truncate': False, 'beta_fast': 4, 'attention_factor': 1.3},
      'original_max_position_embeddings': 24,
      'hidden_act': 'relu2',
    },
  ),
  ('mistral', {'sliding_window': None, 'rope_scaling': _YARN, 'tie_word_embeddings': True}),
  ('mixtral', _PLAIN | {'sliding_window': 6, 'num_experts_per_tok': 1}),
  (
    'llama4_text',
    {
      'num_hidden_layers': 3,
      'moe_layers': [0, 1],
      'no_rope_layers': [0, 1, 1],
      'layer_types': ['chunked_attention', 'full_attention', 'chunked_attention'],
      'use_qk_norm': False,
      'attention_bias': True,
      'rope_scaling': _YARN,
    },
  ),
  ('llama4_text', _PLAIN | {'attention_chunk_size': None, 'attn_temperature_tuning': False}),
  (
    'qwen3',
    _PLAIN | {'layer_types': ['sliding_attention', 'full_attention'], 'head_dim': _LEFT_OUT},
  ),
  (
    'qwen3_moe',
    _PLAIN
    | {'head_dim': _LEFT_OUT, 'norm_topk_prob': True, 'use_sliding_window': True}
    | {'sliding_window': 4, 'decoder_sparse_step': 2, 'mlp_only_layers': None},
  ),
  (
    'qwen3_next',
    {'layer_types': _LEFT_OUT, 'full_attention_interval': 2, 'partial_rotary_factor': _LEFT_OUT}
    | {'norm_topk_prob': False, 'hidden_act': 'gelu', 'rope_scaling': _YARN},
  ),
  (
    'qwen3_5_text',
    {'layer_types': ['full_attention', 'linear_attention'], 'tie_word_embeddings': True}
    | {'linear_num_value_heads': 2, 'linear_conv_kernel_dim': 1, 'partial_rotary_factor': 1.0},
  ),
  ('deepseek_v2', _PLAIN | {'q_lora_rank': 22, 'topk_method': 'greedy', 'norm_topk_prob': True}),
  (
    'deepseek_v3',
    {'rope_interleave': False, 'norm_topk_prob': False, 'q_lora_rank': None, 'n_shared_experts': 2}
    | {'first_k_dense_replace': 0, 'rope_scaling': _YARN | {'mscale_all_dim': 0.7}},
  ),
  (
    'deepseek_v32',
    {'num_hidden_layers': 3, 'mlp_layer_types': ['sparse', 'dense', 'sparse'], 'index_topk': 9}
    | {'norm_topk_prob': False, 'rope_scaling': _YARN | {'mscale_all_dim': 0.7}},
  ),
  (
    'deepseek_v4',
    {'compress_ratios': _LEFT_OUT, 'compress_rates': _LEFT_OUT, 'compress_rate_hca': 50}
    | {'num_hidden_layers': 4, 'num_hash_layers': _LEFT_OUT, 'qk_rope_head_dim': _LEFT_OUT}
    | {'rope_scaling': _YARN, 'scoring_func': 'sigmoid', 'o_groups': 4},
  ),
  (
    'deepseek_v4',
    {
      'num_hidden_layers': 2,
      'layer_types': ['compressed_sparse_attention', 'sliding_attention'],
      'mlp_layer_types': ['moe', 'hash_moe'],
      'tie_word_embeddings': True,
      'partial_rotary_factor': 0.75,
      'rope_scaling': _LEFT_OUT,
      'rope_parameters': {
        'main': {'rope_type': 'linear', 'factor': 2.0, 'rope_theta': 50.0},
        'compress': {'rope_type': 'yarn', 'factor': 3.0, 'rope_theta': 70.0},
      },
    },
  ),
  ('granitemoe', _PLAIN | {'tie_word_embeddings': False, 'logits_scaling': _LEFT_OUT}),
  (
    'gpt_oss',
    {'rope_scaling': _LEFT_OUT, 'max_position_embeddings': _LEFT_OUT, 'attention_bias': False}
    | {'layer_types': ['full_attention', 'sliding_attention'], 'swiglu_limit': _LEFT_OUT},
  ),
  ('glm4_moe', _PLAIN | {'use_qk_norm': False, 'partial_rotary_factor': 0.25, 'n_group': 2}),
  (
    'nemotron_h',
    {'hybrid_override_pattern': 'MEM*E', 'num_hidden_layers': _LEFT_OUT, 'moe_latent_size': None}
    | dict.fromkeys(['time_step_limit', 'use_bias', 'mlp_bias', 'layer_norm_epsilon'], _LEFT_OUT)
    | {'n_group': 1, 'topk_group': 1},
  ),
  (
    'nemotron_h',
    {'hybrid_override_pattern': _LEFT_OUT, 'layers_block_type': ['moe', 'mamba', 'mlp', 'mamba']}
    | {'mamba_n_groups': 6, 'use_conv_bias': False, 'time_step_limit': [0.5, float('inf')]}
    | {'mlp_hidden_act': 'gelu', 'mamba_hidden_act': 'relu', 'norm_topk_prob': False},
  ),
  (
    'kimi_linear',
    {'linear_attn_config': _LEFT_OUT, 'linear_num_heads': 2, 'linear_head_dim': 6}
    | {'num_hidden_layers': 5, 'q_lora_rank': 22, 'moe_renormalize': False, 'hidden_act': 'gelu'}
    | {'mlp_layer_types': ['sparse', 'dense', 'dense', 'dense', 'sparse']},
  ),
  (
    'glm4_moe_lite',
    _PLAIN
    | {'num_hidden_layers': 3, 'mlp_layer_types': ['sparse', 'dense', 'sparse']}
    | {'rope_interleave': False, 'q_lora_rank': None},
  ),
  ('glm4_moe_lite', {'num_hidden_layers': 3, 'first_k_dense_replace': 2}),
  (
    'glm_moe_dsa',
    _PLAIN
    | {'index_topk_pattern': None, 'index_topk_freq': 2, 'index_skip_topk_offset': 2}
    | {'num_hidden_layers': 6, 'first_k_dense_replace': 2, 'head_dim': 10},
  ),
  ('glm_moe_dsa', {'index_topk_pattern': _LEFT_OUT, 'num_hidden_layers': 2}),
  (
    'qwen4_moe_text',
    _PLAIN
    | {'layer_types': _LEFT_OUT, 'full_attention_interval': 3, 'num_hidden_layers': 3}
    | {'ple_layer_ids': [2, 1], 'ngram_vocab_size_base': 11, 'heads_per_ngram': 3}
    | {'eos_token_id': [33, 5], 'split_ngram_parts': 100, 'indexer_compress_ratio': 1},
  ),
  (
    'qwen4_exp_text',
    {'partial_rotary_factor': _LEFT_OUT, 'indexer_head_dim': 16, 'rope_scaling': _YARN}
    | {'tie_word_embeddings': True, 'ngram_size': 2, 'ple_conv_kernel_size': 1, 'hc_count': 2},
  ),
  ('qwen2', _PLAIN | {'head_dim': _LEFT_OUT, 'use_sliding_window': False}),
  ('qwen2_moe', {'qkv_bias': False, 'norm_topk_prob': True, 'decoder_sparse_step': 1}),
  ('olmoe', {'clip_qkv': None, 'norm_topk_prob': True, 'attention_bias': True}),
  ('minimax_m2', {'partial_rotary_factor': _LEFT_OUT, 'rotary_dim': 4}),
  ('gemma4_text', {'enable_moe_block': False, 'attention_k_eq_v': False, 'attention_bias': True}),
  (
    'gemma4_text',
    {
      'num_hidden_layers': 3,
      'layer_types': ['full_attention', 'sliding_attention', 'sliding_attention'],
      'tie_word_embeddings': False,
      'final_logit_softcapping': None,
      'rope_parameters': {
        'sliding_attention': {'rope_type': 'linear', 'factor': 2.0, 'rope_theta': 50.0},
        'full_attention': {'rope_type': 'proportional', 'factor': 2.0, 'rope_theta': 70.0}
        | {'partial_rotary_factor': 0.6},
      },
    },
  ),
]


@pytest.mark.parametrize(('family', 'changes'), _VARIANTS)
def test_other_configs_match_in_both_spellings_and_both_ways(family, changes, oracle, tmp_path):
  config = {'model_type': family, **CONFIGS[family], **changes}
  config = {name: value for name, value in config.items() if value is not _LEFT_OUT}
  model, folder = oracle.random_model(config), tmp_path / 'model'
  model.save_pretrained(folder, save_original_format=len(changes) % 2 == 0)
  as_saved = harness.job_of('HuggingFace', HF_MODEL=str(folder)).config.task.model
  (folder / 'config.json').write_text(json.dumps(config))
  run = harness.imported(folder)
  assert run.job.config.task.model == as_saved
  assert_match(run, oracle, model)
  run.export(tmp_path / 'out', trained=True)
  np.testing.assert_allclose(
    *(
      oracle.logprobs(each, INPUT_IDS, SEGMENT_IDS)
      for each in (oracle.load(tmp_path / 'out'), model)
    ),
    atol=1e-5,
  )


@pytest.mark.parametrize('family', harness.FAMILIES)
def test_each_weights_gradient_matches(family, oracle, tmp_path):
  model = oracle.random_model(config_of(family))
  model.save_pretrained(tmp_path / 'model')
  name_the_family(tmp_path / 'model', family)
  run = harness.imported(tmp_path / 'model')
  assert_match(run, oracle, model)
  export_gradients(run, tmp_path / 'gradients')
  oracle.loss(model, INPUT_IDS, SEGMENT_IDS).backward()
  assert_gradients_match(oracle.load(tmp_path / 'gradients'), model)


@pytest.mark.parametrize(
  ('family', 'depths'),
  [
    *[('deepseek_v3', 2), ('glm4_moe', 1), ('qwen3_5_text', 1), ('qwen3_5_moe_text', 1)],
    *[('glm4_moe_lite', 1), ('glm_moe_dsa', 1)],
  ],
)
def test_multi_token_prediction_matches_in_losses_and_gradients(family, depths, oracle, tmp_path):
  run = harness.imported(harness.FIXTURES / family, MTP_DEPTH=depths, MTP_LOSS_WEIGHT=0.3)
  random = np.random.default_rng(0)
  for path in (path for path in run.weights if path.startswith('mtp_')):  # No gain stays at 1.
    run.weights[path] += 0.2 * random.standard_normal(run.weights[path].shape, np.float32)
  run.export(tmp_path / 'model', trained=True)
  stats = export_gradients(run, tmp_path / 'gradients')

  model, predictor = oracle.load_with_predictor(tmp_path / 'model', depths)
  expected = oracle.prediction_losses(model, predictor, INPUT_IDS, SEGMENT_IDS)
  got = [loss.compute() for loss in stats.mtp_losses.values()]
  np.testing.assert_allclose(got, [loss.item() for loss in expected], rtol=1e-5)
  (oracle.loss(model, INPUT_IDS, SEGMENT_IDS) + 0.3 * sum(expected) / depths).backward()
  ours = oracle.load_with_predictor(tmp_path / 'gradients', depths)
  assert_gradients_match(ours[0], model)
  assert_gradients_match(ours[1].layers, predictor.layers)


# Fields that transformers' config reads and does not keep under that name, or never reads.
_NOT_IN_TRANSFORMERS = {
  'deepseek_v32': ['rope_interleave', 'num_nextn_predict_layers'],
  'deepseek_v4': ['num_hash_layers'],
  'gemma4_text': ['global_head_dim', 'hidden_act', 'rope_theta'],
  'kimi_linear': [
    *('first_k_dense_replace', 'max_position_embeddings', 'n_group', 'n_shared_experts'),
    *('norm_topk_prob', 'num_experts_per_tok', 'num_local_experts'),
  ],
  'glm4_moe_lite': ['first_k_dense_replace', 'num_nextn_predict_layers'],
  'glm_moe_dsa': ['rope_interleave', 'num_nextn_predict_layers'],
  'qwen3_moe': ['num_experts'],
  'qwen3_next': ['full_attention_interval'],
  'qwen3_5_text': ['full_attention_interval'],
  'qwen3_5_moe_text': ['full_attention_interval'],
  'qwen4_exp_text': ['full_attention_interval'],
  'qwen4_moe_text': ['full_attention_interval'],
}


@pytest.mark.parametrize('family', harness.FAMILIES)
def test_defaults_are_those_of_transformers(family, oracle):
  model_type = config_of(family)['model_type']
  config = oracle.transformers.AutoConfig.for_model(model_type, use_sliding_window=True).to_dict()
  theirs, ours = config.get('rope_parameters', {}) | config, formats.for_model_type(family).defaults
  assert ours.keys() - theirs.keys() == set(_NOT_IN_TRANSFORMERS.get(family, ()))
  for name in ours.keys() & theirs.keys():
    is_part = type(ours[name]) is dict and ours[name].items() <= theirs[name].items()
    assert is_part or ours[name] == theirs[name], name


@pytest.mark.parametrize(
  'family', ['kimi_linear', 'nemotron_h', 'glm4_moe_lite', 'glm_moe_dsa', 'qwen4_moe_text']
)
def test_an_empty_config_is_transformers_default_model(family, oracle):
  """That covers the defaults that have other names, and those that depend on other fields."""
  theirs = json.loads(oracle.transformers.AutoConfig.for_model(family).to_json_string())
  empty, full = ModelConfig({'model_type': family}), ModelConfig(theirs).knobs
  assert {knob: getattr(empty.format.family, knob) for knob in full} | empty.knobs == full


@pytest.mark.parametrize('experiment', ['Quickstart', *harness.EXPERIMENTS.values()])
def test_an_exported_experiment_gives_the_same_in_transformers(experiment, oracle, tmp_path):
  job = harness.job_of(experiment, mini=True)
  exact = {'MOE_TOKEN_DTYPE': None} if hasattr(job.experiment, 'MOE_TOKEN_DTYPE') else {}
  run = harness.Run(experiment, mini=True, ICI_MESH_SHAPE={}, **exact)
  run.export(tmp_path)
  assert_match(run, oracle, oracle.load(tmp_path))
  tokenizer = oracle.transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
  assert tokenizer.encode('né') == [byte + 3 for byte in 'né'.encode()]


@pytest.mark.parametrize(
  'family', ['llama4_text', 'qwen3_5_moe_text', 'gemma4_text', 'qwen4_exp_text', 'qwen4_moe_text']
)
def test_the_text_model_of_a_multimodal_one_matches(family, oracle, tmp_path):
  model = multimodal_model(family, oracle)
  model.save_pretrained(tmp_path)
  assert_match(harness.imported(tmp_path), oracle, model)


@pytest.mark.parametrize(('name', 'tolerance'), [(_SMOL, 2e-4), (_GRANITE, 1e-3)])
def test_a_published_model_gives_the_same_scores_routes_and_reply(name, tolerance, oracle):
  model, tokenizer = oracle.load(name), oracle.transformers.AutoTokenizer.from_pretrained(name)
  chat = [{'role': 'user', 'content': 'Why is the sky blue? Answer in two sentences.'}]
  prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors='pt')
  ids = model.generate(**prompt, do_sample=False, max_new_tokens=32).numpy()
  routers = [module for module in model.modules() if type(module).__name__.endswith('Router')]
  routes = []
  for router in routers:
    router.register_forward_hook(lambda _, x, y: routes.append(next(filter(oracle.are_ids, y))))
  expected = oracle.logprobs(model, ids, np.ones_like(ids))
  del model, routers

  run = harness.imported(name, TEMPERATURE=0, MAX_DECODE_STEPS=32, GLOBAL_BATCH_SIZE=1)
  [sample] = Sampler(run.program)(run.weights, prompt['input_ids'].numpy())
  np.testing.assert_array_equal(sample.input_ids, ids[0])
  scores = Scorer(run.program)(run.weights, ids, np.ones_like(ids))
  print(tokenizer.decode(ids[0]), f'{np.abs(scores.logprobs - expected).max():.1e}', ids.shape)
  np.testing.assert_allclose(scores.logprobs, expected, atol=tolerance, rtol=0)
  if name == _GRANITE:
    np.testing.assert_array_equal(np.sort(scores.routed_experts[0]), np.sort(np.stack(routes, 1)))


def test_smollm2_fine_tunes_on_a_text_file_and_exports(oracle, tmp_path):
  words = random.Random(0).choices(['red', 'green', 'blue'], k=200)
  lines = [f'The ferry to Quillon is painted {word}, and leaves at dawn.' for word in words]
  (tmp_path / 'train.txt').write_text('\n'.join(lines))
  flags = ['--exp=HuggingFace', f'--fdl.HF_MODEL={_SMOL}', f'--job_log_dir={tmp_path}/job']
  flags += [f'--fdl.TRAIN_DATA={tmp_path}/train.txt', '--fdl.NUM_TRAIN_STEPS=4']
  flags += ['--fdl.MAX_SEQ_LEN=64', '--fdl.LEARNING_RATE=1e-4', '--cpu_devices=1']
  flags += ['--fdl.TEXT_UNIT=line']
  assert main([*flags, '--noenable_summary_writer']) == 0
  assert main([*flags, '--mode=export', f'--output={tmp_path}/out']) == 0

  metrics = (tmp_path / 'job/metrics.jsonl').read_text().splitlines()
  first, *_, last = (json.loads(line)['loss'] for line in metrics)
  assert last < first / 2
  tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(tmp_path / 'out')
  assert tokenizer.chat_template
  ids = np.array([tokenizer.encode(lines[0])])
  np.savez(tmp_path / 'in.npz', input_ids=ids)
  files = [f'--input={tmp_path}/in.npz', f'--output={tmp_path}/scores.npz']
  assert main([*flags, '--mode=score', *files]) == 0
  expected = oracle.logprobs(oracle.load(tmp_path / 'out'), ids, np.ones_like(ids))
  np.testing.assert_allclose(np.load(tmp_path / 'scores.npz')['logprobs'], expected, atol=2e-4)
