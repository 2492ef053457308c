"""MiniMax M2."""

import fiddle as fdl

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.routing import BiasedRouting
from paxml_moe.experiments.transformer import Config, PartialRope
from paxml_moe.layers.normalization import AllHeadsNorm


class MiniMaxM2(PartialRope, BiasedRouting):
  """OLMoE's norms on queries and keys, partial RoPE, and sigmoid routing with a balancing bias."""

  NUM_LAYERS = 62
  MODEL_DIMS = 3072
  NUM_HEADS = 48
  NUM_KV_HEADS = 8
  DIMS_PER_HEAD = 128
  VOCAB_SIZE = 200_064
  ROPE_THETA = 5e6
  NUM_EXPERTS = 256
  EXPERTS_PER_TOKEN = 8
  EXPERT_DIMS = 1536
  BALANCE_LOSS_WEIGHT = 0.0001

  def mixer(self, layer: int) -> Config:
    norm = fdl.Config(AllHeadsNorm, epsilon=self.NORM_EPSILON)
    return fdl.copy_with(super().mixer(layer), qk_norm_tpl=norm)


@register(tags=['minimax_m2', 'moe', 'gpu'])
class MiniMaxM2Moe229B(MiniMaxM2):
  """minimax-m2."""

  TOPOLOGY = 'h200-64'
  ICI_MESH_SHAPE = on_any_nodes(expert=16)
  ZERO1 = beside_replicas()
