"""Quantized folders load as their values, multiplied out by plain formulas, do."""

import copy

import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.hf.published import PublishedModel
from tests.experiments import harness
from tests.experiments.harness import assert_same_arrays, imported, write_model
from tests.hf.quantized_models import INT4, KINDS, deepseek_v4, folders, int4, mxfp4


@pytest.mark.parametrize('kind', KINDS)
def test_it_loads_and_is_exported_as_its_plain_twin(kind, tmp_path):
  quantized, plain = folders(kind, tmp_path)
  run = imported(quantized)
  assert_same_arrays(run.weights, imported(plain).weights)
  run.export(tmp_path / 'out')
  assert_same_arrays(harness.read_tensors(tmp_path / 'out'), harness.read_tensors(plain))
  assert 'quantization_config' not in harness.read_config(tmp_path / 'out')


@pytest.mark.parametrize(
  ('quantize', 'quantization', 'changes', 'message'),
  [
    (mxfp4, None, {'w_scales': None}, 'lacks w_scales'),
    (mxfp4, None, {'w_scales': np.ones((2, 32, 1), np.uint8)}, r'need \[2, 32, 2\]'),
    (mxfp4, None, {'w': np.ones(1, np.float32)}, 'both plain and quantized'),
    (int4, None, {}, 'no quantization_config'),
    (int4, INT4, {'w_shape': np.array([32, 128], np.int32)}, r'stated \[32, 128\]'),
  ],
)
def test_parts_that_do_not_fit_are_refused(quantize, quantization, changes, message, tmp_path):
  stored = quantize('w', (2, 64, 32) if quantize is mxfp4 else (32, 64))[0] | changes
  config = {'model_type': 'llama', 'quantization_config': quantization}
  write_model(tmp_path / 'm', config, {n: one for n, one in stored.items() if one is not None})
  with pytest.raises(UserError, match=message):
    PublishedModel(str(tmp_path / 'm')).tensors['w'].fetch()


@pytest.mark.parametrize(
  ('part', 'field', 'value'),
  [
    ('weights', 'num_bits', 8),
    ('weights', 'symmetric', False),
    ('weights', 'strategy', 'block'),
    ('weights', 'actorder', 'group'),
    ('group', 'format', 'int-quantized'),
    ('whole', 'format', 'marlin-24'),
  ],
)
def test_another_compressed_scheme_is_refused_by_name(part, field, value, tmp_path):
  whole = copy.deepcopy(INT4)
  group = whole['config_groups']['group_0']
  {'whole': whole, 'group': group, 'weights': group['weights']}[part][field] = value
  write_model(tmp_path / 'm', {'model_type': 'kimi_k2', 'quantization_config': whole})
  with pytest.raises(UserError, match=f'quantization_config: {field}='):
    PublishedModel(str(tmp_path / 'm'))


@pytest.mark.slow
def test_transformers_unpacks_the_same_mxfp4_model(tmp_path):
  import transformers

  def parameters(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype='float32', **options)
    return {name: one.float().numpy() for name, one in model.state_dict().items()}

  quantized, _ = folders('mxfp4', tmp_path)
  imported(quantized).export(tmp_path / 'out')
  expected = parameters(quantized, quantization_config=transformers.Mxfp4Config(dequantize=True))
  assert_same_arrays(parameters(tmp_path / 'out'), expected)


@pytest.mark.slow
def test_transformers_unpacks_the_same_fp4_experts():
  import torch
  from transformers.integrations.finegrained_fp8 import Fp8Dequantize

  stored, values = deepseek_v4('ffn.experts.0.w1.weight', (8, 64))
  codes, scales = stored.values()
  theirs = torch.tensor(codes), torch.tensor(scales.view(np.uint8)).view(torch.float8_e8m0fnu)
  np.testing.assert_array_equal(Fp8Dequantize(None)._dequantize_one(*theirs, torch.float32), values)
