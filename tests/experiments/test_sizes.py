"""The registered experiments have exactly the sizes of the published models."""

import pytest

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Job, Overrides
from paxml_moe.errors import UserError
from paxml_moe.hf.export_config import ExportConfig
from paxml_moe.model.blueprint import Blueprint
from tests.experiments import harness

experiments.register_all()


def job_of(name, **knobs):
  return Job.create(experiment_registry.get(name), Overrides.of(knobs), num_devices=8)


# Parameters as transformers counts them, and stored values that it does not count.
@pytest.mark.parametrize(
  ('name', 'knobs', 'parameters', 'buffers'),
  [
    ('SmolLM2', {}, 134_515_008, 0),
    ('Mistral7B', {}, 7_241_732_096, 0),
    ('Mixtral8x7B', {}, 46_702_792_704, 0),
    ('Llama4Explicit16EZero1', {}, 107_769_861_120, 0),
    ('Llama4Explicit128E', {}, 400_711_848_960, 0),
    ('Qwen3Dense8B', {}, 8_190_735_360, 0),
    ('Qwen3Moe30B', {}, 30_532_122_624, 0),
    ('Qwen3CustomMoe30B', {}, 30_348_048_384, 0),
    ('Qwen3Next80B', {}, 79_674_391_296, 0),
    ('Qwen35Dense', {}, 8_953_803_264, 0),
    ('Qwen35Dense', {'VOCAB_SIZE': 512}, 6_923_760_128, 0),
    ('Qwen35Dense', {'VOCAB_SIZE': 512, 'SHARED_EXPERTS': 1}, 11_755_729_408, 0),
    ('Qwen35Moe35B', {}, 34_660_610_688, 0),
    ('Qwen4Moe67B', {}, 67_347_848_832, 0),
    ('Qwen38FlashNext', {}, 176_943_899_520, 2 * 3 + 16 + 16),
    ('DeepSeekV2Lite', {}, 15_706_484_224, 0),
    ('DeepSeekV3Ring3D', {}, 671_026_404_352, 14_848),
    ('DeepSeekV32Sparse', {}, 671_877_929_216, 14_848),
    ('DeepSeekV4Flash', {}, 284_332_230_231, 10_240 + 2_327_040),
    ('DeepSeekCustomMhc', {}, 428_491_844, 80),
    ('DeepSeekCustomMhc', {'MHC_EXPANSION_RATE': 1}, 427_262_720, 80),
    ('Glm47Flash', {}, 29_943_390_976, 46 * 64),
    ('Glm52Sparse', {}, 743_377_000_704, 75 * 256),
    ('Glm52Sparse', {'INDEXER_PATTERN': ['full']}, 743_911_199_232, 75 * 256),
    ('Gemma4Moe26B', {}, 25_233_141_760, 30),
    ('EnvyTest', {}, 57_576, 0),
    ('EnvySwitchBase', {}, 22_077_958_656, 0),
    ('EnvySwitchLarge', {}, 78_386_454_528, 0),
    ('EnvySwitchXxl', {}, 396_486_064_128, 0),
  ],
)
def test_sizes_are_the_published_ones(name, knobs, parameters, buffers):
  blueprint = Blueprint.of(job_of(name, **knobs).task.model, seq_len=64)
  assert blueprint.parameters == parameters
  assert sum(spec.size for spec in blueprint.weights.values()) - parameters == buffers


@pytest.mark.slow
@pytest.mark.parametrize('name', harness.EXPERIMENTS.values())
def test_transformers_counts_as_many_parameters(name):
  from tests.experiments.oracle import torch, transformers

  job = job_of(name)
  config = transformers.AutoConfig.for_model(**ExportConfig(job).fields)
  with torch.device('meta'):
    model = transformers.AutoModelForCausalLM.from_config(config)
  assert Blueprint.of(job.task.model, seq_len=64).parameters == model.num_parameters()


@pytest.mark.parametrize(
  ('name', 'knob', 'value'),
  [
    ('Qwen35Dense', 'NUM_EXPERTS', 4),
    ('Qwen35Dense', 'SLIDING_WINDOW', 8),
    ('Qwen4Moe67B', 'MHC_EXPANSION_RATE', 2),
    ('Qwen4Moe67B', 'NGRAM_SIZE', 4),
    ('DeepSeekV2Lite', 'NUM_KV_HEADS', 4),
    ('Qwen3Moe30B', 'HIDDEN_DIMS', 64),
    ('Llama4Explicit128E', 'ATTENTION_PATTERN', ['sliding']),
  ],
)
def test_a_setting_that_the_family_would_ignore_is_an_error(name, knob, value):
  with pytest.raises(UserError, match=knob):
    job_of(name, **{knob: value})
