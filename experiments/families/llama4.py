"""Llama 4's text stack."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Size
from paxml_moe.experiment_registry import register
from paxml_moe.experiments import patterns
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.attention.rope import PositionTemperature


class Llama4(MoeTransformer):
  """Chunked attention with RoPE, and global attention without RoPE in every fourth layer.

  The sigmoid of the router's logit scales an expert's input. There is also a shared expert.
  """

  attention_kinds = ('full', 'chunked')

  ATTENTION_PATTERN = ['chunked', 'chunked', 'chunked', 'full']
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
  RENORMALIZE_ROUTES = False
  BALANCE_LOSS_WEIGHT = 0.001

  ATTENTION_CHUNK_SIZE: Size | None = 8192  # 'chunked' layers attend within chunks of this length.
  QK_NORM: bool = False  # Norms queries and keys after RoPE, without a gain.
  ATTENTION_TEMPERATURE: float = 0.1  # How fast queries grow with position, in NoPE layers.
  ATTENTION_TEMPERATURE_PERIOD: Size = 8192  # ATTENTION_TEMPERATURE steps up every so many tokens.

  @property
  def ROPE_PATTERN(self) -> list[bool]:
    """Whether each layer of one period has RoPE."""
    return [kind == 'chunked' for kind in self.ATTENTION_PATTERN]

  def has_rope(self, layer: int) -> bool:
    return patterns.kind_at('ROPE_PATTERN', self.ROPE_PATTERN, layer, (False, True))

  def mixer(self, layer: int) -> Config:
    attention = super().mixer(layer)
    if self.attention_kind(layer) == 'chunked':
      attention.core_tpl.chunk_size = self.ATTENTION_CHUNK_SIZE
    if self.has_rope(layer):
      attention.rope_tpl.pairing = 'adjacent'
      if self.QK_NORM:
        attention.qk_norm_tpl = fdl.copy_with(self.norm(), use_gain=False)
        attention.norm_after_rope = True
    else:
      attention.rope_tpl = None
      if self.ATTENTION_TEMPERATURE:
        attention.query_tpl = fdl.Config(
          PositionTemperature,
          period=self.ATTENTION_TEMPERATURE_PERIOD,
          strength=self.ATTENTION_TEMPERATURE,
        )
    return attention

  def router(self, layer: int) -> Config:
    return fdl.copy_with(super().router(layer), scoring='sigmoid')

  def experts(self) -> Config:
    return fdl.copy_with(super().experts(), weight_input=True)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {
      'ATTENTION_CHUNK_SIZE': self.ATTENTION_CHUNK_SIZE and 8,
      'ATTENTION_TEMPERATURE_PERIOD': 4,
    }


@register(tags=['llama4', 'moe'])
class Llama4Explicit128E(Llama4):
  """llama4-17b-128e (Maverick): 400B parameters, with experts in every second layer."""

  NUM_EXPERTS = 128
  FFN_PATTERN = ['dense', 'moe']
  MAX_SEQ_LEN = 8192
  TOPOLOGY = 'v5p-1024'
  ICI_MESH_SHAPE = {'fsdp': 64, 'expert': 8}
  MOE_DISPATCH = 'all_to_all'

  def mini(self) -> dict[str, Any]:
    # Keep all four ATTENTION_PATTERN entries, so that chunked layers have both MLPs and MoEs.
    return super().mini() | {'ATTENTION_PATTERN': self.ATTENTION_PATTERN, 'NUM_LAYERS': 4}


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
