"""The Hugging Face formats of Qwen3 and Qwen3-MoE."""

from typing import Any

from paxml_moe.experiments.families.qwen3 import Qwen3, Qwen3Moe
from paxml_moe.experiments.huggingface.formats import qwen2
from paxml_moe.hf import formats
from paxml_moe.hf.settings import Settings


@formats.register
class Qwen3Format(qwen2.WindowFormat):
  model_type = 'qwen3'
  architecture = 'Qwen3ForCausalLM'
  family = Qwen3
  upcycled_as = 'qwen3_moe'
  defaults = qwen2.Qwen2Format.defaults | {'head_dim': 128, 'attention_bias': False}
  inert = qwen2.WindowFormat.inert | {'use_qk_norm'}  # Qwen3 always norms queries and keys.


@formats.register
class Qwen3MoeFormat(qwen2.SparseStepFormat):
  model_type = 'qwen3_moe'
  architecture = 'Qwen3MoeForCausalLM'
  family = Qwen3Moe
  defaults = qwen2.QWEN_DEFAULTS | {
    'num_hidden_layers': 24,
    'num_key_value_heads': 4,
    'attention_bias': False,
    'sliding_window': 4096,
    'decoder_sparse_step': 1,
    'norm_topk_prob': False,
    'router_aux_loss_coef': 0.001,
  }
  aliases = {'num_local_experts': 'num_experts'}
  # Qwen3-MoE always norms queries and keys, and a sliding window applies to all its layers.
  inert = qwen2.SparseStepFormat.inert | {'use_qk_norm', 'max_window_layers'}

  def read_attention(self, config: Settings) -> dict[str, Any]:
    return super().read_attention(config) | {'SLIDING_WINDOW': qwen2.read_window(config)}

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | qwen2.write_window(experiment)
