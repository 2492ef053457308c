import subprocess
import sys

from paxml_moe.experiments.families.kimi import KimiK2
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.hf.published import ModelConfig
from paxml_moe.hf.settings import Settings


def test_a_script_that_imports_only_a_familys_templates_finds_its_format():
  script = """
from paxml_moe.experiments.families.qwen3 import Qwen3Moe30B
from paxml_moe.hf import formats
print(formats.for_experiment(Qwen3Moe30B()).model_type)
"""
  assert subprocess.check_output([sys.executable, '-c', script], text=True).strip() == 'qwen3_moe'


def test_an_omitted_field_takes_the_formats_default_or_else_the_familys_value():
  class Family(MoeTransformer):
    NUM_LAYERS, MODEL_DIMS, NUM_HEADS, NUM_EXPERTS = 7, 96, 6, 5

  class Format(MoeFormat):
    family = Family
    defaults = MoeFormat.defaults | {'hidden_size': 48, 'num_experts': 3}

  given = {'num_attention_heads': 2, 'max_position_embeddings': 64}
  knobs = Format().read(Settings(given, Format.defaults))
  expected = {'NUM_LAYERS': 7, 'MODEL_DIMS': 48, 'NUM_HEADS': 2, 'NUM_EXPERTS': 3}
  assert knobs.items() >= expected.items()


def test_a_format_inherits_its_parents_defaults_whatever_its_own_family():
  assert ModelConfig({'model_type': 'kimi_k2'}).knobs['NUM_EXPERTS'] == 256 != KimiK2.NUM_EXPERTS
