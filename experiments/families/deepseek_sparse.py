"""DeepSeek V3.2, and a small model of its kind with hyper-connections."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Amount, Size
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.families.deepseek import DeepSeekV3
from paxml_moe.experiments.transformer import Config, DenseTransformer
from paxml_moe.layers.attention.indexer import Indexer
from paxml_moe.layers.attention.sparse import SparseAttention


class IndexedTransformer(DenseTransformer):
  """A transformer in which an indexer picks the keys that attention sees."""

  INDEXER_HEADS: Size = 64  # The indexer's query heads. They share one key head.
  INDEXER_DIMS: Size = 128  # The width of each of the indexer's heads.
  INDEXER_TOP_K: Size = 2048  # How many keys the indexer keeps for a query.
  INDEXER_LOSS_WEIGHT: Amount = 0.01  # The weight of the indexer's KL loss. 0 freezes the indexer.

  def indexer(self, rope: Config) -> Config:
    return fdl.Config(
      Indexer,
      num_heads=self.INDEXER_HEADS,
      head_dims=self.INDEXER_DIMS,
      top_k=self.INDEXER_TOP_K,
      rope_tpl=rope,
      loss_weight=self.INDEXER_LOSS_WEIGHT,
      linear_tpl=self.linear(),
    )

  def mini(self) -> dict[str, Any]:
    return super().mini() | {'INDEXER_HEADS': 8, 'INDEXER_DIMS': 16, 'INDEXER_TOP_K': 4}


class DeepSeekV32(IndexedTransformer, DeepSeekV3):
  """V3, with an indexer in every layer."""

  def mixer(self, layer: int) -> Config:
    return fdl.copy_with(super().mixer(layer), indexer_tpl=self.indexer(self.indexer_rope()))

  def indexer_rope(self) -> Config:
    return fdl.copy_with(self.rope(), pairing='halves', side='first')

  def attention_core(self, layer: int) -> Config:
    return fdl.Config(SparseAttention, window=super().attention_core(layer).window)


@register(tags=['deepseek_v32', 'moe'])
class DeepSeekV32Sparse(DeepSeekV32):
  """deepseek-v3.2: 672B parameters."""

  TOPOLOGY = 'tpu7x-1024'
  ICI_MESH_SHAPE = {'fsdp': 64, 'expert': 16}
  MOE_DISPATCH = 'ring_3d'


@register(tags=['deepseek_v32', 'moe', 'mhc'])
class DeepSeekCustomMhc(DeepSeekV32):
  """deepseek-custom: 428M parameters, with four residual streams."""

  NUM_LAYERS = 6
  MODEL_DIMS = 1024
  HIDDEN_DIMS = 2048
  NUM_HEADS = 16
  QUERY_RANK = 384
  KV_RANK = 128
  UNROTATED_DIMS = 32
  ROTATED_DIMS = 16
  ROPE_SCALING = None
  INDEXER_HEADS = 16
  INDEXER_DIMS = 64
  INDEXER_TOP_K = 256
  FIRST_DENSE_LAYERS = 1
  NUM_EXPERTS = 16
  EXPERTS_PER_TOKEN = 2
  EXPERT_DIMS = 512
  EXPERT_GROUPS = 1
  GROUPS_PER_TOKEN = 1
  BALANCE_LOSS_WEIGHT = 0.0
  ROUTER_BIAS_UPDATE_RATE = 0.0
  MHC_EXPANSION_RATE = 4

  PERCORE_BATCH_SIZE = 8
  TOPOLOGY = 'v5p-8'
  ICI_MESH_SHAPE = {'fsdp': 4}
