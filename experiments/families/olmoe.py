"""OLMoE."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Amount
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config
from paxml_moe.hf import formats
from paxml_moe.hf.settings import Settings
from paxml_moe.layers.normalization import AllHeadsNorm


class Olmoe(MoeTransformer):
  """One norm over all the query heads, and one over all the key heads."""

  NUM_LAYERS = 16
  MODEL_DIMS = 2048
  NUM_HEADS = 16
  VOCAB_SIZE = 50_304
  NORM_EPSILON = 1e-5
  NUM_EXPERTS = 64
  EXPERTS_PER_TOKEN = 8
  EXPERT_DIMS = 1024
  RENORMALIZE_ROUTES = False

  QKV_LIMIT: Amount | None = None  # Bounds queries, keys and values on both sides.

  def mixer(self, layer: int) -> Config:
    norm = fdl.Config(AllHeadsNorm, epsilon=self.NORM_EPSILON)
    return fdl.copy_with(super().mixer(layer), qk_norm_tpl=norm, projection_limit=self.QKV_LIMIT)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {'DIMS_PER_HEAD': 8}


@register(tags=['olmoe', 'moe', 'gpu'])
class Olmoe7B(Olmoe):
  """olmoe-1b-7b."""

  TOPOLOGY = 'h100-8'
  ICI_MESH_SHAPE = {'fsdp': 2, 'expert': 4}


@formats.register
class OlmoeFormat(MoeFormat):
  model_type = 'olmoe'
  architecture = 'OlmoeForCausalLM'
  family = Olmoe
  defaults = MoeFormat.defaults | {
    'vocab_size': 50_304,
    'hidden_size': 2048,
    'intermediate_size': 2048,
    'num_hidden_layers': 16,
    'num_attention_heads': 16,
    'max_position_embeddings': 4096,
    'rms_norm_eps': 1e-5,
    'eos_token_id': 50_279,
    'attention_bias': False,
    'clip_qkv': None,
    'num_experts': 64,
    'num_experts_per_tok': 8,
    'norm_topk_prob': False,
    'router_aux_loss_coef': 0.01,
  }
  aliases = {'num_local_experts': 'num_experts'}
  fields = MoeFormat.fields | {'intermediate_size': 'EXPERT_DIMS', 'clip_qkv': 'QKV_LIMIT'}

  def read_attention(self, config: Settings) -> dict[str, Any]:
    # transformers sizes the norms by this.
    config.require('head_dim', config.size('hidden_size') // config.size('num_attention_heads'))
    return super().read_attention(config)
