"""Live comparisons with transformers, beyond the committed fixtures. They need torch."""

import json
import random

import numpy as np
import pytest

from paxml_moe.hf import formats
from paxml_moe.inference.sampling import Sampler
from paxml_moe.launcher.main import main
from tests.families import harness
from tests.families.harness import INPUT_IDS, SEGMENT_IDS
from tests.families.make_fixtures import CONFIGS

pytestmark = pytest.mark.slow

_SMOL = 'HuggingFaceTB/SmolLM2-135M-Instruct'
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


@pytest.fixture(scope='module')
def oracle():
  from tests.families import oracle

  return oracle


def assert_match(run, oracle, model, ids=INPUT_IDS, segments=SEGMENT_IDS):
  expected = oracle.logprobs(model, ids, segments)
  np.testing.assert_allclose(run.logprobs(ids, segments), expected, atol=2e-4, rtol=0)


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
def test_defaults_are_those_of_transformers(family, oracle):
  config = oracle.transformers.AutoConfig.for_model(family, use_sliding_window=True).to_dict()
  rope = config.get('rope_parameters', {})
  for name, default in formats.for_model_type(family).defaults.items():
    assert (rope | config).get(name, default) == default, name


@pytest.mark.parametrize(
  'experiment',
  [
    'Quickstart',
    'SmolLM2',
    'Mistral7B',
    'Mixtral8x7B',
    'Llama4Explicit16EZero1',
    'Qwen3Dense8B',
    'Qwen3Moe30B',
    'Qwen3Next80B',
    'Qwen35Dense',
    'Qwen35Moe35B',
    'DeepSeekV2Lite',
    'DeepSeekV3Ring3D',
    'DeepSeekV32Sparse',
    'DeepSeekV4Flash',
    'Gemma4Moe26B',
  ],
)
def test_an_exported_experiment_gives_the_same_in_transformers(experiment, oracle, tmp_path):
  job = harness.job_of(experiment, mini=True)
  exact = {'MOE_TOKEN_DTYPE': None} if hasattr(job.experiment, 'MOE_TOKEN_DTYPE') else {}
  run = harness.Run(experiment, mini=True, ICI_MESH_SHAPE={}, **exact)
  run.export(tmp_path)
  assert_match(run, oracle, oracle.load(tmp_path))
  tokenizer = oracle.transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
  assert tokenizer.encode('né') == [byte + 3 for byte in 'né'.encode()]


@pytest.mark.parametrize('family', ['llama4_text', 'qwen3_5_moe_text', 'gemma4_text'])
def test_the_text_model_of_a_multimodal_one_matches(family, oracle, tmp_path):
  vision = {'hidden_size': 16, 'intermediate_size': 64, 'num_hidden_layers': 1, 'depth': 1}
  vision |= {'num_attention_heads': 2, 'num_key_value_heads': 2, 'num_heads': 2}
  vision |= {'out_hidden_size': 24, 'vision_output_dim': 8, 'position_embedding_size': 8}
  vision |= {'projector_input_dim': 8, 'projector_output_dim': 8}
  config = {
    'model_type': family.removesuffix('_text'),
    'text_config': CONFIGS[family],
    'vision_config': vision,
  }
  model = oracle.random_model(config, auto_class=oracle.transformers.AutoModelForImageTextToText)
  model.save_pretrained(tmp_path)
  assert_match(harness.imported(tmp_path), oracle, model)


def test_smollm2_loads_by_name_and_decodes_as_transformers_does(oracle):
  model, run = oracle.load(_SMOL), harness.imported(_SMOL, TEMPERATURE=0, MAX_DECODE_STEPS=24)
  tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(_SMOL)
  chat = [{'role': 'user', 'content': 'What is the capital of France?'}]
  prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors='pt')
  expected = model.generate(**prompt, do_sample=False, max_new_tokens=24).numpy()
  [sample] = Sampler(run.program)(run.weights, prompt['input_ids'].numpy())
  np.testing.assert_array_equal(sample.input_ids, expected[0])
  assert_match(run, oracle, model, expected, np.ones_like(expected))


def test_smollm2_fine_tunes_on_a_text_file_and_exports(oracle, tmp_path):
  words = random.Random(0).choices(['red', 'green', 'blue'], k=200)
  lines = [f'The ferry to Quillon is painted {word}, and leaves at dawn.' for word in words]
  (tmp_path / 'train.txt').write_text('\n'.join(lines))
  flags = ['--exp=HuggingFace', f'--fdl.HF_MODEL={_SMOL}', f'--job_log_dir={tmp_path}/job']
  flags += [f'--fdl.TRAIN_DATA={tmp_path}/train.txt', '--fdl.NUM_TRAIN_STEPS=4']
  flags += ['--fdl.MAX_SEQ_LEN=64', '--fdl.LEARNING_RATE=1e-4', '--cpu_devices=1']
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
