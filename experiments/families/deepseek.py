"""DeepSeek V2 and V3."""

from typing import Any, Literal

import fiddle as fdl

from paxml_moe.config.values import Count, Size
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.routing import BiasedRouting, GroupedRouting
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.attention.latent import LatentAttention
from paxml_moe.layers.attention.rope import yarn_magnitude


def _yarn(mscale: float) -> dict[str, Any]:
  return {
    'rope_type': 'yarn',
    'factor': 40.0,
    'original_max_position_embeddings': 4096,
    'mscale': mscale,
    'mscale_all_dim': mscale,
  }


class DeepSeekV2(GroupedRouting):
  """Latent attention. A few dense layers, then softmax routing beside shared experts."""

  NUM_LAYERS = 27
  MODEL_DIMS = 2048
  HIDDEN_DIMS = 10_944
  NUM_HEADS = 16
  VOCAB_SIZE = 102_400
  ROPE_SCALING: dict[str, Any] | None = _yarn(0.707)
  NUM_EXPERTS = 64
  EXPERTS_PER_TOKEN = 6
  EXPERT_DIMS = 1408
  SHARED_EXPERTS = 2
  RENORMALIZE_ROUTES = False
  BALANCE_LOSS_WEIGHT = 0.001
  ADD_BOS: bool | Literal['config'] | None = 'config'

  QUERY_RANK: Size | None = None  # The rank of MLA's query latent. None uses a full-rank matrix.
  KV_RANK: Size = 512  # The rank of MLA's latent, which keys and values share.
  UNROTATED_DIMS: Count = 128  # Channels of a query or key head that RoPE leaves alone.
  ROTATED_DIMS: Size = 64  # Channels of a query or key head that RoPE rotates.
  VALUE_DIMS: Size = 128  # The width of a value head.
  ROPE_PAIRING: Literal['adjacent', 'halves'] = 'adjacent'  # Which channels RoPE pairs up.

  def mixer(self, layer: int) -> Config:
    return fdl.Config(
      LatentAttention,
      num_heads=self.NUM_HEADS,
      query_rank=self.QUERY_RANK,
      kv_rank=self.KV_RANK,
      unrotated_dims=self.UNROTATED_DIMS,
      rotated_dims=self.ROTATED_DIMS,
      value_dims=self.VALUE_DIMS,
      rope_tpl=self.rope(),
      norm_tpl=fdl.copy_with(self.norm(), epsilon=1e-6),  # transformers hard-codes this epsilon.
      core_tpl=fdl.copy_with(self.attention_core(layer), scale=self.attention_scale()),
      linear_tpl=self.linear(self.ATTENTION_BIAS),
      head_linear_tpl=self.linear(),
    )

  def attention_scale(self) -> float:
    """The logits' scale. YaRN's correction applies to every channel of queries and of keys."""
    scaling = self.ROPE_SCALING or {}
    correction = yarn_magnitude(scaling.get('factor') or 1, scaling.get('mscale_all_dim') or 0)
    return correction**2 * (self.UNROTATED_DIMS + self.ROTATED_DIMS) ** -0.5

  def rope(self) -> Config:
    return fdl.copy_with(
      super().rope(), pairing=self.ROPE_PAIRING, rotated_dims=self.ROTATED_DIMS, side='last'
    )

  def mini(self) -> dict[str, Any]:
    return super().mini() | {
      'QUERY_RANK': self.QUERY_RANK and 40,
      'KV_RANK': 24,
      'UNROTATED_DIMS': 16,
      'ROTATED_DIMS': 8,
      'VALUE_DIMS': 16,
    }


class DeepSeekV3(BiasedRouting, DeepSeekV2):
  """DeepSeek V2 with sigmoid router scores, and auxiliary-loss-free load balancing."""

  NUM_LAYERS = 61
  MODEL_DIMS = 7168
  HIDDEN_DIMS = 18_432
  NUM_HEADS = 128
  VOCAB_SIZE = 129_280
  ROPE_SCALING: dict[str, Any] | None = _yarn(1.0)
  QUERY_RANK = 1536
  FIRST_DENSE_LAYERS = 3
  NUM_EXPERTS = 256
  EXPERTS_PER_TOKEN = 8
  EXPERT_DIMS = 2048
  SHARED_EXPERTS = 1
  EXPERT_GROUPS = 8
  GROUPS_PER_TOKEN = 4
  RENORMALIZE_ROUTES = True
  ROUTE_SCALE = 2.5
  BALANCE_LOSS_WEIGHT = 0.0001


@register(tags=['deepseek_v2', 'moe'])
class DeepSeekV2Lite(DeepSeekV2):
  """deepseek-v2-lite: 16B parameters."""

  PERCORE_BATCH_SIZE = 8
  TOPOLOGY = 'v5p-8'
  ICI_MESH_SHAPE = {'fsdp': 4}


@register(tags=['deepseek_v3', 'moe'])
class DeepSeekV3Ring3D(DeepSeekV3):
  """deepseek-v3: 671B parameters, with the ring_3d dispatch sending tokens in fp8."""

  TOPOLOGY = 'tpu7x-1024'
  ICI_MESH_SHAPE = {'fsdp': 64, 'expert': 16}
  MOE_DISPATCH = 'ring_3d'
  MOE_TOKEN_DTYPE = 'float8_e4m3fn'


@register(tags=['deepseek_v3', 'moe'])
class DeepSeekV3Fsdp(DeepSeekV3):
  """deepseek-v3 as in Google's recipe for 128 chips: FSDP alone, with layer inputs on the host."""

  TOPOLOGY = 'tpu7x-256'
  ICI_MESH_SHAPE = {'fsdp': 256}
  PERCORE_BATCH_SIZE = 8
  MOMENT_DTYPE = 'bfloat16'
  SECOND_MOMENT_DTYPE = 'float32'
  OFFLOAD = ['layer_inputs']


@register(tags=['deepseek_v3', 'moe'])
class DeepSeekV3Pipeline(DeepSeekV3):
  """deepseek-v3, pipelined over four TPU slices. Five of its layers use FSDP across the slices."""

  TOPOLOGY = 'v5p-256'
  DCN_MESH_SHAPE = {'pipeline': 4}
  ICI_MESH_SHAPE = {'fsdp': 16, 'expert': 8}
  PIPELINE_REPEATS = 2
  PERCORE_BATCH_SIZE = 4
  GRADIENT_ACCUMULATION_STEPS = 16
  MOE_DISPATCH = 'ring_3d'

  def mini(self) -> dict[str, Any]:
    return super().mini() | {'NUM_LAYERS': 5}
