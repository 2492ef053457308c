"""The Hugging Face format of GLM-4.5."""

from paxml_moe.experiments.families.glm import Glm4Moe
from paxml_moe.experiments.huggingface.formats.deepseek import BiasedRoutingFormat
from paxml_moe.hf import formats


@formats.register
class Glm4MoeFormat(BiasedRoutingFormat):
  model_type = 'glm4_moe'
  architecture = 'Glm4MoeForCausalLM'
  family = Glm4Moe
  defaults = BiasedRoutingFormat.defaults | {
    'num_key_value_heads': 8,
    'max_position_embeddings': 131_072,
    'rms_norm_eps': 1e-5,
    'partial_rotary_factor': 0.5,
    'attention_bias': False,
    'num_nextn_predict_layers': 1,
  }
  fields = BiasedRoutingFormat.fields | {'use_qk_norm': 'QK_NORM'}
