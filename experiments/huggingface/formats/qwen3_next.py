"""The Hugging Face formats of Qwen3-Next and Qwen3.5."""

from typing import Any

from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.qwen3_next import Qwen3Next, Qwen35, Qwen35Moe
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.formats import qwen
from paxml_moe.experiments.huggingface.transformer import MoeFormat, TransformerFormat
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import AdapterLayout
from paxml_moe.hf.mapping import Rule, linear, norm, same, under
from paxml_moe.hf.prediction_layout import PredictionLayout
from paxml_moe.hf.settings import Settings


class _HybridFormat(TransformerFormat):
  defaults = qwen.QWEN_DEFAULTS | {
    'num_key_value_heads': 2,
    'head_dim': 256,
    'attention_bias': False,
    'partial_rotary_factor': 0.25,
    'full_attention_interval': 4,
  }
  # The recurrent state is always float32, and the output gate is always SiLU (also called swish).
  inert = MoeFormat.inert | {'mamba_ssm_dtype', 'output_gate_type'}
  fields = qwen.GatedSharedFormat.fields | {
    'linear_num_key_heads': 'DELTA_KEY_HEADS',
    'linear_num_value_heads': 'DELTA_VALUE_HEADS',
    'linear_key_head_dim': 'DELTA_KEY_DIMS',
    'linear_value_head_dim': 'DELTA_VALUE_DIMS',
    'linear_conv_kernel_dim': 'DELTA_CONV_WIDTH',
  }
  fixed = MoeFormat.fixed | {'attn_output_gate': True}
  prediction = PredictionLayout(
    fields=('mtp_num_hidden_layers', 'mtp_use_dedicated_embeddings', 'mtp_layer_types'),
    block='mtp.layers.{depth}',
    parts={
      'embedding_norm': 'mtp.pre_fc_norm_embedding',
      'hidden_norm': 'mtp.pre_fc_norm_hidden',
      'projection': 'mtp.fc',
      'final_norm': 'mtp.norm',
    },
    most=1,
  )

  def read_attention(self, config: Settings) -> dict[str, Any]:
    config.require('output_gate_type', 'silu', 'swish')
    interval = config.size('full_attention_interval')
    kinds = self.read_layer_types(config, lambda at: 'linear' if (at + 1) % interval else 'full')
    return super().read_attention(config) | {'ATTENTION_PATTERN': patterns.period_of(kinds)}

  def write(self, experiment: Any) -> dict[str, Any]:
    kinds = transformer.layer_types(experiment)
    fields = super().write(experiment) | {'layer_types': kinds}
    # SGLang reads `full_attention_interval`, not `layer_types`. If the full-attention layers are
    # unevenly spaced, the field is omitted, so SGLang refuses the model instead of misbuilding it.
    if interval := transformer.interval_of([kind == 'full_attention' for kind in kinds]):
      fields['full_attention_interval'] = interval
    return fields

  def mixer_tensors(self) -> list[Rule]:
    taps = ('query_conv', 'key_conv', 'value_conv')
    query = linear('q_proj', 'query', 'gate', per_head=True)
    return transformer.attention_tensors(query, when='query_norm.gain') + under(
      'linear_attn',
      'mixer',
      self.delta_projections(),
      [Rule('conv1d.weight', taps, 'out_in', reshape=lambda shape: (shape[0], 1, shape[1]))],
      same('A_log', 'decay_log_rate'),
      same('dt_bias', 'decay_bias'),
      norm('norm', 'output_norm'),
      linear('out_proj', 'output'),
      when='decay_bias',
    )

  def delta_projections(self) -> list[Rule]:
    return [
      *linear('in_proj_qkv', 'query', 'key', 'value'),
      *linear('in_proj_z', 'gate'),
      *linear('in_proj_b', 'beta'),
      *linear('in_proj_a', 'decay'),
    ]


@formats.register
class Qwen3NextFormat(_HybridFormat, qwen.GatedSharedFormat, qwen.SparseStepFormat):
  model_type = 'qwen3_next'
  architecture = 'Qwen3NextForCausalLM'
  family = Qwen3Next
  # SGLang assumes the sizes of plain attention for it.
  adapters = AdapterLayout(not_in_sglang=r'\.linear_attn\.|\.[qkv]_proj')
  defaults = _HybridFormat.defaults | qwen.EXPERT_DEFAULTS | {'intermediate_size': 5632}

  def delta_projections(self) -> list[Rule]:
    return [
      *linear('in_proj_qkvz', 'query', 'key', 'value', 'gate', per_head='key'),
      *linear('in_proj_ba', 'beta', 'decay', per_head='key'),
    ]


@formats.register
class Qwen35Format(_HybridFormat):
  model_type = 'qwen3_5_text'
  multimodal_type = 'qwen3_5'
  architecture = 'Qwen3_5ForCausalLM'
  family = Qwen35
  adapters = AdapterLayout(not_in_sglang=r'\.in_proj_')
  upcycled_as = 'qwen3_5_moe_text'
  defaults = _HybridFormat.defaults | {'num_key_value_heads': 4}
  inert = _HybridFormat.inert | {'mlp_only_layers'}


@formats.register
class Qwen35MoeFormat(_HybridFormat, qwen.GatedSharedFormat):
  model_type = 'qwen3_5_moe_text'
  multimodal_type = 'qwen3_5_moe'
  architecture = 'Qwen3_5MoeForCausalLM'
  family = Qwen35Moe
  adapters = AdapterLayout(fused_in_multimodal_vllm=True, not_in_sglang=r'\.in_proj_')
  forces_tokenizer = True
  defaults = _HybridFormat.defaults | {'router_aux_loss_coef': 0.001}
  inert = _HybridFormat.inert | {'intermediate_size'}  # Every layer has experts.
  fixed = _HybridFormat.fixed | {
    'mlp_only_layers': [],
    'decoder_sparse_step': 1,
    'norm_topk_prob': True,
  }
