"""The Hugging Face formats of DeepSeek V2 to V3.2, and of Kimi K2 and GLM-4.5, which follow V3."""

import logging
from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.deepseek import DeepSeekV2, DeepSeekV3
from paxml_moe.experiments.families.deepseek_sparse import DeepSeekV32
from paxml_moe.experiments.families.glm import Glm4Moe
from paxml_moe.experiments.families.kimi import KimiK2
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat, read_kinds
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import AdapterLayout
from paxml_moe.hf.mapping import EMBEDDING, HEAD, Rule, linear, norm, same, under
from paxml_moe.hf.prediction_layout import PredictionLayout
from paxml_moe.hf.settings import Settings

_log = logging.getLogger('paxml_moe.hf')

INDEXER_FIELDS = {
  'index_n_heads': 'INDEXER_HEADS',
  'index_head_dim': 'INDEXER_DIMS',
  'index_topk': 'INDEXER_TOP_K',
}
_PAIRINGS = {True: 'adjacent', False: 'halves', None: 'halves'}


class _BiasedRoutingFormat(MoeFormat):
  """A format with DeepSeek V3's experts and multi-token-prediction layers."""

  fields = MoeFormat.fields | transformer.DEEPSEEK_FIELDS
  aliases = {'num_local_experts': 'n_routed_experts', 'num_mtp_layers': 'num_nextn_predict_layers'}
  fixed = MoeFormat.fixed | {'scoring_func': 'sigmoid', 'topk_method': 'noaux_tc'}
  prediction = PredictionLayout(
    fields=('num_nextn_predict_layers',),
    block='model.layers.+{depth}',
    parts={
      'embedding_norm': '{block}.enorm',
      'hidden_norm': '{block}.hnorm',
      'projection': '{block}.eh_proj',
      'final_norm': '{block}.shared_head.norm',
    },
    copies={'{block}.embed_tokens.weight': EMBEDDING, '{block}.shared_head.head.weight': HEAD},
    most=8,
  )


class _LatentFormat(MoeFormat):
  defaults = MoeFormat.defaults | {'attention_bias': False, 'q_lora_rank': 1536}
  inert = MoeFormat.inert | {'aux_loss_alpha', 'seq_aux', 'ep_size'}
  fixed = MoeFormat.fixed | {'moe_layer_freq': 1}
  fields = MoeFormat.fields | {
    'q_lora_rank': 'QUERY_RANK',
    'kv_lora_rank': 'KV_RANK',
    'qk_nope_head_dim': 'UNROTATED_DIMS',
    'qk_rope_head_dim': 'ROTATED_DIMS',
    'v_head_dim': 'VALUE_DIMS',
  }

  def read_attention(self, config: Settings) -> dict[str, Any]:
    heads, rotated = config.size('num_attention_heads'), config.size('qk_rope_head_dim')
    if config.size('num_key_value_heads', heads) < heads:
      raise UserError('Latent attention needs num_key_value_heads to be num_attention_heads.')
    if 'head_dim' not in self.inert:
      config.require('head_dim', rotated)
    config.require('qk_head_dim', rotated + config.size('qk_nope_head_dim'))
    return {}

  def write_attention(self, experiment: Any) -> dict[str, Any]:
    return {'num_key_value_heads': experiment.NUM_HEADS}

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    rotated = fields['qk_rope_head_dim']
    widths = {'head_dim': rotated, 'qk_head_dim': rotated + fields['qk_nope_head_dim']}
    return super().other_spellings(fields, source) | widths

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


@formats.register
class DeepSeekV2Format(_LatentFormat):
  model_type = 'deepseek_v2'
  architecture = 'DeepseekV2ForCausalLM'
  family = DeepSeekV2
  defaults = _LatentFormat.defaults | {
    **transformer.LLAMA_SIZES,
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
  fixed = _LatentFormat.fixed | {'scoring_func': 'softmax'}

  def read(self, config: Settings) -> dict[str, Any]:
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


@formats.register
class DeepSeekV3Format(_LatentFormat, _BiasedRoutingFormat):
  model_type = 'deepseek_v3'
  architecture = 'DeepseekV3ForCausalLM'
  family = DeepSeekV3
  defaults = _LatentFormat.defaults | {
    'num_key_value_heads': 128,
    'max_position_embeddings': 4096,
    'eos_token_id': 1,
    'rope_interleave': True,
    'num_nextn_predict_layers': 1,
  }
  fields = _LatentFormat.fields | _BiasedRoutingFormat.fields
  fixed = _LatentFormat.fixed | _BiasedRoutingFormat.fixed
  choices = MoeFormat.choices | {'rope_interleave': ('ROPE_PAIRING', _PAIRINGS)}


@formats.register
class DeepSeekV32Format(DeepSeekV3Format):
  model_type = 'deepseek_v32'
  architecture = 'DeepseekV32ForCausalLM'
  family = DeepSeekV32
  defaults = DeepSeekV3Format.defaults | {'max_position_embeddings': 163_840}
  aliases = DeepSeekV3Format.aliases | {'num_experts': 'n_routed_experts'}
  fields = DeepSeekV3Format.fields | INDEXER_FIELDS
  # For V3.2, transformers ignores `rope_interleave` and always interleaves.
  fixed = DeepSeekV3Format.fixed | {'rope_interleave': True}

  def read(self, config: Settings) -> dict[str, Any]:
    config.size('q_lora_rank')
    read_kinds(config, 'layer_types', {'indexed_attention': 'indexed'})
    return super().read(config) | {'ROPE_PAIRING': 'adjacent'} | read_mlp_types(config)

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | write_mlp_types(experiment)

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


@formats.register
class KimiK2Format(DeepSeekV3Format):
  model_type = 'kimi_k2'
  known_as = 'deepseek_v3'
  multimodal_type = 'kimi_k25'
  adapters = AdapterLayout(stored_prefix='language_model.model.')
  family = KimiK2


@formats.register
class Glm4MoeFormat(_BiasedRoutingFormat):
  model_type = 'glm4_moe'
  architecture = 'Glm4MoeForCausalLM'
  family = Glm4Moe
  defaults = _BiasedRoutingFormat.defaults | {
    'num_key_value_heads': 8,
    'max_position_embeddings': 131_072,
    'rms_norm_eps': 1e-5,
    'partial_rotary_factor': 0.5,
    'attention_bias': False,
    'num_nextn_predict_layers': 1,
  }
  fields = _BiasedRoutingFormat.fields | {'use_qk_norm': 'QK_NORM'}


def read_mlp_types(config: Settings) -> dict[str, Any]:
  """The knobs that `mlp_layer_types` sets. There are none if the config lacks that field."""
  kinds = read_kinds(config, 'mlp_layer_types', {'dense': 'dense', 'sparse': 'moe'})
  if kinds is None:
    return {}
  dense = kinds.index('moe') if 'moe' in kinds else len(kinds)
  pattern = patterns.period_of(kinds) if 'dense' in kinds[dense:] else ['moe']
  return {'FIRST_DENSE_LAYERS': dense, 'FFN_PATTERN': pattern}


def write_mlp_types(experiment: Any) -> dict[str, Any]:
  layers = range(experiment.NUM_LAYERS)
  return {'mlp_layer_types': ['sparse' if experiment.is_moe(at) else 'dense' for at in layers]}
