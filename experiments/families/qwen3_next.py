"""Qwen3-Next and Qwen3.5, in which most layers are Gated DeltaNets."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Count, Size
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.families.qwen3 import Qwen3
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config, PartialRope
from paxml_moe.layers.combinators import Parallel
from paxml_moe.layers.recurrent.gated_delta_net import GatedDeltaNet


class DeltaNetHybrid(PartialRope, Qwen3):
  """Gated DeltaNets, with gated attention in every fourth layer. Norm gains are 1 + w."""

  attention_kinds = ('full', 'linear')

  ATTENTION_PATTERN = ['linear', 'linear', 'linear', 'full']
  NUM_HEADS = 16
  NUM_KV_HEADS = 2
  DIMS_PER_HEAD = 256
  ROPE_THETA = 1e7
  ROPE_SHARE = 0.25

  DELTA_KEY_HEADS: Size = 16  # Query and key heads of a Gated DeltaNet.
  DELTA_VALUE_HEADS: Size = 32  # Value heads of a Gated DeltaNet.
  DELTA_KEY_DIMS: Size = 128  # The width of a Gated DeltaNet's query and key heads.
  DELTA_VALUE_DIMS: Size = 128  # The width of a Gated DeltaNet's value heads.
  DELTA_CONV_WIDTH: Size = 4  # Tokens that a Gated DeltaNet's short convolution spans.
  DELTA_CHUNK_SIZE: Size = 64  # Tokens per chunk of the delta rule. It changes no result.

  def mixer(self, layer: int) -> Config:
    if self.attention_kind(layer) == 'full':
      return fdl.copy_with(super().mixer(layer), gate_output=True)
    return fdl.Config(
      GatedDeltaNet,
      num_key_heads=self.DELTA_KEY_HEADS,
      num_value_heads=self.DELTA_VALUE_HEADS,
      key_dims=self.DELTA_KEY_DIMS,
      value_dims=self.DELTA_VALUE_DIMS,
      conv_width=self.DELTA_CONV_WIDTH,
      chunk_size=self.DELTA_CHUNK_SIZE,
      activation=self.ACTIVATION,
      output_norm_tpl=super().norm(),
      linear_tpl=self.linear(),
    )

  def norm(self) -> Config:
    return fdl.copy_with(super().norm(), gain_offset=1.0)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {
      'DELTA_KEY_HEADS': 4,
      'DELTA_VALUE_HEADS': 8,
      'DELTA_KEY_DIMS': 8,
      'DELTA_VALUE_DIMS': 16,
      'DELTA_CHUNK_SIZE': 8,
      # A document's first output is (q · k) v, which the output norm turns into almost sign(q · k).
      # In very short documents, that discontinuity would dominate the gradient and its rounding
      # error. A larger epsilon smooths it.
      'NORM_EPSILON': 1e-3,
    }


class Qwen3Next(DeltaNetHybrid, MoeTransformer):
  """Gated DeltaNets and gated attention, with experts and a shared one that each token gates."""

  NUM_LAYERS = 48
  MODEL_DIMS = 2048
  HIDDEN_DIMS = 5120
  NUM_EXPERTS = 512
  EXPERTS_PER_TOKEN = 10
  EXPERT_DIMS = 512
  SHARED_EXPERTS = 1
  BALANCE_LOSS_WEIGHT = 0.001

  def shared_expert(self) -> Config:
    return self.gated(super().shared_expert())


class Qwen35Moe(Qwen3Next):
  """Qwen3-Next's templates. Only the layout of its published weights differs."""

  NUM_LAYERS = 40
  VOCAB_SIZE = 248_320
  NUM_EXPERTS = 256
  EXPERTS_PER_TOKEN = 8


class Qwen35(DeltaNetHybrid):
  """Qwen3-Next's mixers, with one MLP in each layer."""

  NUM_LAYERS = 32
  MODEL_DIMS = 4096
  HIDDEN_DIMS = 12_288
  NUM_KV_HEADS = 4
  VOCAB_SIZE = 248_320

  SHARED_EXPERTS: Count = 0  # Adds a sigmoid-gated MLP of width SHARED_EXPERTS * HIDDEN_DIMS.

  def ffn(self, layer: int) -> Config:
    if not self.SHARED_EXPERTS or self.UPCYCLE_EXPERTS:
      return super().ffn(layer)
    shared = self.gated(self.mlp(self.SHARED_EXPERTS * self.HIDDEN_DIMS))
    return fdl.Config(Parallel, branch_tpls={'dense': super().ffn(layer), 'shared': shared})


@register(tags=['qwen3_next', 'moe'])
class Qwen3Next80B(Qwen3Next):
  """qwen3-next-80b-a3b."""

  TOPOLOGY = 'v5p-64'
  ICI_MESH_SHAPE = {'fsdp': 4, 'expert': 8}
  MOE_DISPATCH = 'ring_3d'


@register(tags=['qwen3_5', 'dense'])
class Qwen35Dense(Qwen35):
  """qwen3.5-9b."""

  MAX_SEQ_LEN = 2048
  TOPOLOGY = 'v6e-8'
  ICI_MESH_SHAPE = {'fsdp': 8}


@register(tags=['qwen3_5_moe', 'moe'])
class Qwen35Moe35B(Qwen35Moe):
  """qwen3.5-35b-a3b."""

  TOPOLOGY = 'v5p-16'
  ICI_MESH_SHAPE = {'fsdp': 2, 'expert': 4}
  MOE_DISPATCH = 'ring_3d'
