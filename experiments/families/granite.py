"""Granite MoE."""

import fiddle as fdl

from paxml_moe.config.values import Amount
from paxml_moe.errors import check_range
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config


class GraniteMoe(MoeTransformer):
  """Mixtral's block, with constant factors on the embedding, the branches and all logits."""

  NUM_LAYERS = 24
  MODEL_DIMS = 1024
  NUM_HEADS = 16
  NUM_KV_HEADS = 8
  VOCAB_SIZE = 49_155
  TIE_EMBEDDINGS = True
  ROPE_THETA = 1.5e6
  NUM_EXPERTS = 32
  EXPERTS_PER_TOKEN = 8
  EXPERT_DIMS = 512

  EMBEDDING_SCALE: Amount = 12.0  # Multiplies the embeddings.
  ATTENTION_SCALE: Amount = 1 / 64  # Multiplies attention's logits, in place of 1 / sqrt(width).
  BRANCH_SCALE: Amount = 0.22  # Multiplies what each sub-layer adds to the residual stream.
  LOGIT_DIVISOR: Amount = 6.0  # Divides the output's logits.

  def embedding(self) -> Config:
    return fdl.copy_with(super().embedding(), scale=self.EMBEDDING_SCALE)

  def attention_core(self, layer: int) -> Config:
    return fdl.copy_with(super().attention_core(layer), scale=self.ATTENTION_SCALE)

  def block(self, layer: int) -> Config:
    return fdl.copy_with(super().block(layer), branch_scale=self.BRANCH_SCALE)

  def head(self) -> Config:
    check_range('LOGIT_DIVISOR', self.LOGIT_DIVISOR, above=0)
    return fdl.copy_with(super().head(), logit_scale=1 / self.LOGIT_DIVISOR)


@register(tags=['granitemoe', 'moe', 'gpu'])
class GraniteMoe1B(GraniteMoe):
  """granite-3.1-1b-a400m, from fresh weights."""

  TOPOLOGY = 'h100-8'
  ICI_MESH_SHAPE = on_any_nodes()
  ZERO1 = beside_replicas()
