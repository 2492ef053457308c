"""FROZEN_DTYPE=published holds what the plain import reads, and imports stream."""

import json
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.hf import published
from paxml_moe.model import assembling
from tests.experiments import harness
from tests.experiments.harness import files_of, imported, job_of, write_model
from tests.hf.exporting import export, save
from tests.hf.quantized_models import KINDS, folders
from tests.jobs import harness as jobs
from tests.jobs.harness import launch
from tests.model.nf4 import in_nf4

KEPT = {'LORA_RANK': 2, 'FROZEN_DTYPE': 'published'}
MESH = {'devices': 8, 'ICI_MESH_SHAPE': {'fsdp': 2, 'expert': 2, 'tensor': 2}}


def each_kind(quick=()):
  return [pytest.param(kind, marks=() if kind in quick else pytest.mark.slow) for kind in KINDS]


def unpacked(run):
  """The values of the run's quantized weights."""

  def values(held, spec):
    leading = spec.stacked_shape[: held.ndim - len(spec.matrix[1]) - 1]
    columns = np.asarray(held).reshape(*leading, spec.quantized.rows(spec.fan_in), -1)
    unpack = jax.jit(spec.quantized.dequantize, static_argnums=(1, 2))
    return np.reshape(unpack(columns, spec.fan_in, np.float32), spec.stacked_shape)

  specs = run.program.model.stored.weights.items()
  return {path: values(run.weights[path], spec) for path, spec in specs if spec.quantized}


def formats_of(model, **settings):
  blueprint = job_of('HuggingFace', HF_MODEL=str(model), **KEPT, **settings).program(1).blueprint
  return {path: spec.quantized for path, spec in blueprint.weights.items() if spec.quantized}


@pytest.fixture
def small_blocks(monkeypatch):
  monkeypatch.setattr(assembling, 'BLOCK_SIZE', 5000)


@pytest.mark.parametrize('kind', each_kind(quick=('mxfp4', 'modelopt_nvfp4')))
def test_the_held_weights_unpack_to_the_imported_values(kind, tmp_path, caplog, small_blocks):
  quantized, plain = folders(kind, tmp_path)
  with caplog.at_level('INFO', 'paxml_moe'):
    held = unpacked(run := imported(quantized, **KEPT))
    run.program.log_frozen_formats()
  expected, specs = imported(plain).weights, run.program.blueprint.weights
  harness.assert_same_arrays(held, {path: expected[path] for path in held})
  assert any('.experts.' in path for path in held)
  others = [path for path in expected if specs[path].matrix and path not in held]
  assert all(run.weights[path].dtype == ml_dtypes.bfloat16 for path in others)
  assert 'held unpacked' not in caplog.text
  assert all(f'iB in {specs[path].quantized.name} (' in caplog.text for path in held)
  assert ('run with quantized activations' in caplog.text) == (kind not in ('int4', 'mxfp4'))
  if kind != 'fp4':  # Its tensors are a selection that no config describes.
    assert formats_of(quantized / 'config.json') == formats_of(quantized)


@pytest.mark.parametrize(
  ('kind', 'mesh'),
  [
    ('mxfp4', {}),
    *(pytest.param(kind, MESH, marks=pytest.mark.slow) for kind in KINDS),
  ],
)
def test_it_gives_the_log_probabilities_of_the_plain_import(kind, mesh, tmp_path, small_blocks):
  quantized, _ = folders(kind, tmp_path)
  run, plain = imported(quantized, **KEPT, **mesh), imported(quantized)
  held = unpacked(run)
  harness.assert_same_arrays(held, {path: plain.weights[path] for path in held})
  np.testing.assert_allclose(run.logprobs(), plain.logprobs(), rtol=1e-4, atol=1e-4)


def test_a_teacher_and_a_reference_keep_the_formats(tmp_path):
  quantized, _ = folders('mxfp4', tmp_path)
  expected = unpacked(imported(quantized, **KEPT))
  for name, settings in [
    ('teacher', {'OBJECTIVE': 'distillation', 'TEACHER': str(quantized)}),
    ('initial', {'OBJECTIVE': 'dpo'}),
  ]:
    held = unpacked(imported(quantized, FROZEN_DTYPE='published', **settings))
    harness.assert_same_arrays(held, {f'frozen_models.{name}.{p}': x for p, x in expected.items()})


def test_gpt_oss_120b_has_its_published_size_from_the_config_alone(tmp_path):
  config = {'model_type': 'gpt_oss', 'quantization_config': {'quant_method': 'mxfp4'}}
  folder = write_model(tmp_path / 'm', config)
  program = job_of('HuggingFace', HF_MODEL=str(folder), HF_WEIGHTS=False, **KEPT).program(1)
  held = [spec.held.size for spec in program.blueprint.weights.values() if spec.quantized]
  assert sum(held) == pytest.approx(36 * 128 * 3 * 2880**2 * 4.25 / 8, rel=0.005)


@pytest.mark.parametrize(
  ('kind', 'error'), [('mxfp4', 0.15), ('nvfp4', 0.12), ('int4', 0.12), ('blocks', 0.04)]
)
def test_random_weights_are_rounded_to_the_formats(kind, error, tmp_path):
  quantized, plain = folders(kind, tmp_path)
  expected = imported(plain, HF_WEIGHTS=False).weights
  for path, values in unpacked(imported(quantized, HF_WEIGHTS=False, **KEPT)).items():
    assert 0 < np.linalg.norm(values - expected[path]) < error * np.linalg.norm(expected[path])


def test_a_wrong_guess_is_refused_and_a_folder_needs_none(tmp_path, monkeypatch):
  quantized, _ = folders('nvfp4', tmp_path)
  config = harness.read_config(quantized)
  config['quantization_config']['ignore'] = []
  (quantized / 'config.json').write_text(json.dumps(config))
  assert not any('mixer' in path for path in unpacked(imported(quantized, **KEPT)))
  monkeypatch.setattr(published, 'peek_at_tensors', lambda folder: {})  # As on the hub.
  with pytest.raises(UserError, match=r'self_attn.*to be nvfp4.*not stored so.*hf download'):
    imported(quantized, **KEPT)
  names = published.read_tensors(published.ModelFolder(str(quantized)))
  monkeypatch.setattr(published, 'listed_files', lambda folder: names)  # As with an index.
  assert not any('mixer' in path for path in unpacked(imported(quantized, **KEPT)))


def test_layers_in_several_formats_are_unpacked_with_a_warning(tmp_path, caplog):
  quantized, plain = folders('channels', tmp_path)
  name = 'model.layers.{}.block_sparse_moe.output_linear.weight'.format
  stored = {
    key: tensor.fetch().copy()
    for key, tensor in published.read_tensors(published.ModelFolder(str(quantized))).items()
  }
  stored[name(1)] = harness.read_tensors(plain)[name(1)]
  del stored[f'{name(1)}_scale']
  mixed = write_model(tmp_path / 'mixed', harness.read_config(quantized), stored)
  assert not any(path.endswith('down') for path in unpacked(imported(mixed, **KEPT)))
  assert f'held unpacked, in bfloat16: {name(0)}' in caplog.text


def test_older_modelopt_keeps_its_config_in_a_file_of_its_own(tmp_path, caplog):
  quantized, plain = folders('modelopt_fp8', tmp_path)
  (quantized / 'config.json').write_text((plain / 'config.json').read_text())
  own = {'quantization': {'quant_algo': 'FP8', 'kv_cache_quant_algo': 'FP8'}}
  (quantized / 'hf_quant_config.json').write_text(json.dumps(own))
  harness.assert_same_arrays(imported(quantized).weights, imported(plain).weights)
  assert 'quantized activations and cached keys and values' in caplog.text


@pytest.mark.parametrize(
  ('mode', 'settings'),
  [
    (['--mode=lower'], {'HF_WEIGHTS': False, 'TOPOLOGY': 'v5e-4'}),
    (['--mode=export', '--output=out'], {}),
    (['--mode=plan', '--top=0'], {'TOPOLOGY': 'h100-1'}),
  ],
)
def test_a_source_with_nothing_to_keep_is_reported(mode, settings, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  ended = run_job('job', harness.FIXTURES / 'granitemoe', *mode, **KEPT, **settings)
  assert 'no FP8, MXFP4, NVFP4 or int4 matrices to keep' in ended.err


@pytest.mark.parametrize('dtype', ['bfloat16', 'nf4', 'published'])
@pytest.mark.parametrize('settings', [{}, {'HF_WEIGHTS': False}, {'FROZEN_WEIGHTS': '*.experts.*'}])
def test_it_is_refused_if_no_model_is_frozen(dtype, settings):
  with pytest.raises(UserError, match='FROZEN_DTYPE has no effect'):
    job_of('HuggingFace', HF_MODEL=str(harness.FIXTURES / 'llama'), FROZEN_DTYPE=dtype, **settings)


def run_job(folder, model, *flags, status=0, **knobs):
  data = {'TOKENIZER': None, 'TRAIN_DATA': 'synthetic', 'GLOBAL_BATCH_SIZE': 4, 'MAX_SEQ_LEN': 16}
  return launch(folder, '--exp=HuggingFace', *flags, status=status, HF_MODEL=model, **data | knobs)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('kind', 'devices'), [*((kind, 1) for kind in KINDS), ('mxfp4', 4), ('nvfp4', 4), ('blocks', 4)]
)
def test_lora_trains_resumes_decodes_and_merges(kind, devices, tmp_path, monkeypatch):
  """The oracle is the same job in float32, on the values that the test has multiplied out."""
  monkeypatch.chdir(tmp_path)
  quantized, plain = folders(kind, tmp_path)
  knobs = {'LORA_RANK': 2, 'NUM_TRAIN_STEPS': 4, 'SAVE_INTERVAL_STEPS': 2, 'SAVE_MAX_TO_KEEP': 2}
  knobs |= {'LEARNING_RATE': 1e-3, 'EVAL_DATA': None, 'MAX_DECODE_STEPS': 6}
  mesh = {'ICI_MESH_SHAPE': '{"fsdp":2,"expert":2}'} if devices > 1 else {}

  def kept(*flags):
    return run_job('kept', quantized, f'--cpu_devices={devices}', *flags, **knobs | KEPT | mesh)

  kept()
  run_job('twin', plain, **knobs)
  whole = jobs.metrics('kept')
  for row, expected in zip(whole, jobs.metrics('twin'), strict=True):
    assert row['loss'] == pytest.approx(expected['loss'], rel=1e-4)
    assert row['grad_norm'] == pytest.approx(expected['grad_norm'], rel=1e-3)
  assert 'Resuming after step 2' in kept('--rollback=2').out
  assert jobs.metrics('kept') == whole

  jobs.write_examples('prompts.jsonl', [{'input_ids': [3, 9, 27]}, {'input_ids': [5]}])
  decode = '--mode=decode', '--input=prompts.jsonl'
  kept(*decode, '--output=kept.jsonl')
  with monkeypatch.context() as patch:
    patch.setattr(published.PublishedWeights, 'load', lambda *_: pytest.fail('It was loaded.'))
    kept('--mode=export', '--output=merged')
  run_job('none', tmp_path / 'merged', *decode, '--output=merged.jsonl', MAX_DECODE_STEPS=6)
  ours, theirs = (
    [json.loads(line)['input_ids'] for line in (tmp_path / name).read_text().splitlines()]
    for name in ('kept.jsonl', 'merged.jsonl')
  )
  assert ours == theirs
  # The same adapters on the float32 twin.
  run_job('none', plain, '--mode=export', '--output=expected', LORA_RANK=2, LORA_FROM='kept')
  harness.assert_same_arrays(*(harness.read_tensors(tmp_path / n) for n in ('merged', 'expected')))


def test_adapters_are_not_merged_onto_other_codes(tmp_path):
  quantized, _ = folders('mxfp4', tmp_path)
  knobs = {'HF_MODEL': str(quantized), **KEPT}
  save(harness.Run(**knobs), tmp_path / 'job')
  export(tmp_path, 'before', **knobs)
  stored = harness.read_tensors(quantized)
  stored['model.layers.1.mlp.experts.down_proj_blocks'][-1, -1, -1, -1] ^= 1
  write_model(quantized, harness.read_config(quantized), stored)
  assert 'down differ' in export(tmp_path, 'after', status=2, **knobs).err


@pytest.mark.slow
@pytest.mark.parametrize(
  ('settings', 'said'),
  [
    ({'LORA_RANK': 2}, 'iB in mxfp4'),
    ({'OBJECTIVE': 'dpo'}, 'iB in mxfp4'),
    ({'OBJECTIVE': 'distillation'}, 'to keep in these weights: random'),
  ],
)
def test_mini_has_the_formats_of_the_whole_model(settings, said, tmp_path):
  quantized, _ = folders('mxfp4', tmp_path)
  knobs = {'HF_MODEL': quantized, 'FROZEN_DTYPE': 'published', **settings}
  ended = launch(tmp_path / 'job', '--exp=HuggingFace', '--mini', **knobs)
  assert said in ended.out + ended.err
  assert jobs.steps_logged(tmp_path / 'job') == 3


@pytest.mark.parametrize('mesh', [{}, pytest.param(MESH, marks=pytest.mark.slow)])
def test_a_grown_model_is_rounded_once_it_has_grown(mesh):
  grown = {'UPCYCLE_EXPERTS': 4, 'UPCYCLE_REDRAW': 0.5, 'SHARED_EXPERTS': 1, 'LORA_RANK': 2}
  grown |= {'VOCAB_SIZE': 74, 'ADDED_TOKENS': 2}
  plain = imported(harness.FIXTURES / 'mistral', **grown).weights
  run = imported(harness.FIXTURES / 'mistral', **grown, **mesh, FROZEN_DTYPE='nf4')
  held, specs = unpacked(run), run.program.blueprint.weights
  assert any('.experts.' in path for path in held)
  for path, values in held.items():
    np.testing.assert_allclose(values, in_nf4(np.asarray(plain[path]), specs[path]), atol=1e-6)


def test_upcycling_keeps_the_formats_of_all_but_the_mlps(tmp_path, caplog):
  config, stored = files_of('mistral')
  plain = dict(stored)
  for name in [name for name in stored if name.endswith('_proj.weight')]:
    parts, plain[name] = KINDS['channels'][1](name, stored[name].shape)
    stored |= parts
  quantized = write_model(
    tmp_path / 'q', config | {'quantization_config': KINDS['channels'][2]}, stored
  )
  run = imported(quantized, UPCYCLE_EXPERTS=2, **KEPT)
  expected, held = (
    imported(write_model(tmp_path / 'p', config, plain), UPCYCLE_EXPERTS=2).weights,
    unpacked(run),
  )
  assert [path.split('.')[-3] for path in held] == ['mixer'] * 4
  harness.assert_same_arrays(held, {path: expected[path] for path in held})
  experts = 'stack.stage_0.block_0.ffn.experts.up'
  np.testing.assert_array_equal(run.weights[experts], expected[experts].astype('bfloat16'))
  assert 'held unpacked' in caplog.text


def test_added_tokens_keep_the_formats(tmp_path):
  quantized, _ = folders('mxfp4', tmp_path)
  grown = {'ADDED_TOKENS': 8, 'VOCAB_SIZE': harness.read_config(quantized)['vocab_size'] + 8}
  harness.assert_same_arrays(*(unpacked(imported(quantized, **KEPT, **s)) for s in (grown, {})))


@pytest.mark.parametrize('dtype', ['float32', 'nf4'])
def test_the_host_holds_a_block_of_experts_at_a_time(dtype, tmp_path, monkeypatch):
  """NumPy's arrays can be counted, unlike a CPU device's buffers."""
  sizes = {'hidden_size': 256, 'intermediate_size': 256, 'num_local_experts': 32}
  config = files_of('gpt_oss')[0] | sizes | {'num_hidden_layers': 2}
  config['layer_types'] = config['layer_types'][:2]
  imported(write_model(tmp_path / 'c', config) / 'config.json').export(tmp_path / 'fresh')
  stored = harness.read_tensors(tmp_path / 'fresh')
  for name in [name for name in stored if name.endswith(KINDS['mxfp4'][3])]:
    stored |= KINDS['mxfp4'][1](name, stored.pop(name).shape)[0]
  folder = write_model(tmp_path / 'q', config, stored)
  monkeypatch.setattr(assembling, 'BLOCK_SIZE', 2 * 256 * 256)
  program = imported(folder, LORA_RANK=2, FROZEN_DTYPE=dtype).program
  tracemalloc.start()
  program.initial_weights()
  peak = tracemalloc.get_traced_memory()[1]
  tracemalloc.stop()
  assert peak < 32 * 256 * 256 * 4 / 2  # Half of one layer of one weight.
