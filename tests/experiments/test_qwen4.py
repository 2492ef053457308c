"""What is particular to the configs and the files of Qwen4."""

import json
import pathlib

import numpy as np
import pytest

from paxml_moe.config.identity import model_identity
from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError
from paxml_moe.hf import transfer
from paxml_moe.hf.export import Export
from paxml_moe.hf.export_config import ExportConfig
from paxml_moe.hf.published import ModelConfig, PublishedModel
from paxml_moe.model import assembling
from paxml_moe.model.blueprint import Blueprint
from tests.data import chats
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, files_of, job_of, write_model

FILE = pathlib.Path(__file__).parent / 'configs/qwen3.8-flash-next.json'
PUBLISHED = json.loads(FILE.read_text())
FAMILY = 'qwen4_exp_text'
NGRAMS = 'model.layers.0.ple.ple_embedding'
BUFFERS = ('layer_multipliers', 'ngram_heads_vocab_sizes', 'ngram_heads_offsets')


def shard(number):
  return f'{NGRAMS}.ngram_embedding.shard_{number}.weight'


def table_of(tensors):
  count = sum('.shard_' in name for name in tensors)
  return np.concatenate([tensors[shard(number)] for number in range(count)])


def fixture():
  """Its config, and its tensors by the names of a text model."""
  config, tensors = files_of(FAMILY)
  return config, {name.replace('language_model.', ''): one for name, one in tensors.items()}


@pytest.mark.parametrize(
  'model_type', ['qwen4_exp_text', pytest.param('qwen4_moe_text', marks=pytest.mark.slow)]
)
def test_the_published_config_builds_the_registered_model(model_type, tmp_path):
  (file := tmp_path / 'c.json').write_text(json.dumps(PUBLISHED | {'model_type': model_type}))
  job = job_of('HuggingFace', HF_MODEL=str(file))
  blueprint = Blueprint.of(job.task.model, seq_len=64)
  assert blueprint.parameters == 176_943_899_520
  tables = [spec.size for spec in blueprint.weights.values() if 'table_rows' in spec.axes]
  assert tables == [51_200_245_760]
  registered = job_of('Qwen38FlashNext').config.task.model
  assert model_identity(job.config.task.model) == model_identity(registered)


def test_an_export_keeps_the_published_fields():
  written = ExportConfig(job_of('HuggingFace', HF_MODEL=str(FILE))).fields
  changed = {field for field in PUBLISHED if written.get(field, '') != PUBLISHED[field]}
  added_later = {'mtp', 'mtp_num_hidden_layers', 'mtp_use_dedicated_embeddings'}
  assert changed == added_later | {'bos_token_id', 'pad_token_id'}


@pytest.mark.parametrize(
  'changes',
  [
    {'indexer_budget': 2047},
    {'indexer_compress_ratio': 2048},
    {'indexer_kv_heads': 2},
    {'indexer_n_heads': None},
    {'output_gate_type': 'tanh'},
    {'ple_layer_ids': [0]},
    {'ple_layer_ids': [4]},
    {'ple_layer_ids': [49]},
    {'eos_token_id': None},
    {'split_ngram_parts': 0},
    {'layer_types': ['sliding_attention'] * 48},
    {'mlp_only_layers': [1]},
  ],
  ids=lambda changes: str(changes)[:40],
)
def test_a_field_that_cannot_be_built_is_named(changes):
  with pytest.raises(UserError, match=next(iter(changes))):
    ModelConfig(PUBLISHED | changes)


def test_ngrams_beyond_the_last_layer_are_an_error():
  with pytest.raises(UserError, match='NGRAM_LAYERS has 1'):
    job_of('Qwen38FlashNext', NUM_LAYERS=1)


def test_ngrams_from_scratch_end_at_the_tokenizers_eos(tmp_path):
  name = chats.write_tokenizer(folder=tmp_path)
  for knobs in {'TOKENIZER': name}, {'VOCAB_SIZE': 512}:
    experiment = job_of('Qwen38FlashNext', **knobs).experiment
    assert tokenizers.load(experiment.TOKENIZER).eos_id == experiment.NGRAM_EOS_ID


def test_an_eos_outside_the_vocabulary_is_refused():
  job = job_of('HuggingFace', HF_MODEL=str(FIXTURES / FAMILY), NGRAM_EOS_ID=9999)
  with pytest.raises(UserError, match='EOS id of n-grams'):
    Blueprint.of(job.task.model, seq_len=8)


@pytest.mark.parametrize('knob', ['NGRAM_SEED', 'NGRAM_HEAD_ROWS'])
def test_the_hash_of_published_weights_cannot_be_changed(knob):
  changed = {'HF_MODEL': str(FIXTURES / FAMILY), knob: 7}
  assert getattr(job_of('HuggingFace', **changed, HF_WEIGHTS=False).experiment, knob) == 7
  with pytest.raises(UserError, match=f'{knob} cannot change'):
    job_of('HuggingFace', **changed)


def test_a_mesh_that_does_not_divide_the_table_is_refused():
  with pytest.raises(UserError, match="n-gram table's number of rows"):
    harness.imported(
      FIXTURES / FAMILY,
      devices=3,
      ICI_MESH_SHAPE={'fsdp': 3},
      GLOBAL_BATCH_SIZE=3,
      NGRAM_ROW_MULTIPLE=128,
    )


def test_ngrams_are_padded_by_the_text_models_first_eos():
  text = PUBLISHED | {'eos_token_id': [7, 8]}
  config = ModelConfig({'model_type': 'qwen4_exp', 'text_config': text, 'eos_token_id': [9, 7]})
  assert config.knobs['NGRAM_EOS_ID'] == 7


@pytest.mark.parametrize(('stops', 'written'), [([5], 33), ([5, 33], 33), ([33, 5], [33, 5])])
def test_other_stop_tokens_leave_the_ngrams_eos_first(stops, written, tmp_path):
  job = job_of('HuggingFace', HF_MODEL=str(FIXTURES / FAMILY), STOP_TOKENS=stops)
  export = Export(job, str(tmp_path))
  assert export._config['eos_token_id'] == written
  assert json.loads(export._files['generation_config.json'])['eos_token_id'] == stops


def test_the_shards_are_joined_in_numeric_order():
  expected = table_of(fixture()[1])
  table = PublishedModel(str(FIXTURES / FAMILY)).tensors[f'{NGRAMS}.ngram_embedding.weight']
  np.testing.assert_array_equal(table.fetch(), expected)
  np.testing.assert_array_equal(table.rows(range(17, 200)), expected[17:200])


def _without_a_shard(tensors):
  del tensors[shard(3)]


def _with_the_whole_table_too(tensors):
  tensors[f'{NGRAMS}.ngram_embedding.weight'] = table_of(tensors)


def _with_a_narrow_shard(tensors):
  tensors[shard(3)] = tensors[shard(3)][:, 1:].copy()


@pytest.mark.parametrize(
  ('damage', 'message'),
  [
    (_without_a_shard, r'ngram_embedding.weight .* has shape'),
    (_with_the_whole_table_too, 'both whole and in shards'),
    (_with_a_narrow_shard, 'shard_3.weight differs in width'),
  ],
)
def test_a_damaged_table_is_refused(damage, message, tmp_path):
  config, tensors = fixture()
  damage(tensors)
  with pytest.raises(UserError, match=message):
    harness.imported(write_model(tmp_path / 'model', config, tensors))


@pytest.mark.parametrize('name', BUFFERS)
def test_a_constant_of_the_hash_that_was_cast_to_floats_is_refused(name, tmp_path):
  config, tensors = fixture()
  tensors[f'{NGRAMS}.{name}'] = tensors[f'{NGRAMS}.{name}'].astype(np.float32)
  with pytest.raises(UserError, match=f'{name} .* float32'):
    harness.imported(write_model(tmp_path / 'model', config, tensors))


@pytest.mark.slow
def test_fresh_weights_have_transformers_constants_whatever_the_exports_dtype(tmp_path):
  run = harness.imported(FIXTURES / FAMILY, HF_WEIGHTS=False)
  run.export(tmp_path, dtype='bfloat16')
  names, written, theirs = (
    [f'{NGRAMS}.{n}' for n in BUFFERS],
    harness.read_tensors(tmp_path),
    fixture()[1],
  )
  assert theirs[names[0]].max() > 2**53  # Even a float64 would round it.
  harness.assert_same_arrays(*({name: each[name] for name in names} for each in (written, theirs)))


@pytest.mark.slow
def test_a_sharded_table_goes_in_and_out_a_block_of_rows_at_a_time(tmp_path, monkeypatch):
  config, tensors = fixture()
  folder = write_model(tmp_path / 'model', config | {'split_ngram_parts': 5}, tensors)
  monkeypatch.setattr(assembling, 'BLOCK_SIZE', 150)
  run = harness.imported(folder, devices=4, ICI_MESH_SHAPE={'fsdp': 2, 'expert': 2})
  table = table_of(tensors).astype(np.float32)
  [weight] = (weight for path, weight in run.weights.items() if path.endswith('ngrams.table'))
  assert weight.addressable_data(0).size == table.size // 4

  sizes, to_host = [], transfer.to_host

  def counted(array, index=()):
    values = to_host(array, index)
    sizes.extend([values.nbytes] if array is weight else [])
    return values

  monkeypatch.setattr(transfer, 'to_host', counted)
  monkeypatch.setattr(transfer, '_BLOCK_BYTES', 600)
  run.export(tmp_path / 'out', trained=True)
  written = harness.read_tensors(tmp_path / 'out')
  assert sum('.shard_' in name for name in written) == 5
  np.testing.assert_array_equal(table_of(written), table)
  assert max(sizes) <= 600 and sum(sizes) == table.nbytes


@pytest.mark.slow
def test_a_merged_export_has_a_table_that_trained_under_lora(tmp_path):
  targets = ['ngram_embedding', 'value_proj', 'input_mix_weight_up', 'index_qk_proj']
  run = harness.imported(FIXTURES / FAMILY, LORA_RANK=2, LORA_TARGETS=targets)
  before, rng = run.logprobs(), np.random.default_rng(0)
  for path in run.program.blueprint.adapter_paths:
    run.weights[path] += rng.normal(0, 0.1, run.weights[path].shape).astype(np.float32)
  assert np.abs(run.logprobs() - before).max() > 0.1
  run.export(tmp_path, trained=True)
  assert not np.allclose(table_of(harness.read_tensors(tmp_path)), table_of(fixture()[1]))
  np.testing.assert_allclose(harness.imported(tmp_path).logprobs(), run.logprobs(), atol=1e-4)


@pytest.mark.slow
def test_an_export_keeps_the_published_prediction_layer(tmp_path):
  config, tensors = fixture()
  config |= {name: PUBLISHED[name] for name in ('mtp', 'mtp_num_hidden_layers')}
  kept = {'mtp.layers.0.mlp.gate.weight': np.ones((8, 24), np.float32)}
  harness.imported(write_model(tmp_path / 'model', config, tensors | kept)).export(tmp_path / 'out')
  harness.assert_same_arrays(harness.read_tensors(tmp_path / 'out'), tensors | kept)
  written = harness.read_config(tmp_path / 'out')
  assert (written['mtp_num_hidden_layers'], written['mtp']) == (1, PUBLISHED['mtp'])
