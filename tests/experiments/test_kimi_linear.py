"""What is particular to the configs of Kimi Linear."""

import json
import pathlib

import pytest

from paxml_moe.config.identity import model_identity
from paxml_moe.errors import UserError
from paxml_moe.hf.export import Export
from paxml_moe.hf.export_config import ExportConfig
from paxml_moe.hf.published import ModelConfig
from paxml_moe.model.blueprint import Blueprint
from tests.experiments.harness import FIXTURES, job_of

FILE = pathlib.Path(__file__).parent / 'configs/kimi-linear-48b-a3b.json'
PUBLISHED = json.loads(FILE.read_text())
NESTED = PUBLISHED['linear_attn_config']


def test_the_published_config_builds_the_registered_model():
  job = job_of('HuggingFace', HF_MODEL=str(FILE))
  assert Blueprint.of(job.task.model, seq_len=64).parameters == 49_122_675_072
  registered = job_of('KimiLinear48B').config.task.model
  assert model_identity(job.config.task.model) == model_identity(registered)


def test_a_model_trained_from_scratch_has_the_published_fields():
  written = ExportConfig(job_of('KimiLinear48B')).fields
  changed = {field for field in PUBLISHED if written.get(field, '') != PUBLISHED[field]}
  assert changed == {'head_dim', 'rope_theta', 'model_max_length'}


def test_both_names_of_the_length_follow_a_longer_run(tmp_path):
  job = job_of('HuggingFace', HF_MODEL=str(FIXTURES / 'kimi_linear'), MAX_SEQ_LEN=96)
  written = Export(job, str(tmp_path))._config
  assert written['model_max_length'] == written['max_position_embeddings'] == 96


@pytest.mark.parametrize(
  ('changes', 'message'),
  [
    ({'attn_res_block_size': 12, 'hidden_act': 'situ'}, 'Kimi K3'),
    ({'linear_attn_config': NESTED | {'gate_lower_bound': -5.0}}, 'gate_lower_bound'),
    ({'linear_attn_config': NESTED | {'full_attn_layers': [3, 7]}}, 'layers 1 to 27 once'),
    ({'linear_attn_config': {'kda_layers': [*range(1, 28)]}}, 'needs both'),
    ({'layer_types': ['full_attention'] * 27}, 'different layers'),
    ({'mla_use_nope': False}, 'mla_use_nope'),
    ({'moe_router_activation_func': 'softmax'}, 'moe_router_activation_func'),
    ({'tie_word_embeddings': True}, 'tie_word_embeddings'),
  ],
)
def test_another_model_of_this_type_is_refused(changes, message):
  with pytest.raises(UserError, match=message):
    ModelConfig(PUBLISHED | changes)


@pytest.mark.parametrize('settings', [{'ROPE_THETA': 7.0}, {'ROPE_PAIRING': 'halves'}], ids=str)
def test_a_setting_of_rope_is_an_error(settings):
  with pytest.raises(UserError, match=next(iter(settings))):
    job_of('KimiLinear48B', **settings)
