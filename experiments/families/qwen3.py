"""Qwen3: dense, with experts, and with experts in a low-dimensional latent space."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Size
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config, DenseTransformer
from paxml_moe.layers.combinators import Chain
from paxml_moe.layers.linear import Projection


class Qwen3(DenseTransformer):
  """Llama's block, with a norm on each query and key head before RoPE."""

  DIMS_PER_HEAD = 128
  VOCAB_SIZE = 151_936
  ROPE_THETA = 1e6

  def mixer(self, layer: int) -> Config:
    return fdl.copy_with(super().mixer(layer), qk_norm_tpl=self.norm())


class Qwen3Moe(Qwen3, MoeTransformer):
  """Qwen3 with many fine-grained experts."""

  NUM_LAYERS = 48
  MODEL_DIMS = 2048
  HIDDEN_DIMS = 6144
  NUM_HEADS = 32
  NUM_KV_HEADS = 4
  ROPE_THETA = 1e7
  NUM_EXPERTS = 128
  EXPERTS_PER_TOKEN = 8
  EXPERT_DIMS = 768
  BALANCE_LOSS_WEIGHT = 0.001


class Qwen3CustomMoe(Qwen3Moe):
  """One residual in each layer: x + up(experts(norm(attention(norm(x)))))."""

  LATENT_DIMS: Size = 768  # The width of attention's output, in which the experts work.

  def block(self, layer: int) -> Config:
    block = super().block(layer)
    steps = {
      'attention': fdl.copy_with(block.mixer_tpl, output_dims=self.LATENT_DIMS),
      'norm': block.ffn_norm_tpl,
      'ffn': block.ffn_tpl,
    }
    if self.LATENT_DIMS != self.MODEL_DIMS:
      steps['up'] = fdl.Config(Projection, output_dims=self.MODEL_DIMS, init_std=self.INIT_STD)
    chain = fdl.Config(Chain, step_tpls=steps)
    return fdl.copy_with(block, mixer_tpl=chain, ffn_tpl=None, ffn_norm_tpl=None)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {'LATENT_DIMS': 48}


@register(tags=['qwen3', 'dense'])
class Qwen3Dense8B(Qwen3):
  """qwen3-8b."""

  NUM_LAYERS = 36
  MODEL_DIMS = 4096
  HIDDEN_DIMS = 12_288
  NUM_HEADS = 32
  NUM_KV_HEADS = 8
  TOPOLOGY = 'v6e-8'
  ICI_MESH_SHAPE = {'fsdp': 8}


@register(tags=['qwen3_moe', 'moe'])
class Qwen3Moe30B(Qwen3Moe):
  """qwen3-30b-a3b, as released in July 2025."""

  TOPOLOGY = 'v5p-16'
  ICI_MESH_SHAPE = {'fsdp': 2, 'expert': 4}
  MOE_DISPATCH = 'ring_3d'


@register(tags=['qwen3_moe', 'moe', 'gpu'])
class Qwen3Moe30BH100(Qwen3Moe):
  """qwen3-30b-a3b on two nodes of H100s. Tokens stay within a node."""

  TOPOLOGY = 'h100-16'
  ICI_MESH_SHAPE = on_any_nodes(expert=8)
  ZERO1 = beside_replicas()
  PERCORE_BATCH_SIZE = 2


@register(tags=['qwen3_moe', 'moe', 'gpu'])
class Qwen3Moe30B8H100(Qwen3Moe):
  """qwen3-30b-a3b on one node of H100s, with FSDP alone, so that no token leaves its GPU."""

  TOPOLOGY = 'h100-8'
  ICI_MESH_SHAPE = on_any_nodes()
  ZERO1 = beside_replicas()
  PREFETCH_WEIGHTS = True
  # Memory goes to sequences and not to saved activations, since a step's gathers, transposes of
  # weights and update cost the same for any batch. It leaves the scheduler room to overlap.
  PERCORE_BATCH_SIZE = 8
  CHECKPOINT_POLICY = 'save_nothing'


@register(tags=['qwen3_moe', 'moe'])
class Qwen3Moe30BLong(Qwen3Moe):
  """qwen3-30b-a3b on sequences of 131,072 tokens, with 16-way context parallelism."""

  TOPOLOGY = 'v5p-128'
  ICI_MESH_SHAPE = {'expert': 4, 'context': 16}
  MAX_SEQ_LEN = 131_072
  PERCORE_BATCH_SIZE = 1 / 16
  MOE_DISPATCH = 'ring_3d'
  CHECKPOINT_POLICY = 'save_context'


@register(tags=['qwen3_custom_moe', 'moe'])
class Qwen3CustomMoe30B(Qwen3CustomMoe):
  """qwen3-custom-30b-a3b."""

  NUM_HEADS = 16
  NUM_KV_HEADS = 2
  DIMS_PER_HEAD = 256
  EXPERT_DIMS = 2048
  TOPOLOGY = 'v5p-16'
  ICI_MESH_SHAPE = {'fsdp': 2, 'expert': 4}
