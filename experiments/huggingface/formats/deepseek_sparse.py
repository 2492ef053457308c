"""The Hugging Face format of DeepSeek V3.2."""

from collections.abc import Mapping
from typing import Any

from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.deepseek_sparse import DeepSeekV32
from paxml_moe.experiments.huggingface.formats.deepseek import DeepSeekV3Format
from paxml_moe.experiments.huggingface.transformer import read_kinds
from paxml_moe.hf import formats
from paxml_moe.hf.mapping import Rule, linear, norm, same, under
from paxml_moe.hf.settings import Settings

INDEXER_FIELDS = {
  'index_n_heads': 'INDEXER_HEADS',
  'index_head_dim': 'INDEXER_DIMS',
  'index_topk': 'INDEXER_TOP_K',
}


@formats.register
class DeepSeekV32Format(DeepSeekV3Format):
  model_type = 'deepseek_v32'
  architecture = 'DeepseekV32ForCausalLM'
  family = DeepSeekV32
  defaults = DeepSeekV3Format.defaults | {'max_position_embeddings': 163_840}
  aliases = DeepSeekV3Format.aliases | {'num_experts': 'n_routed_experts'}
  fields = DeepSeekV3Format.fields | INDEXER_FIELDS
  fixed = DeepSeekV3Format.fixed | {'rope_interleave': True}  # transformers ignores it for V3.2.

  def read(self, config: Settings) -> dict[str, Any]:
    config.size('q_lora_rank')
    read_kinds(config, 'layer_types', {'indexed_attention': 'indexed'})
    values = super().read(config) | {'ROPE_PAIRING': 'adjacent'}
    kinds = read_kinds(config, 'mlp_layer_types', {'dense': 'dense', 'sparse': 'moe'})
    if kinds is None:
      return values
    dense = kinds.index('moe') if 'moe' in kinds else len(kinds)
    pattern = patterns.period_of(kinds) if 'dense' in kinds[dense:] else ['moe']
    return values | {'FIRST_DENSE_LAYERS': dense, 'FFN_PATTERN': pattern}

  def write(self, experiment: Any) -> dict[str, Any]:
    layers = range(experiment.NUM_LAYERS)
    kinds = ['sparse' if experiment.is_moe(layer) else 'dense' for layer in layers]
    return super().write(experiment) | {'mlp_layer_types': kinds}

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    kinds = ['indexed_attention'] * fields['num_hidden_layers']
    return super().other_spellings(fields, source) | {'layer_types': kinds}

  def mixer_tensors(self) -> list[Rule]:
    return super().mixer_tensors() + under(
      'self_attn.indexer',
      'mixer.indexer',
      linear('wq_b', 'query'),
      linear('wk', 'key'),
      norm('k_norm', 'key_norm'),
      same('k_norm.bias', 'key_norm.bias'),
      linear('weights_proj', 'head_weights'),
    )
