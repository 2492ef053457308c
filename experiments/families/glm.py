"""GLM-4.5."""

import fiddle as fdl

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.experiments.routing import BiasedRouting, GroupedRouting
from paxml_moe.experiments.transformer import Config, PartialRope
from paxml_moe.hf import formats
from paxml_moe.hf.prediction_layout import AFTER_THE_LAST_LAYER


class Glm4Moe(PartialRope, BiasedRouting, GroupedRouting):
  """DeepSeek V3's experts, under grouped-query attention with RoPE on half of each head."""

  NUM_LAYERS = 46
  MODEL_DIMS = 4096
  HIDDEN_DIMS = 10_944
  NUM_HEADS = 96
  NUM_KV_HEADS = 8
  DIMS_PER_HEAD = 128
  VOCAB_SIZE = 151_552
  NORM_EPSILON = 1e-5
  ATTENTION_BIAS = True
  ROPE_THETA = 1e6
  NUM_EXPERTS = 128
  EXPERTS_PER_TOKEN = 8
  EXPERT_DIMS = 1408
  SHARED_EXPERTS = 1
  BALANCE_LOSS_WEIGHT = 0.0001

  QK_NORM: bool = False  # A norm on each query and key head, before RoPE.

  def mixer(self, layer: int) -> Config:
    norm = self.norm() if self.QK_NORM else None
    return fdl.copy_with(super().mixer(layer), qk_norm_tpl=norm, output_linear_tpl=self.linear())


@register(tags=['glm4_moe', 'moe', 'gpu'])
class Glm45Air(Glm4Moe):
  """glm-4.5-air: 107B parameters, less its prediction layer."""

  TOPOLOGY = 'h200-32'
  ICI_MESH_SHAPE = {'fsdp': 4, 'expert': 8}


@formats.register
class Glm4MoeFormat(MoeFormat):
  model_type = 'glm4_moe'
  architecture = 'Glm4MoeForCausalLM'
  family = Glm4Moe
  defaults = MoeFormat.defaults | {
    'vocab_size': 151_552,
    'hidden_size': 4096,
    'intermediate_size': 10_944,
    'num_hidden_layers': 46,
    'num_attention_heads': 96,
    'num_key_value_heads': 8,
    'max_position_embeddings': 131_072,
    'rms_norm_eps': 1e-5,
    'partial_rotary_factor': 0.5,
    'attention_bias': False,
    'use_qk_norm': False,
    'first_k_dense_replace': 1,
    'n_routed_experts': 128,
    'n_shared_experts': 1,
    'num_experts_per_tok': 8,
    'moe_intermediate_size': 1408,
    'n_group': 1,
    'topk_group': 1,
    'norm_topk_prob': True,
    'routed_scaling_factor': 1.0,
    'num_nextn_predict_layers': 1,
  }
  aliases = {'num_local_experts': 'n_routed_experts', 'num_mtp_layers': 'num_nextn_predict_layers'}
  fixed = MoeFormat.fixed | {'scoring_func': 'sigmoid', 'topk_method': 'noaux_tc'}
  fields = MoeFormat.fields | {'use_qk_norm': 'QK_NORM'}
  prediction = AFTER_THE_LAST_LAYER
