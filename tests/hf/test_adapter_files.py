"""Adapter files, made and read by plain formulas that follow PEFT's, vLLM's and SGLang's rules."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

from paxml_moe.errors import UserError
from paxml_moe.hf.export import Export
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, imported
from tests.layers.adapters import with_random_adapters

PREFIX, RANK, SCALE = 'base_model.model.', 2, 3.0
RANDOM = np.random.default_rng(0)


def draw(*shape):
  return 0.1 * RANDOM.standard_normal(shape, np.float32)


def write_adapter(folder, tensors, **config):
  folder.mkdir()
  named = {PREFIX + name: np.ascontiguousarray(array) for name, array in tensors.items()}
  safetensors.numpy.save_file(named, folder / 'adapter_model.safetensors')
  config = {'peft_type': 'LORA', 'r': RANK, 'lora_alpha': SCALE * RANK} | config
  (folder / 'adapter_config.json').write_text(json.dumps(config))
  return str(folder)


def changes_by(run, base, folder):
  """What merging the run's adapters adds to each of the base's tensors."""
  run.export(folder, trained=True)
  merged = harness.read_tensors(folder)
  return {
    name: merged[name] - one.astype(np.float32) for name, one in harness.read_tensors(base).items()
  }


def assert_changes(got, expected):
  assert expected and expected.keys() <= got.keys()
  for name, change in got.items():
    np.testing.assert_allclose(change, expected.get(name, 0 * change), atol=2e-6, err_msg=name)


def pairs_for(base, pattern, rename=str):
  """Random factors for the base's matrices that match, and the changes that they make."""
  tensors, changes = {}, {}
  for name, matrix in harness.read_tensors(base).items():
    if re.search(pattern, name) and matrix.ndim == 2:
      a, b, module = draw(RANK, matrix.shape[1]), draw(len(matrix), RANK), rename(name[:-7])
      tensors |= {f'{module}.lora_A.weight': a, f'{module}.lora_B.weight': b}
      changes[name] = SCALE * b @ a
  return tensors, changes


@pytest.mark.parametrize(
  ('family', 'pattern', 'prefix', 'rank'),
  [
    ('mixtral', r'\.w[123]\.|\.gate\.', 'model.', 2 * RANK),
    ('qwen2_moe', r'layers', 'model.language_model.', 2 * RANK),
    ('qwen3_moe', r'experts\.[12]\.up_proj', 'language_model.model.', RANK),
  ],
)
def test_an_a_and_a_b_for_each_matrix_load_under_any_prefix(
  family, pattern, prefix, rank, tmp_path
):
  base = FIXTURES / family
  tensors, expected = pairs_for(base, pattern, lambda name: name.replace('model.', prefix, 1))
  tensors['model.visual.blocks.0.attn.qkv.lora_A.weight'] = draw(RANK, 4)
  run = imported(base, LORA_FROM=write_adapter(tmp_path / 'adapter', tensors))
  assert_changes(changes_by(run, base, tmp_path / 'merged'), expected)
  lora = next(iter(run.program.blueprint.adapters.values()))
  assert run.weights[lora.a].shape[-1] == rank


@pytest.mark.parametrize(
  ('version', 'is_square', 'is_turned'),
  [
    ('0.18.1', False, True),
    ('0.18.1', True, True),
    ('0.19.0', True, True),
    ('0.19.1', True, False),
    (None, False, True),
    (None, True, False),
  ],
)
def test_fused_experts_load_as_the_release_that_wrote_them_meant(
  version, is_square, is_turned, tmp_path
):
  config, stored = harness.files_of('mixtral')
  width, experts = config['hidden_size'], config['num_local_experts']
  hidden = width // 2 if is_square else width // 4
  for name in [name for name in stored if '.experts.' in name]:
    stored[name] = draw(width, hidden) if '.w2.' in name else draw(hidden, width)
  base = harness.write_model(tmp_path / 'base', config | {'intermediate_size': hidden}, stored)
  inputs, outputs = (2 * hidden, width) if is_turned else (width, 2 * hidden)
  a, b = draw(experts * RANK, inputs), draw(outputs, RANK * experts)
  by_expert = b.reshape(outputs, RANK, experts), a.reshape(experts, RANK, inputs)
  change = SCALE * np.einsum('ore,eri->eio' if is_turned else 'ore,eri->eoi', *by_expert)
  expected = {
    f'model.layers.1.block_sparse_moe.experts.{expert}.{name}.weight': half[expert]
    for name, half in zip(('w1', 'w3'), np.split(change, 2, 1), strict=True)
    for expert in range(experts)
  }
  tensors = {f'model.layers.1.mlp.experts.lora_{x}.weight': one for x, one in (('A', a), ('B', b))}
  fields = {'peft_version': version, 'target_parameters': ['mlp.experts.gate_up_proj']}
  run = imported(base, LORA_FROM=write_adapter(tmp_path / 'adapter', tensors, **fields))
  assert_changes(changes_by(run, base, tmp_path / 'merged'), expected)


def test_saved_modules_and_trained_tokens_replace_the_bases_values(tmp_path):
  base = FIXTURES / 'mixtral'
  stored, (tensors, expected) = harness.read_tensors(base), pairs_for(base, 'q_proj')
  for name in ('lm_head.weight', 'model.layers.1.input_layernorm.weight'):
    tensors[name] = draw(*stored[name].shape)
    expected[name] = tensors[name] - stored[name]
  name, ids = 'model.embed_tokens.weight', [7, 2]
  rows = tensors['model.embed_tokens.token_adapter.trainable_tokens_delta'] = draw(2, 24)
  expected[name] = np.zeros(stored[name].shape, np.float32)
  expected[name][ids] = rows - stored[name][ids]
  fields = {'modules_to_save': ['lm_head', 'input_layernorm'], 'trainable_token_indices': ids}
  run = imported(base, LORA_FROM=write_adapter(tmp_path / 'adapter', tensors, **fields))
  assert_changes(changes_by(run, base, tmp_path / 'merged'), expected)


@pytest.mark.parametrize(
  ('tensors', 'message'),
  [
    ({'lm_head.weight': (72, 24)}, 'Set TIE_EMBEDDINGS=False'),
    ({'model.embed_tokens.weight': (70, 24)}, 'set VOCAB_SIZE and ADDED_TOKENS'),
    ({'model.layers.0.self_attn.o_proj.weight': (24, 24)}, 'replaces the whole matrix'),
    ({'score.weight': (2, 24)}, 'score.weight, which the model does not have'),
    ({'model.layers.0.self_attn.o_proj.lora_A.weight': (2, 24)}, 'lacks a matching'),
    ({f'model.layers.0.self_attn.o_proj.lora_{x}.weight': (2, 2) for x in 'AB'}, 'do not fit'),
  ],
)
def test_a_folder_that_does_not_fit_is_refused(tensors, message, tmp_path):
  folder = write_adapter(
    tmp_path / 'adapter', {name: draw(*shape) for name, shape in tensors.items()}
  )
  with pytest.raises(UserError, match=message):
    imported(FIXTURES / 'granitemoe', LORA_FROM=folder)


def served(run, folder, reader='serving'):
  """The change to each module, as an engine computes it, after the checks that its loader makes."""
  Export(run.job, str(folder)).write_adapter(run.program.blueprint, run.weights, reader=reader)
  config = json.loads((folder / 'adapter_config.json').read_text())
  assert not config.keys() & {'rank_pattern', 'alpha_pattern', 'modules_to_save'}
  tensors, changes = harness.read_tensors(folder), {}
  for name, a in tensors.items():
    module = re.fullmatch(rf'{PREFIX}(.*)\.lora_[AB]\.weight', name)[1]
    if '.lora_A.' in name:
      b = tensors[name.replace('lora_A', 'lora_B')]
      assert len(a) == b.shape[1] == config['r']
      changes[f'{module}.weight'] = config['lora_alpha'] / config['r'] * b @ a
  usual = {'w1': 'gate_proj', 'w3': 'up_proj', 'w2': 'down_proj'}
  leaves = {name.split('.')[-2] for name in changes}
  assert sorted({usual.get(leaf, leaf) for leaf in leaves}) == config['target_modules']
  for name in changes:
    parent, leaf, _ = name.rsplit('.', 2)
    sets = [[*usual], [*usual.values()]] if '.experts.' in name else [['gate_proj', 'up_proj']]
    for together in (*sets, ['q_proj', 'k_proj', 'v_proj'], ['q_a_proj', 'kv_a_proj_with_mqa']):
      assert leaf not in together or all(f'{parent}.{one}.weight' in changes for one in together)
  return changes


@pytest.mark.parametrize(
  ('family', 'settings', 'reader'),
  [
    ('mixtral', {}, 'serving'),
    ('qwen3_moe', {'LORA_TARGETS': ['k_proj', 'up_proj']}, 'serving'),
    ('deepseek_v3', {}, 'serving'),
    ('minimax_m2', {'LORA_TARGETS': 'w2'}, 'sglang'),
    ('qwen3_next', {}, 'vllm'),
  ],
)
def test_an_engine_gets_the_merged_models_changes_under_the_checkpoints_names(
  family, settings, reader, tmp_path
):
  base = FIXTURES / family
  run = with_random_adapters(imported(base, LORA_RANK=3, LORA_ALPHA=5, **settings))
  changes = changes_by(run, base, tmp_path / 'merged')
  assert_changes(changes, served(run, tmp_path / 'adapter', reader))
  back = imported(base, LORA_FROM=str(tmp_path / 'adapter'))
  assert_changes(changes_by(back, base, tmp_path / 'again'), changes)


def test_experts_that_a_checkpoint_fuses_are_served_one_by_one(tmp_path):
  base = FIXTURES / 'gpt_oss'
  run = with_random_adapters(imported(base, LORA_RANK=3))
  theirs, ours = served(run, tmp_path / 'adapter'), changes_by(run, base, tmp_path / 'merged')
  fused = ours['model.layers.0.mlp.experts.gate_up_proj'][1].T
  expected = {
    'w1': fused[::2],
    'w3': fused[1::2],
    'w2': ours['model.layers.0.mlp.experts.down_proj'][1].T,
  }
  for name, change in expected.items():
    np.testing.assert_allclose(
      theirs[f'model.layers.0.mlp.experts.1.{name}.weight'], change, atol=2e-6
    )
  back = imported(base, LORA_FROM=str(tmp_path / 'adapter'))
  assert_changes(changes_by(back, base, tmp_path / 'again'), ours)


def test_an_experts_gate_and_up_get_one_a_even_if_only_one_is_adapted(tmp_path):
  run = with_random_adapters(imported(FIXTURES / 'gpt_oss', LORA_RANK=3, LORA_TARGETS='up_proj'))
  changes, tensors = served(run, tmp_path), harness.read_tensors(tmp_path)
  gate, up = (f'model.layers.0.mlp.experts.1.{name}' for name in ('w1', 'w3'))
  assert changes[f'{up}.weight'].any() and not changes[f'{gate}.weight'].any()
  np.testing.assert_array_equal(*(tensors[f'{PREFIX}{one}.lora_A.weight'] for one in (gate, up)))


@pytest.mark.parametrize(
  ('family', 'settings', 'message'),
  [
    ('mixtral', {'LORA_TOKENS': [1]}, 'vLLM and SGLang cannot .*embed_tokens.* Merge'),
    ('mixtral', {'LORA_TARGETS': ['experts', 'embeddings']}, 'lm_head.* Merge'),
    ('mixtral', {'LORA_TARGETS': 'router'}, r'block_sparse_moe\.gate.* Merge'),
    ('qwen3_next', {}, '^SGLang cannot .*--adapter_for=vllm works'),
    ('llama4_text', {}, 'q_proj'),
    ('gemma4_text', {'LORA_TARGETS': 'attention'}, '^SGLang cannot '),
  ],
)
def test_what_an_engine_cannot_serve_is_refused(family, settings, message, tmp_path):
  job = harness.job_of('HuggingFace', HF_MODEL=str(FIXTURES / family), LORA_RANK=2, **settings)
  with pytest.raises(UserError, match=message):
    Export(job, str(tmp_path)).adapter_files(job.program(1).blueprint, 'serving')


@pytest.mark.parametrize('targets', [['router', 'router.bias'], ['q_proj', 'sinks']])
def test_a_tensor_that_peft_cannot_save_apart_from_its_module_is_refused(targets, tmp_path):
  knobs = {'HF_MODEL': str(FIXTURES / 'gpt_oss'), 'LORA_RANK': 2, 'LORA_TARGETS': targets}
  job = harness.job_of('HuggingFace', **knobs)
  with pytest.raises(UserError, match=f'cannot save .*{targets[1]} apart from'):
    Export(job, str(tmp_path)).adapter_files(job.program(1).blueprint)
