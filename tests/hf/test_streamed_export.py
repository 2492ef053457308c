"""`--mode=export` reads a published base from its files, and keeps it off the devices."""

import shutil
import tracemalloc

import numpy as np
import pytest

from paxml_moe.hardware import host
from paxml_moe.hf import transfer
from paxml_moe.hf.published import PublishedWeights
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, assert_same_arrays, read_tensors
from tests.hf.exporting import export, save


def forbid_loading(monkeypatch):
  monkeypatch.setattr(PublishedWeights, 'load', lambda *_: pytest.fail('The base was loaded.'))
  monkeypatch.setattr(host, 'memory_bytes', lambda: 1000)


@pytest.mark.parametrize(
  ('family', 'held'),
  [
    ('granitemoe', 'bfloat16'),
    ('gpt_oss', 'float32'),
    ('qwen3_moe', 'nf4'),
    *(pytest.param(family, 'int8', marks=pytest.mark.slow) for family in harness.FAMILIES),
  ],
)
def test_a_merged_export_needs_no_room_for_the_base(family, held, tmp_path, monkeypatch):
  knobs = {'HF_MODEL': str(FIXTURES / family), 'LORA_RANK': 2}
  trained, exact = harness.Run(**knobs, FROZEN_DTYPE=held), harness.Run(**knobs)
  save(trained, tmp_path / 'job')
  exact.weights |= {path: trained.weights[path] for path in exact.program.blueprint.adapter_paths}
  with monkeypatch.context() as patch:
    forbid_loading(patch)
    patch.setattr(transfer, '_BLOCK_BYTES', 500)
    export(tmp_path, 'merged', **knobs, FROZEN_DTYPE=held)
  merged = harness.imported(tmp_path / 'merged')
  np.testing.assert_allclose(merged.logprobs(), exact.logprobs(), atol=1e-4)


@pytest.mark.parametrize('held', ['bfloat16', 'nf4'])
def test_adapters_are_not_merged_onto_a_base_that_has_changed(held, tmp_path, monkeypatch):
  base = shutil.copytree(FIXTURES / 'granitemoe', tmp_path / 'base')
  knobs = {'HF_MODEL': str(base), 'LORA_RANK': 2, 'FROZEN_DTYPE': held}
  save(harness.Run(**knobs), tmp_path / 'job')
  forbid_loading(monkeypatch)
  config, tensors = harness.files_of('granitemoe')
  tensors[min(name for name in tensors if 'output_linear' in name)][-1, -1, -1] += 1
  harness.write_model(base, config, tensors)
  assert 'down differ' in export(tmp_path, 'merged', status=2, **knobs).err
  assert not (tmp_path / 'merged').exists()
  # An adapter's folder only names its base, which is checked if that name has changed.
  other = {'HF_MODEL': str(shutil.copytree(base, tmp_path / 'other'))}
  assert 'differ' in export(tmp_path, 'adapter', '--adapter', status=2, **knobs | other).err
  for file in base.glob('*.safetensors'):
    file.unlink()
  export(tmp_path, 'adapter', '--adapter', **knobs)


@pytest.mark.parametrize(
  ('held', 'with_base'),
  [
    ('bfloat16', False),
    ('bfloat16', True),
    ('int8', True),
    pytest.param('int8', False, marks=pytest.mark.slow),
    pytest.param('nf4', False, marks=pytest.mark.slow),
  ],
)
def test_a_base_from_a_job_is_merged_unrounded(held, with_base, tmp_path):
  knobs = {'HF_MODEL': str(FIXTURES / 'granitemoe' / 'config.json'), 'TOKENIZER': None}
  save(harness.Run(**knobs, SEED=5), tmp_path / 'own')
  knobs |= {'INIT_FROM': str(tmp_path / 'own'), 'LORA_RANK': 2}
  trained, exact = harness.Run(**knobs, FROZEN_DTYPE=held), harness.Run(**knobs)
  save(trained, tmp_path / 'job', with_base)
  exact.weights |= {path: trained.weights[path] for path in exact.program.blueprint.adapter_paths}
  exact.export(tmp_path / 'exact', trained=True)
  export(tmp_path, 'merged', **knobs, FROZEN_DTYPE=held)
  assert_same_arrays(read_tensors(tmp_path / 'merged'), read_tensors(tmp_path / 'exact'))
  shutil.rmtree(tmp_path / 'own')
  save(harness.Run(HF_MODEL=knobs['HF_MODEL'], SEED=6), tmp_path / 'own')
  has_a_copy = with_base and held == 'bfloat16'
  ended = export(tmp_path, 'later', status=0 if has_a_copy else 2, **knobs, FROZEN_DTYPE=held)
  assert ('rounded values are used' if has_a_copy else 'adapters for other weights') in ended.err


def test_an_untrained_model_is_copied_from_its_files_if_they_fit_it(tmp_path, monkeypatch):
  model = {'HF_MODEL': FIXTURES / 'granitemoe'}
  assert 'no place for' in export(tmp_path, 'out', status=2, **model, NUM_LAYERS=1).err
  assert 'has shape' in export(tmp_path, 'out', status=2, **model, VOCAB_SIZE=96).err
  forbid_loading(monkeypatch)
  export(tmp_path, 'out', **model)
  assert_same_arrays(read_tensors(tmp_path / 'out'), read_tensors(FIXTURES / 'granitemoe'))


def test_a_tensor_of_all_experts_is_merged_one_expert_at_a_time(tmp_path, monkeypatch):
  sizes = {'num_local_experts': 64, 'intermediate_size': 1024, 'num_hidden_layers': 1}
  config = harness.read_config(FIXTURES / 'granitemoe') | sizes
  harness.write_model(tmp_path / 'config', config)
  harness.imported(tmp_path / 'config' / 'config.json', TOKENIZER=None).export(tmp_path / 'base')
  run = harness.imported(tmp_path / 'base', LORA_RANK=2, FROZEN_DTYPE='bfloat16', TOKENIZER=None)
  largest = max(tensor.nbytes for tensor in read_tensors(tmp_path / 'base').values())
  run.export(tmp_path / 'compiled', trained=True)
  tracemalloc.start()
  run.export(tmp_path / 'merged', trained=True)
  peak = tracemalloc.get_traced_memory()[1]
  tracemalloc.stop()
  assert peak < largest / 4


@pytest.mark.parametrize(
  ('family', 'settings'),
  [
    ('mixtral', {'LORA_TOKENS': [0, 6, 7, 63], 'FROZEN_DTYPE': 'nf4'}),
    ('granitemoe', {'LORA_TARGETS': ['router', 'embeddings', 'norm'], 'FROZEN_DTYPE': 'bfloat16'}),
  ],
)
def test_trained_rows_and_tables_are_merged_from_the_files(family, settings, tmp_path, monkeypatch):
  knobs = {'HF_MODEL': str(FIXTURES / family), 'LORA_RANK': 2} | settings
  trained, exact = harness.Run(**knobs), harness.Run(**knobs | {'FROZEN_DTYPE': 'float32'})
  save(trained, tmp_path / 'job')
  exact.weights |= {path: trained.weights[path] for path in exact.program.blueprint.adapter_paths}
  with monkeypatch.context() as patch:
    forbid_loading(patch)
    patch.setattr(transfer, '_BLOCK_BYTES', 500)
    export(tmp_path, 'merged', **knobs)
  merged = harness.imported(tmp_path / 'merged')
  np.testing.assert_allclose(merged.logprobs(), exact.logprobs(), atol=1e-4)


@pytest.mark.slow
def test_new_tokens_are_exported_without_loading_a_matrix(tmp_path, monkeypatch):
  base = FIXTURES / 'mixtral'
  size = harness.read_config(base)['vocab_size'] + 8
  knobs = {'HF_MODEL': str(base), 'LORA_RANK': 2, 'VOCAB_SIZE': size, 'ADDED_TOKENS': 8}
  trained, exact = harness.Run(**knobs, FROZEN_DTYPE='nf4'), harness.Run(**knobs)
  load = PublishedWeights.load

  def load_no_matrix(source, blueprint, shardings):
    assert not any(spec.matrix for spec in blueprint.weights.values())
    return load(source, blueprint, shardings)

  with monkeypatch.context() as patch:
    patch.setattr(PublishedWeights, 'load', load_no_matrix)
    export(tmp_path, 'untrained', **knobs, FROZEN_DTYPE='nf4')
    save(trained, tmp_path / 'job')
    export(tmp_path, 'merged', **knobs, FROZEN_DTYPE='nf4')
    export(tmp_path, 'adapter', '--adapter', **knobs, FROZEN_DTYPE='nf4')
  untrained = harness.imported(tmp_path / 'untrained')
  np.testing.assert_allclose(untrained.logprobs(), exact.logprobs(), atol=1e-4)
  exact.weights |= {path: trained.weights[path] for path in exact.program.blueprint.adapter_paths}
  back = {**knobs, 'LORA_FROM': str(tmp_path / 'adapter')}
  export(tmp_path / 'back', 'merged', **back)
  for folder in tmp_path, tmp_path / 'back':
    merged = harness.imported(folder / 'merged')
    np.testing.assert_allclose(merged.logprobs(), exact.logprobs(), atol=1e-4)
