"""GLM-4.5."""

import fiddle as fdl

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.routing import BiasedRouting, GroupedRouting
from paxml_moe.experiments.transformer import Config, PartialRope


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
  ICI_MESH_SHAPE = on_any_nodes(expert=8)
  ZERO1 = beside_replicas()
