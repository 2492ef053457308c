"""Adapters: their maths, what is saved, and the ways in and out."""

import json
import re
import shutil

import numpy as np
import pytest

from paxml_moe import saved_model
from paxml_moe.errors import UserError
from paxml_moe.hf.export import Export
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.storage import Path
from tests import tiny
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, assert_same_arrays, imported
from tests.hf.exporting import save
from tests.jobs.harness import launch, metrics
from tests.layers.adapters import with_random_adapters


@pytest.fixture(scope='module')
def adapted():
  """Its experts have biases, and its published tensors interleave them."""
  return with_random_adapters(imported(FIXTURES / 'gpt_oss', LORA_RANK=3, LORA_ALPHA=5))


def test_merged_weights_give_what_the_adapters_give(adapted, tmp_path):
  adapted.export(tmp_path, trained=True)
  assert np.abs(adapted.logprobs() - np.load(FIXTURES / 'gpt_oss/logprobs.npy')).max() > 0.1
  np.testing.assert_allclose(imported(tmp_path).logprobs(), adapted.logprobs(), atol=2e-5)


@pytest.mark.parametrize('is_published', [True, False])
def test_adapters_on_a_bfloat16_base_are_merged_onto_its_float32_values(is_published, tmp_path):
  config, tensors = harness.files_of('gpt_oss')
  random = np.random.default_rng(0)
  tensors = {name: random.standard_normal(one.shape, np.float32) for name, one in tensors.items()}
  base = harness.write_model(tmp_path / 'base', config, tensors)
  for dtype in ('float32', 'bfloat16'):
    run = imported(base, LORA_RANK=3, FPROP_DTYPE=dtype, HF_WEIGHTS=is_published)
    assert run.weights['embedding.table'].dtype == dtype
    with_random_adapters(run).export(tmp_path / dtype, trained=True)
  merged = harness.read_tensors(tmp_path / 'bfloat16')
  assert_same_arrays(merged, harness.read_tensors(tmp_path / 'float32'))
  assert np.array_equal(merged['lm_head.weight'], tensors['lm_head.weight']) == is_published
  with pytest.raises(ValueError, match='is rounded'):
    Export(run.job, str(tmp_path / 'rounded')).write(run.program.blueprint, run.weights, True)


@pytest.mark.parametrize('family', ['gpt_oss', 'deepseek_v3', 'llama4_text'])
def test_a_peft_folder_comes_back_as_it_went(family, tmp_path):
  run = with_random_adapters(imported(FIXTURES / family, LORA_RANK=3))
  Export(run.job, str(tmp_path)).write_adapter(run.program.blueprint, run.weights)
  back = imported(FIXTURES / family, LORA_FROM=str(tmp_path), SEED=1).weights
  for path, weight in run.weights.items():
    np.testing.assert_allclose(back[path], weight, rtol=1e-6, err_msg=path)


@pytest.mark.parametrize(
  ('changes', 'settings', 'message'),
  [
    ({'use_dora': True}, {}, 'use_dora'),
    ({'arrow_config': {'top_k': 3}}, {}, 'arrow_config'),
    ({'init_lora_weights': 'pissa'}, {}, 'init_lora_weights'),
    ({}, {'LORA_RANK': 2}, 'needs LORA_RANK=3'),
    ({}, {'LORA_TARGETS': 'experts'}, 'q_proj.weight.*no adapter'),
  ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(
  changes, settings, message, adapted, tmp_path
):
  Export(adapted.job, str(tmp_path)).write_adapter(adapted.program.blueprint, adapted.weights)
  config = tmp_path / 'adapter_config.json'
  config.write_text(json.dumps(json.loads(config.read_text()) | changes))
  with pytest.raises(UserError, match=message):
    imported(FIXTURES / 'gpt_oss', LORA_FROM=str(tmp_path), **settings)


@pytest.mark.parametrize(
  ('target', 'layers'),
  [
    ('attention', {'mixer'}),
    ('mlp', {'ffn.gate', 'ffn.up', 'ffn.down', 'ffn.shared'}),
    ('experts', {'ffn.experts'}),
  ],
)
def test_each_target_adapts_its_own_layers_and_nothing_else_trains(target, layers):
  settings = {'HF_MODEL': str(FIXTURES / 'qwen3_next'), 'FPROP_DTYPE': 'bfloat16'}
  program = harness.job_of('HuggingFace', LORA_RANK=2, LORA_TARGETS=target, **settings).program(1)
  blueprint, state = program.blueprint, program.abstract_state
  names = [path.split('.')[3:] for path in blueprint.adapters]
  assert {'.'.join(name[: 1 + (name[0] == 'ffn')]) for name in names} == layers
  assert not any('shared.gate' in path or 'router' in path for path in blueprint.adapters)
  assert [*program.task.train.learner.trained(blueprint)] == sorted(blueprint.adapter_paths)
  assert {state.weights[path].dtype.name for path in blueprint.adapters} == {'bfloat16'}
  assert {state.weights[path].dtype.name for path in blueprint.adapter_paths} == {'float32'}


@pytest.mark.parametrize(
  ('settings', 'message'),
  [
    ({'LORA_ALPHA': 4}, 'no knob LORA_ALPHA'),
    ({'LORA_RANK': 2, 'LORA_TARGETS': 'mlp'}, r"no \['mlp'\] to adapt"),
    ({'LORA_RANK': 2, 'LORA_TARGETS': 'expert'}, 'Did you mean experts'),
    ({'LORA_RANK': 2, 'QK_CLIP': 10}, 'QK_CLIP'),
  ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, message):
  with pytest.raises(UserError, match=message):
    tiny.program_of(**settings)


def test_a_checkpoint_has_no_base_and_resumes_only_on_the_same_one(tmp_path):
  base = shutil.copytree(FIXTURES / 'granitemoe', tmp_path / 'base')
  knobs = {'HF_MODEL': base, 'LORA_RANK': 2, 'FROZEN_DTYPE': 'bfloat16', 'MAX_SEQ_LEN': 16}
  knobs['TRAIN_DATA'] = 'synthetic'
  knobs |= {'EVAL_DATA': None, 'LEARNING_RATE': 0.01, 'SAVE_INTERVAL_STEPS': 2}
  job, flag = tmp_path / 'job', '--exp=HuggingFace'
  launch(job, flag, NUM_TRAIN_STEPS=3, **knobs)
  whole, last = metrics(job), Checkpoint.at(Path.of(job / 'checkpoints'), 3)
  assert all('.lora.' in name for name in last.record.arrays['weights'])
  assert all('.lora.' in name or 'count' in name for name in last.record.arrays['optimizer'])
  trained = dict(saved_model.load(job).weights)

  last.remove()
  launch(job, flag, NUM_TRAIN_STEPS=3, **knobs)
  assert metrics(job) == whole
  moved = imported(base, LORA_RANK=2, LORA_FROM=str(job)).weights
  assert_same_arrays(
    {'b': moved['stack.stage_0.block_0.ffn.lora.down_b'][1]},
    {'b': trained['layers.1.ffn.lora.down_b']},
  )
  with pytest.raises(UserError, match='need LORA_ALPHA=8'):
    imported(base, LORA_RANK=2, LORA_ALPHA=32, LORA_FROM=str(job))
  with pytest.raises(UserError, match='holds adapters, and not the model'):
    imported(base, INIT_FROM=str(job))

  config, tensors = harness.files_of('granitemoe')
  harness.write_model(base, config, tensors | {'model.norm.weight': np.ones(24, np.float32)})
  assert 'final_norm.gain differ' in launch(job, flag, NUM_TRAIN_STEPS=4, status=2, **knobs).err


@pytest.mark.parametrize(
  'objective', ['gspo', pytest.param('distillation', marks=pytest.mark.slow)]
)
def test_it_lowers_for_a_tpu(objective):
  knobs = {'TOPOLOGY': 'v5p-16', 'ICI_MESH_SHAPE': {'fsdp': 2, 'expert': 2, 'tensor': 2}}
  job = harness.job_of('Qwen3Moe30B', True, 8, LORA_RANK=4, OBJECTIVE=objective, **knobs)
  program = job.program(8)
  assert 'tpu_custom_call' in program.lower(job.train_input.batch_fields(program.limits)).as_text()


def test_in_bfloat16_the_adapters_multiply_in_bfloat16_on_sharded_weights():
  settings = {'LORA_RANK': 3, 'LORA_TARGETS': 'attention', 'FPROP_DTYPE': 'bfloat16'}
  text = tiny.program_of(**settings, ICI_MESH_SHAPE={'fsdp': 2}).lower().as_text()
  results = re.findall(r'dot_general.*-> tensor<[\dx]+x3x(\w+)>', text)
  assert set(results) == {'bf16'}


def test_lora_from_a_job_names_the_settings_that_its_adapters_need(tmp_path):
  base = FIXTURES / 'llama'
  save(imported(base, LORA_RANK=2, LORA_TARGETS=['q_proj']), tmp_path / 'lora')
  for other in {'LORA_RANK': 2}, {'LORA_RANK': 3, 'LORA_TARGETS': 'q_proj'}:
    with pytest.raises(UserError, match=r"LORA_RANK=2, LORA_TARGETS=\['q_proj'\]"):
      imported(base, LORA_FROM=str(tmp_path / 'lora'), **other)
  save(imported(base), tmp_path / 'full')
  with pytest.raises(UserError, match='holds no adapters'):
    imported(base, LORA_RANK=2, LORA_FROM=str(tmp_path / 'full'))


@pytest.mark.slow
@pytest.mark.parametrize('with_base', [False, True])
def test_lora_from_a_job_takes_its_trained_prediction_layers(with_base, tmp_path):
  base, knobs = FIXTURES / 'llama', {'LORA_RANK': 2, 'MTP_DEPTH': 1}
  first = imported(base, **knobs)
  trained = {path: weight + 1 for path, weight in first.weights.items() if path.startswith('mtp_')}
  first.weights |= trained
  save(first, tmp_path / 'job', with_base)
  assert trained
  assert_same_arrays(
    imported(base, **knobs, LORA_FROM=str(tmp_path / 'job')).weights, first.weights
  )
  without = imported(base, LORA_RANK=2, LORA_FROM=str(tmp_path / 'job')).weights
  assert_same_arrays(
    without, {path: first.weights[path] for path in first.weights.keys() - trained}
  )
