"""What is particular to Nemotron 3: its configs, its prediction layer and its adapters."""

import copy
import json
import math
import pathlib

import fiddle as fdl
import numpy as np
import pytest

from paxml_moe.config.identity import model_identity
from paxml_moe.cost_model.workload import Workload
from paxml_moe.errors import UserError
from paxml_moe.experiments.families.nemotron import NemotronH
from paxml_moe.hf.export import Export
from paxml_moe.hf.export_config import ExportConfig
from paxml_moe.hf.published import ModelConfig
from paxml_moe.model.blueprint import Blueprint
from tests.experiments import harness
from tests.experiments.harness import INPUT_IDS, SEGMENT_IDS, imported, job_of, read_tensors

CONFIGS, FIXTURE = pathlib.Path(__file__).parent / 'configs', harness.FIXTURES / 'nemotron_h'
MINI = {'mini': True, 'ICI_MESH_SHAPE': {}}


def knobs_of(**fields):
  return ModelConfig({'model_type': 'nemotron_h', **fields}).knobs


@pytest.mark.parametrize(
  ('name', 'parameters', 'blocks'),
  [
    ('nemotron-3-nano-30b-a3b', 31_577_937_344, 14),
    pytest.param('nemotron-3-super-120b-a12b', 120_668_687_360, 24, marks=pytest.mark.slow),
  ],
)
def test_a_published_config_has_its_size_and_is_exported_as_it_came(name, parameters, blocks):
  job = job_of('HuggingFace', HF_MODEL=str(file := CONFIGS / f'{name}.json'))
  blueprint = Blueprint.of(job.task.model, seq_len=64)
  assert blueprint.parameters == parameters
  assert len(blueprint.stacks) <= blocks  # All other layers repeat these, in scans.
  source, written = json.loads(file.read_text()), ExportConfig(job).fields
  changed = {field for field in source if written.get(field, '') != source[field]}
  assert changed <= {'bos_token_id', 'eos_token_id', 'pad_token_id', 'num_nextn_predict_layers'}


def test_the_registered_experiment_is_the_published_model():
  published = job_of('HuggingFace', HF_MODEL=str(CONFIGS / 'nemotron-3-super-120b-a12b.json'))
  registered = job_of('Nemotron3Super120B')
  assert model_identity(published.config.task.model) == model_identity(registered.config.task.model)


@pytest.mark.parametrize(
  'fields',
  [
    {'hybrid_override_pattern': 'M*E-M*', 'num_hidden_layers': 6},
    {'layers_block_type': ['mamba', 'attention', 'moe', 'mlp', 'mamba', 'attention']},
    {'layer_types': ['linear_attention', 'full_attention', 'moe', 'mlp', 'mamba', 'attention']},
  ],
)
def test_the_layers_may_be_spelt_in_several_ways(fields):
  assert knobs_of(**fields).items() >= {'NUM_LAYERS': 6, 'LAYER_PATTERN': 'M*E-'}.items()


@pytest.mark.parametrize('top', [math.inf, 1e308, {'__float__': 'Infinity'}])
def test_the_time_step_may_have_no_upper_limit(top):
  knobs = knobs_of(time_step_limit=[0.25, top])
  assert (knobs['MAMBA_MIN_TIME_STEP'], knobs['MAMBA_MAX_TIME_STEP']) == (0.25, None)


@pytest.mark.parametrize(
  'fields',
  [
    {'hybrid_override_pattern': 'MX'},
    {'hybrid_override_pattern': ''},
    {'layers_block_type': ['mamba', 'rnn']},
    {'layers_block_type': ['mamba'], 'hybrid_override_pattern': 'E'},
    {'num_hidden_layers': 3, 'hybrid_override_pattern': 'ME'},
    {'time_step_limit': [0.0]},
    {'time_step_limit': [0.0, 'high']},
    {'mtp_hybrid_override_pattern': 'ME'},
    {'mtp_layers_block_type': ['mamba', 'moe']},
    {'num_nextn_predict_layers': 2},
    {'sliding_window': 8},
    {'attention_bias': True},
    {'n_shared_experts': 2},
    {'tie_word_embeddings': True},
  ],
  ids=str,
)
def test_a_field_that_is_wrong_or_that_transformers_would_ignore_is_refused(fields):
  with pytest.raises(UserError, match=next(iter(fields))):
    knobs_of(**fields)


@pytest.mark.parametrize(
  'settings',
  [
    {'ROPE_THETA': 7.0},
    {'FFN_PATTERN': ['dense']},
    {'ATTENTION_PATTERN': ['full']},
    {'HIDDEN_DIMS': 64},
    {'LAYER_PATTERN': 'MX'},
    {'MAMBA_MAX_TIME_STEP': 0.0},
    {'MAMBA_MIN_TIME_STEP': 2.0, 'MAMBA_MAX_TIME_STEP': 1.0},
  ],
  ids=str,
)
def test_a_setting_that_cannot_take_effect_is_an_error(settings):
  with pytest.raises(UserError, match=next(iter(settings))):
    job_of('Nemotron3Super120B', **settings, NUM_LAYERS=9)


def test_a_latent_without_its_projections_is_refused():
  class Bare(NemotronH):
    def moe(self, layer):
      return fdl.copy_with(super().moe(layer), latent_linear_tpl=None)

  with pytest.raises(UserError, match='both latent_dims and latent_linear_tpl'):
    Blueprint.of(job_of(Bare, **MINI).task.model, seq_len=8)


def test_an_export_updates_each_spelling_of_what_has_changed():
  settings = {'LAYER_PATTERN': 'EM', 'NUM_LAYERS': 3, 'MAMBA_MAX_TIME_STEP': None}
  job = job_of('HuggingFace', HF_MODEL=str(FIXTURE), **settings)
  expected = {
    'hybrid_override_pattern': 'EME',
    'layers_block_type': ['moe', 'linear_attention', 'moe'],
    'num_hidden_layers': 3,
    'time_step_limit': [0.3, {'__float__': 'Infinity'}],
  }
  assert ExportConfig(job).fields.items() >= expected.items()


@pytest.mark.slow
def test_the_cost_model_counts_tokens_at_the_latents_width():
  work = Workload(job_of('Nemotron3Super120B', **MINI).program(1))
  assert work.routed_bytes / work.token_bytes == 48 / 64
  (routed,) = (one for one in work.activations if 'routed_output' in one.names)
  # Saving it spares the down projections of two layers, for a token's two experts.
  assert routed.flops == work.seq_len * 2 * 2 * (2 * 32 * 48)


@pytest.fixture(scope='module')
def predicting(tmp_path_factory):
  """The fixture with a random prediction layer, and its export."""
  run, random = imported(FIXTURE, MTP_DEPTH=1), np.random.default_rng(0)
  for path in (path for path in run.weights if path.startswith('mtp_')):  # No gain stays at 1.
    run.weights[path] += 0.2 * random.standard_normal(run.weights[path].shape, np.float32)
  run.export(folder := tmp_path_factory.mktemp('predicting'), trained=True, max_file_bytes=20_000)
  return run, folder


@pytest.mark.slow
@pytest.mark.parametrize('loaded', [0, 1])
def test_an_export_has_the_prediction_layer_whether_or_not_it_was_loaded(
  loaded, predicting, tmp_path
):
  run = imported(predicting[1], MTP_DEPTH=loaded, SEED=5)
  run.export(tmp_path, trained=True)
  harness.assert_same_arrays(read_tensors(tmp_path), read_tensors(predicting[1]))
  assert harness.read_config(tmp_path)['num_nextn_predict_layers'] == 1


@pytest.mark.slow
def test_the_prediction_layer_is_two_of_transformers_layers_under_vllms_names(predicting, oracle):
  """transformers does not run this layer, so here it is put together from the model's own."""
  (run, folder), torch = predicting, oracle.torch
  model, stored = oracle.load(folder), read_tensors(folder)
  rest = {name: torch.tensor(one) for name, one in stored.items() if name.startswith('mtp.')}

  def loaded(module, prefix):
    def tensor(name):
      if '.experts.' not in name:
        return rest.pop(f'{prefix}.{name}')
      each = (name.replace('.experts.', f'.experts.{at}.') for at in range(12))
      return torch.stack([rest.pop(f'{prefix}.{one}.weight') for one in each])

    module = copy.deepcopy(module)
    module.load_state_dict({name: tensor(name) for name in module.state_dict()})
    return module

  attention, experts = (loaded(model.model.layers[at + 1], f'mtp.layers.{at}') for at in (0, 1))
  enorm, hnorm, final = (
    loaded(model.model.norm_f, f'mtp.layers.{name}')
    for name in ('0.enorm', '0.hnorm', '1.final_layernorm')
  )
  projection, losses = rest.pop('mtp.layers.0.eh_proj.weight'), []
  assert not rest
  for *_, tokens in oracle.documents(INPUT_IDS, SEGMENT_IDS):
    hidden = model.model(tokens[None], use_cache=False).last_hidden_state[:, :-2]
    both = torch.cat([enorm(model.model.embeddings(tokens[None, 1:-1])), hnorm(hidden)], -1)
    logits = model.lm_head(final(experts(attention(both @ projection.T))))[0]
    losses.append(torch.nn.functional.cross_entropy(logits, tokens[2:], reduction='none'))
  (ours,) = run.gradients()[1].mtp_losses.values()
  np.testing.assert_allclose(ours.compute(), torch.cat(losses).mean().item(), rtol=1e-5)


def adapter_files(tmp_path, reader, **settings):
  job = job_of('HuggingFace', HF_MODEL=str(FIXTURE), LORA_RANK=2, **settings)
  return Export(job, str(tmp_path)).adapter_files(job.program(1).blueprint, reader)


@pytest.mark.parametrize(
  ('name', 'settings'),
  [('HuggingFace', {'HF_MODEL': str(FIXTURE)}), ('Nemotron3Super120B', MINI | {'NUM_LAYERS': 3})],
)
def test_lora_adapts_every_matrix_but_the_router_and_mambas_output(name, settings):
  blueprint = job_of(name, LORA_RANK=2, **settings).program(1).blueprint
  matrices = {path for path, spec in blueprint.weights.items() if spec.matrix}
  left = {blueprint.layer_names(path)[0] for path in matrices - blueprint.adapters.keys()}
  assert {one for one in left if '.router.' not in one} == {'layers.0.mixer.output.kernel'}


@pytest.mark.parametrize('targets', [['out_proj'], ['attention', 'out_proj']], ids=str)
def test_mambas_output_is_adapted_by_name_and_then_peft_cannot_take_it(targets, tmp_path):
  with pytest.raises(UserError, match=r'PEFT refuses .*layers\.0\.mixer\.out_proj'):
    adapter_files(tmp_path, 'peft', LORA_TARGETS=targets)
