"""Qwen2 and Qwen2.5, and Qwen2-MoE and Qwen1.5-MoE. Each pair shares an architecture."""

import fiddle as fdl

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config, DenseTransformer


class Qwen2(DenseTransformer):
  """Llama's block, with biases on queries, keys and values."""

  VOCAB_SIZE = 151_936
  ATTENTION_BIAS = True
  ROPE_THETA = 1e6

  def mixer(self, layer: int) -> Config:
    return fdl.copy_with(super().mixer(layer), output_linear_tpl=self.linear())


class Qwen2Moe(Qwen2, MoeTransformer):
  """Qwen2 with experts, and a wide shared expert that each token gates."""

  NUM_LAYERS = 24
  MODEL_DIMS = 2048
  HIDDEN_DIMS = 5632
  NUM_HEADS = 16
  NUM_EXPERTS = 60
  EXPERTS_PER_TOKEN = 4
  EXPERT_DIMS = 1408
  SHARED_EXPERTS = 1
  SHARED_EXPERT_DIMS = 5632
  RENORMALIZE_ROUTES = False
  BALANCE_LOSS_WEIGHT = 0.001

  def shared_expert(self) -> Config:
    return self.gated(super().shared_expert())


@register(tags=['qwen2', 'dense', 'gpu'])
class Qwen2Dense7B(Qwen2):
  """qwen2.5-7b."""

  NUM_LAYERS = 28
  MODEL_DIMS = 3584
  HIDDEN_DIMS = 18_944
  NUM_HEADS = 28
  NUM_KV_HEADS = 4
  VOCAB_SIZE = 152_064
  TOPOLOGY = 'h100-8'
  ICI_MESH_SHAPE = on_any_nodes()
  ZERO1 = beside_replicas()


@register(tags=['qwen2_moe', 'moe', 'gpu'])
class Qwen2Moe14B(Qwen2Moe):
  """qwen1.5-moe-a2.7b."""

  TOPOLOGY = 'h100-8'
  ICI_MESH_SHAPE = on_any_nodes(expert=4)
  ZERO1 = beside_replicas()
