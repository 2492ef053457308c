"""The Hugging Face format of OLMoE."""

from typing import Any

from paxml_moe.experiments.families.olmoe import Olmoe
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.hf import formats
from paxml_moe.hf.settings import Settings


@formats.register
class OlmoeFormat(MoeFormat):
  model_type = 'olmoe'
  architecture = 'OlmoeForCausalLM'
  family = Olmoe
  defaults = MoeFormat.defaults | {
    'intermediate_size': 2048,
    'max_position_embeddings': 4096,
    'rms_norm_eps': 1e-5,
    'eos_token_id': 50_279,
    'attention_bias': False,
    'num_experts': 64,
    'norm_topk_prob': False,
    'router_aux_loss_coef': 0.01,
  }
  aliases = {'num_local_experts': 'num_experts'}
  fields = MoeFormat.fields | {'intermediate_size': 'EXPERT_DIMS', 'clip_qkv': 'QKV_LIMIT'}

  def read_attention(self, config: Settings) -> dict[str, Any]:
    # transformers sizes OLMoE's query and key norms from `hidden_size`, and ignores `head_dim`.
    config.require('head_dim', config.size('hidden_size') // config.size('num_attention_heads'))
    return super().read_attention(config)
