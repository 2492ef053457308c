"""Llama 4's text stack."""

from typing import Any

import fiddle as fdl

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.attention.rope import PositionTemperature
from paxml_moe.layers.normalization import RmsNorm


class Llama4(MoeTransformer):
  """Chunked attention with RoPE, and now and then global attention without. The sigmoid of the
  router's logit scales an expert's input, and a shared expert stands beside the routed ones."""

  NUM_LAYERS = 48
  MODEL_DIMS = 5120
  HIDDEN_DIMS = 16_384
  NUM_HEADS = 40
  NUM_KV_HEADS = 8
  DIMS_PER_HEAD = 128
  VOCAB_SIZE = 202_048
  NORM_EPSILON = 1e-5
  ROPE_THETA = 500_000.0
  EXPERT_DIMS = 8192
  EXPERTS_PER_TOKEN = 1
  SHARED_EXPERTS = 1
  BALANCE_LOSS_WEIGHT = 0.001

  MOE_LAYER_INTERVAL: int = 1  # Every so many layers, the last has experts.
  GLOBAL_LAYER_INTERVAL: int = 4  # Every so many layers, the last attends globally, without RoPE.
  ATTENTION_CHUNK_SIZE: int | None = 8192  # The other layers attend within chunks of this length.
  QK_NORM: bool = False  # Norms queries and keys after RoPE, without a gain.
  ATTENTION_TEMPERATURE: float = 0.1  # How strongly global layers sharpen late queries.
  ATTENTION_TEMPERATURE_PERIOD: int = 8192  # The positions between two steps of that sharpening.

  def is_moe(self, layer: int) -> bool:
    return (layer + 1) % self.MOE_LAYER_INTERVAL == 0

  def is_global(self, layer: int) -> bool:
    return (layer + 1) % self.GLOBAL_LAYER_INTERVAL == 0

  def mixer(self, layer: int) -> Config:
    attention = super().mixer(layer)
    if self.is_global(layer):
      attention.rope_tpl = None
      if self.ATTENTION_TEMPERATURE:
        attention.query_tpl = fdl.Config(
          PositionTemperature,
          period=self.ATTENTION_TEMPERATURE_PERIOD,
          strength=self.ATTENTION_TEMPERATURE,
        )
    else:
      attention.rope_tpl.pairing = 'adjacent'
      attention.core_tpl.chunk_size = self.ATTENTION_CHUNK_SIZE
      if self.QK_NORM:
        attention.qk_norm_tpl = fdl.Config(RmsNorm, epsilon=self.NORM_EPSILON, use_gain=False)
        attention.norm_after_rope = True
    return attention

  def router(self, layer: int) -> Config:
    return fdl.copy_with(super().router(layer), scoring='sigmoid', renormalize=False)

  def experts(self) -> Config:
    return fdl.copy_with(super().experts(), weight_input=True)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {
      'NUM_LAYERS': 4,
      'ATTENTION_CHUNK_SIZE': 8,
      'ATTENTION_TEMPERATURE_PERIOD': 4,
    }


@register(tags=['llama4', 'moe'])
class Llama4Explicit128E(Llama4):
  """llama4-17b-128e (Maverick): 400B parameters, with experts in every second layer."""

  NUM_EXPERTS = 128
  MOE_LAYER_INTERVAL = 2
  MAX_SEQ_LEN = 8192
  TOPOLOGY = 'v5p-1024'
  ICI_MESH_SHAPE = {'fsdp': 64, 'expert': 8}
  MOE_DISPATCH = 'all_to_all'


@register(tags=['llama4', 'moe'])
class Llama4Explicit16EZero1(Llama4):
  """llama4-17b-16e (Scout): 108B parameters, under ZeRO-1 with gradient accumulation."""

  NUM_EXPERTS = 16
  QK_NORM = True
  ROPE_SCALING = {
    'rope_type': 'llama3',
    'factor': 16.0,
    'low_freq_factor': 1.0,
    'high_freq_factor': 1.0,
    'original_max_position_embeddings': 8192,
  }
  PERCORE_BATCH_SIZE = 4
  GRADIENT_ACCUMULATION_STEPS = 4
  TOPOLOGY = 'v5p-256'
  ICI_MESH_SHAPE = {'data': 8, 'expert': 16}
  ZERO1 = True
  MOE_DISPATCH = 'all_to_all'
