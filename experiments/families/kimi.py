"""Kimi K2."""

from typing import Any

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.families.deepseek import DeepSeekV3
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes


class KimiK2(DeepSeekV3):
  """DeepSeek V3 with more experts in one group, and half the heads."""

  NUM_HEADS = 64
  VOCAB_SIZE = 163_840
  ROPE_THETA = 50_000.0
  ROPE_SCALING: dict[str, Any] | None = {
    'rope_type': 'yarn',
    'factor': 32.0,
    'original_max_position_embeddings': 4096,
    'beta_fast': 1.0,
    'beta_slow': 1.0,
    'mscale': 1.0,
    'mscale_all_dim': 1.0,
  }
  FIRST_DENSE_LAYERS = 1
  NUM_EXPERTS = 384
  EXPERT_GROUPS = 1
  GROUPS_PER_TOKEN = 1
  ROUTE_SCALE = 2.827
  ADD_BOS = None


@register(tags=['kimi_k2', 'moe', 'gpu'])
class KimiK2Moe1T(KimiK2):
  """kimi-k2: 1.03T parameters."""

  TOPOLOGY = 'h200-256'
  ICI_MESH_SHAPE = on_any_nodes(expert=64)
  ZERO1 = beside_replicas()
