"""The formats of DeepSeek V2 and V3."""

import logging
from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments.families.deepseek import DeepSeekV2, DeepSeekV3
from paxml_moe.experiments.huggingface.transformer import MoeFormat, mlp_tensors
from paxml_moe.hf.formats import register
from paxml_moe.hf.mapping import Rule, linear, norm, same, under
from paxml_moe.hf.settings import Settings

_log = logging.getLogger('paxml_moe.hf')


class _LatentFormat(MoeFormat):
  defaults = MoeFormat.defaults | {
    'attention_bias': False,
    'q_lora_rank': 1536,
    'kv_lora_rank': 512,
    'qk_nope_head_dim': 128,
    'qk_rope_head_dim': 64,
    'v_head_dim': 128,
  }
  inert = MoeFormat.inert | {'aux_loss_alpha', 'seq_aux', 'ep_size'}
  fields = MoeFormat.fields | {
    'q_lora_rank': 'QUERY_RANK',
    'kv_lora_rank': 'KV_RANK',
    'qk_nope_head_dim': 'UNROTATED_DIMS',
    'qk_rope_head_dim': 'ROTATED_DIMS',
    'v_head_dim': 'VALUE_DIMS',
    'first_k_dense_replace': 'FIRST_DENSE_LAYERS',
    'n_routed_experts': 'NUM_EXPERTS',
    'n_shared_experts': 'SHARED_EXPERTS',
    'n_group': 'EXPERT_GROUPS',
    'topk_group': 'GROUPS_PER_TOKEN',
    'routed_scaling_factor': 'ROUTE_SCALE',
  }

  def read_attention(self, config: Settings) -> dict[str, Any]:
    heads, rotated = config.size('num_attention_heads'), config.size('qk_rope_head_dim')
    if config.size('num_key_value_heads', heads) < heads:
      raise UserError('Latent attention needs num_key_value_heads to be num_attention_heads.')
    config.require('head_dim', rotated)
    config.require('qk_head_dim', rotated + config.size('qk_nope_head_dim'))
    config.require('moe_layer_freq', 1)
    return {}

  def write_attention(self, experiment: Any) -> dict[str, Any]:
    return {'num_key_value_heads': experiment.NUM_HEADS}

  def mixer_tensors(self) -> list[Rule]:
    return under(
      'self_attn',
      'mixer',
      under('', '', linear('q_b_proj', 'query'), when='query_latent.kernel'),
      linear('q_a_proj', 'query_latent'),
      norm('q_a_layernorm', 'query_norm'),
      linear('q_proj', 'query'),
      linear('kv_a_proj_with_mqa', 'kv_latent', 'shared_key'),
      norm('kv_a_layernorm', 'kv_norm'),
      linear('kv_b_proj', 'key', 'value', per_head=True),
      linear('o_proj', 'output'),
    )

  def moe_tensors(self) -> list[Rule]:
    return super().moe_tensors() + mlp_tensors('shared_experts', 'shared')


@register
class DeepSeekV2Format(_LatentFormat):
  model_type = 'deepseek_v2'
  architecture = 'DeepseekV2ForCausalLM'
  family = DeepSeekV2
  defaults = _LatentFormat.defaults | {
    'vocab_size': 102_400,
    'hidden_size': 4096,
    'intermediate_size': 11_008,
    'num_hidden_layers': 32,
    'num_attention_heads': 32,
    'max_position_embeddings': 2048,
    'eos_token_id': 2,
    'mlp_bias': False,
    'first_k_dense_replace': 0,
    'n_routed_experts': 64,
    'n_shared_experts': 2,
    'num_experts_per_tok': None,
    'moe_intermediate_size': 1407,
    'routed_scaling_factor': 1.0,
    'topk_method': 'greedy',
  }
  aliases = {'num_experts': 'n_routed_experts'}

  def read(self, config: Settings) -> dict[str, Any]:
    config.require('scoring_func', 'softmax')
    config.require('topk_method', 'greedy', 'group_limited_greedy')
    if config.get('norm_topk_prob'):
      _log.warning(
        'norm_topk_prob has no effect on deepseek_v2, as in transformers. '
        'RENORMALIZE_ROUTES=True applies it.'
      )
    groups = {
      'EXPERT_GROUPS': config.size('n_group', 1),
      'GROUPS_PER_TOKEN': config.size('topk_group', 1),
    }
    return super().read(config) | ({} if config.get('topk_method') == 'greedy' else groups)

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | {
      'topk_method': 'group_limited_greedy' if experiment.EXPERT_GROUPS > 1 else 'greedy',
      'n_group': experiment.EXPERT_GROUPS,
      'topk_group': experiment.GROUPS_PER_TOKEN,
      'norm_topk_prob': False,
    }


@register
class DeepSeekV3Format(_LatentFormat):
  model_type = 'deepseek_v3'
  architecture = 'DeepseekV3ForCausalLM'
  family = DeepSeekV3
  defaults = _LatentFormat.defaults | {
    'vocab_size': 129_280,
    'hidden_size': 7168,
    'intermediate_size': 18_432,
    'num_hidden_layers': 61,
    'num_attention_heads': 128,
    'num_key_value_heads': 128,
    'max_position_embeddings': 4096,
    'eos_token_id': 1,
    'rope_interleave': True,
    'first_k_dense_replace': 3,
    'n_routed_experts': 256,
    'n_shared_experts': 1,
    'num_experts_per_tok': 8,
    'moe_intermediate_size': 2048,
    'n_group': 8,
    'topk_group': 4,
    'norm_topk_prob': True,
    'routed_scaling_factor': 2.5,
    'num_nextn_predict_layers': 1,
  }
  aliases = {'num_local_experts': 'n_routed_experts', 'num_mtp_layers': 'num_nextn_predict_layers'}

  def read(self, config: Settings) -> dict[str, Any]:
    config.require('scoring_func', 'sigmoid')
    config.require('topk_method', 'noaux_tc')
    config.get('num_nextn_predict_layers', int | None)
    return super().read(config) | {
      'ROPE_PAIRING': 'adjacent' if config.get('rope_interleave', bool | None) else 'halves',
      'ROUTER_BIAS_UPDATE_RATE': 0.0,
    }

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | {
      'rope_interleave': experiment.ROPE_PAIRING == 'adjacent',
      'num_nextn_predict_layers': 0,
      # Serving engines read these two, though transformers does not.
      'scoring_func': 'sigmoid',
      'topk_method': 'noaux_tc',
    }

  def moe_tensors(self) -> list[Rule]:
    return super().moe_tensors() + same('gate.e_score_correction_bias', 'router.bias')

  def skipped(self, config: Settings) -> Mapping[str, str]:
    first, count = config.size('num_hidden_layers'), config.get('num_nextn_predict_layers') or 0
    return {
      **super().skipped(config),
      **{
        rf'model\.layers\.{layer}\.': 'the multi-token-prediction layers'
        for layer in range(first, first + count)
      },
    }
