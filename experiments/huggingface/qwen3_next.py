"""The formats of Qwen3-Next and Qwen3.5."""

from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.qwen3_next import Qwen3Next, Qwen35, Qwen35Moe
from paxml_moe.experiments.huggingface import rope_fields, transformer
from paxml_moe.experiments.huggingface.qwen3 import QWEN_DEFAULTS, SparseStepFormat
from paxml_moe.experiments.huggingface.transformer import MoeFormat, TransformerFormat
from paxml_moe.hf.formats import register
from paxml_moe.hf.mapping import Rule, linear, norm, same, under
from paxml_moe.hf.settings import Settings


class _HybridFormat(TransformerFormat):
  defaults = QWEN_DEFAULTS | {
    'hidden_size': 2048,
    'num_attention_heads': 16,
    'num_key_value_heads': 2,
    'head_dim': 256,
    'partial_rotary_factor': 0.25,
    'full_attention_interval': 4,
    'linear_num_key_heads': 16,
    'linear_num_value_heads': 32,
    'linear_key_head_dim': 128,
    'linear_value_head_dim': 128,
    'linear_conv_kernel_dim': 4,
  }
  inert = MoeFormat.inert | {'mamba_ssm_dtype'}  # The state is always float32.
  fields = MoeFormat.fields | {
    'linear_num_key_heads': 'DELTA_KEY_HEADS',
    'linear_num_value_heads': 'DELTA_VALUE_HEADS',
    'linear_key_head_dim': 'DELTA_KEY_DIMS',
    'linear_value_head_dim': 'DELTA_VALUE_DIMS',
    'linear_conv_kernel_dim': 'DELTA_CONV_WIDTH',
  }

  def read_attention(self, config: Settings) -> dict[str, Any]:
    config.require('attn_output_gate', True)
    for name in ('mtp_num_hidden_layers', 'mtp_use_dedicated_embeddings', 'mtp_layer_types'):
      config.get(name)  # About layers that are skipped.
    interval = config.size('full_attention_interval')
    kinds = transformer.read_attention_kinds(
      config, Qwen35.attention_kinds, lambda layer: 'linear' if (layer + 1) % interval else 'full'
    )
    return super().read_attention(config) | {'ATTENTION_PATTERN': patterns.period_of(kinds)}

  def read_rope(self, config: Settings) -> dict[str, Any]:
    theta, scaling, share = rope_fields.read(config)
    return {'ROPE_THETA': theta, 'ROPE_SCALING': scaling, 'ROPE_SHARE': share}

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | {
      'layer_types': transformer.layer_types(experiment),
      'partial_rotary_factor': experiment.ROPE_SHARE,
    }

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


class _HybridMoeFormat(_HybridFormat, MoeFormat):
  defaults = _HybridFormat.defaults | {
    'moe_intermediate_size': 512,
    'shared_expert_intermediate_size': 512,
    'router_aux_loss_coef': 0.001,
  }
  fields = _HybridFormat.fields | {'shared_expert_intermediate_size': 'SHARED_EXPERT_DIMS'}

  def write(self, experiment: Any) -> dict[str, Any]:
    if not experiment.SHARED_EXPERTS:
      raise UserError('That class always has a shared expert, and SHARED_EXPERTS is 0.')
    width = experiment.SHARED_EXPERTS * experiment.SHARED_EXPERT_DIMS
    return super().write(experiment) | {'shared_expert_intermediate_size': width}

  def moe_tensors(self) -> list[Rule]:
    return [
      *super().moe_tensors(),
      *transformer.mlp_tensors('shared_expert', 'shared.body'),
      *linear('shared_expert_gate', 'shared.gate'),
    ]


@register
class Qwen3NextFormat(_HybridMoeFormat, SparseStepFormat):
  model_type = 'qwen3_next'
  architecture = 'Qwen3NextForCausalLM'
  family = Qwen3Next
  defaults = _HybridMoeFormat.defaults | {
    'intermediate_size': 5632,
    'num_hidden_layers': 48,
    'decoder_sparse_step': 1,
    'num_experts': 512,
    'num_experts_per_tok': 10,
    'norm_topk_prob': True,
  }

  def delta_projections(self) -> list[Rule]:
    return [
      *linear('in_proj_qkvz', 'query', 'key', 'value', 'gate', per_head='key'),
      *linear('in_proj_ba', 'beta', 'decay', per_head='key'),
    ]


@register
class Qwen35Format(_HybridFormat):
  model_type = 'qwen3_5_text'
  multimodal_type = 'qwen3_5'
  architecture = 'Qwen3_5ForCausalLM'
  family = Qwen35
  defaults = _HybridFormat.defaults | {
    'vocab_size': 248_320,
    'hidden_size': 4096,
    'intermediate_size': 12_288,
    'num_hidden_layers': 32,
    'num_key_value_heads': 4,
  }
  inert = _HybridFormat.inert | {'mlp_only_layers'}


@register
class Qwen35MoeFormat(_HybridMoeFormat):
  model_type = 'qwen3_5_moe_text'
  multimodal_type = 'qwen3_5_moe'
  architecture = 'Qwen3_5MoeForCausalLM'
  family = Qwen35Moe
  defaults = _HybridMoeFormat.defaults | {
    'vocab_size': 248_320,
    'num_hidden_layers': 40,
    'num_experts': 256,
    'num_experts_per_tok': 8,
  }
  inert = _HybridFormat.inert | {'intermediate_size'}  # It has no dense layers.

  def read(self, config: Settings) -> dict[str, Any]:
    config.require('mlp_only_layers', [])
    config.require('decoder_sparse_step', 1)
    config.require('norm_topk_prob', True)
    return super().read(config)
