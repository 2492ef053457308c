"""OLMoE."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Amount
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config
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

  QKV_LIMIT: Amount | None = None  # Clips queries, keys and values to plus or minus this.

  def mixer(self, layer: int) -> Config:
    norm = fdl.Config(AllHeadsNorm, epsilon=self.NORM_EPSILON)
    return fdl.copy_with(super().mixer(layer), qk_norm_tpl=norm, projection_limit=self.QKV_LIMIT)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {'DIMS_PER_HEAD': 8}


@register(tags=['olmoe', 'moe', 'gpu'])
class Olmoe7B(Olmoe):
  """olmoe-1b-7b."""

  TOPOLOGY = 'h100-8'
  ICI_MESH_SHAPE = on_any_nodes(expert=4)
  ZERO1 = beside_replicas()
