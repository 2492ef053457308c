"""What is particular to the configs of GLM-4.7-Flash and GLM-5."""

import json
import pathlib

import pytest

from paxml_moe.config import knobs
from paxml_moe.config.identity import model_identity
from paxml_moe.errors import UserError
from paxml_moe.hf.export_config import ExportConfig
from paxml_moe.hf.published import ModelConfig
from paxml_moe.model.blueprint import Blueprint
from tests.experiments.harness import job_of

CONFIGS = pathlib.Path(__file__).parent / 'configs'


def letters(**fields):
  """Each layer's kind of indexer, F or S, in a model of eight layers with these fields."""
  config = ModelConfig({'model_type': 'glm_moe_dsa', 'num_hidden_layers': 8, **fields})
  experiment = knobs.with_values(config.format.family, config.knobs, 'the config')()
  return ''.join(kind[0].upper() for kind in experiment.indexer_kinds())


@pytest.mark.parametrize(
  ('name', 'experiment', 'parameters', 'blocks'),
  [
    ('glm-4.7-flash', 'Glm47Flash', 29_943_390_976, 2),
    ('glm-5.2', 'Glm52Sparse', 743_377_000_704, 6),
  ],
)
def test_a_published_config_builds_the_registered_model(name, experiment, parameters, blocks):
  job = job_of('HuggingFace', HF_MODEL=str(file := CONFIGS / f'{name}.json'))
  blueprint = Blueprint.of(job.task.model, seq_len=64)
  assert blueprint.parameters == parameters
  assert len(blueprint.stacks) == blocks  # All other layers repeat these, in scans.
  registered = job_of(experiment).config.task.model
  assert model_identity(job.config.task.model) == model_identity(registered)

  source, written = json.loads(file.read_text()), ExportConfig(job).fields
  changed = {field for field in source if written.get(field, '') != source[field]}
  assert changed == {'eos_token_id', 'pad_token_id', 'num_nextn_predict_layers'}  # Added later.


@pytest.mark.parametrize(
  ('fields', 'expected'),
  [
    ({}, 'FFFFFFFF'),
    ({'index_topk_freq': 0}, 'FFFFFFFF'),
    ({'index_topk_freq': 3}, 'FFSSFSSF'),
    ({'index_topk_freq': 4, 'index_skip_topk_offset': 3}, 'FFFSSSFS'),
    ({'index_topk_pattern': 'FSSFFSFFS'}, 'FSSFFSFF'),
    ({'index_topk_pattern': ['full'] + ['shared'] * 7}, 'FSSSSSSS'),
    ({'indexer_types': ['full'] * 7 + ['shared']}, 'FFFFFFFS'),
  ],
)
def test_each_spelling_of_the_shared_layers_is_read(fields, expected, caplog):
  assert letters(**fields) == expected
  assert not caplog.text


@pytest.mark.parametrize(
  ('fields', 'loser'),
  [
    ({'index_topk_pattern': 'FS' * 4, 'index_topk_freq': 3}, 'index_topk_freq'),
    (
      {'indexer_types': ['full', 'shared'] * 4, 'index_topk_pattern': 'F' * 8},
      'index_topk_pattern',
    ),
  ],
)
def test_a_spelling_that_loses_is_reported(fields, loser, caplog):
  assert letters(**fields) == 'FSFSFSFS'
  assert caplog.messages[0].startswith(loser)


@pytest.mark.parametrize(
  'fields',
  [
    {'index_topk_pattern': 'SFFFFFFF'},
    {'index_topk_pattern': 'FSFS'},
    {'index_topk_pattern': 'FSFSFSFX'},
    {'indexer_types': ['full'] * 7 + ['none']},
    {'index_skip_topk_offset': 0, 'index_topk_freq': 2},
    {'indexer_rope_interleave': False},
    {'rope_interleave': False},
    {'moe_router_dtype': 'bfloat16'},
    {'mlp_bias': True},
  ],
  ids=str,
)
def test_a_field_that_cannot_be_built_is_named(fields):
  with pytest.raises(UserError, match=next(iter(fields))):
    letters(**fields)


@pytest.mark.parametrize('pattern', [['shared', 'full'], ['own'], []])
def test_a_bad_pattern_of_indexers_is_named(pattern):
  with pytest.raises(UserError, match='INDEXER_PATTERN'):
    job_of('Glm52Sparse', FIRST_INDEXER_LAYERS=0, INDEXER_PATTERN=pattern)


@pytest.mark.parametrize(
  ('pattern', 'expected'),
  [
    (['full'], 'FFFFFFFF'),
    (['shared'], 'FFSSSSSS'),
    (['full', 'shared', 'shared'], 'FFFSSFSS'),
    (['shared', 'full', 'full'], 'FFSFFSFF'),
  ],
)
def test_an_export_says_the_same_to_an_engine_that_ignores_indexer_types(pattern, expected):
  fields = ExportConfig(job_of('Glm52Sparse', NUM_LAYERS=8, INDEXER_PATTERN=pattern)).fields
  assert fields['indexer_rope_interleave'] is True
  assert letters(**fields) == letters(**fields | {'indexer_types': None}) == expected


def test_an_imported_pattern_goes_on_in_a_deeper_model():
  job = job_of('HuggingFace', HF_MODEL=str(CONFIGS / 'glm-5.2.json'), NUM_LAYERS=83)
  kinds = job.experiment.indexer_kinds()
  assert [at for at, kind in enumerate(kinds) if kind == 'full'] == [0, 1, *range(2, 83, 4)]


def test_a_shared_layer_counts_the_flops_of_its_selected_keys_and_of_no_indexer():
  def flops(*pattern):
    job = job_of('Glm52Sparse', NUM_LAYERS=3, INDEXER_PATTERN=list(pattern), INDEXER_TOP_K=4)
    return Blueprint.of(job.task.model, seq_len=16).flops_per_row

  projections, pairs = 2048 * 32 * 128 + 6144 * (128 + 32), 16 * 17 // 2
  assert flops('full') - flops('shared') == 2 * (16 * projections + pairs * 32 * 128)


def test_flash_reports_that_it_ignores_the_count_of_dense_layers(caplog):
  ModelConfig({'model_type': 'glm4_moe_lite', 'first_k_dense_replace': 1})
  assert not caplog.text
  config = ModelConfig({'model_type': 'glm4_moe_lite', 'first_k_dense_replace': 3})
  assert config.knobs['FIRST_DENSE_LAYERS'] == 1
  assert 'first_k_dense_replace=3 has no effect' in caplog.text
