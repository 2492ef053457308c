"""Envy, a stack in the manner of the Switch Transformer."""

import fiddle as fdl

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.families.qwen3 import Qwen3
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config


class Envy(Qwen3, MoeTransformer):
  """Qwen3's attention, a norm after each feed-forward layer, and top-1 experts in every second.

  The one expert's weight is always 1, so the router learns from the balance loss alone.
  """

  FFN_PATTERN = ['dense', 'moe']
  NUM_LAYERS = 24
  VOCAB_SIZE = 32_768
  TIE_EMBEDDINGS = True
  NORM_EPSILON = 1e-5
  ROPE_THETA = 5e5
  NUM_EXPERTS = 128
  EXPERTS_PER_TOKEN = 1
  MOE_DISPATCH = 'all_to_all'

  def block(self, layer: int) -> Config:
    return fdl.copy_with(super().block(layer), ffn_post_norm_tpl=self.norm())

  def head(self) -> Config:
    return fdl.copy_with(super().head(), logit_scale=self.base_dims() ** -0.5)


@register(tags=['envy', 'moe'])
class EnvyTest(Envy):
  """envy-test: 58 thousand parameters, for up to 8 devices of any kind. Its router is frozen."""

  NUM_LAYERS = 4
  MODEL_DIMS = 8
  HIDDEN_DIMS = 16
  NUM_HEADS = 4
  NUM_KV_HEADS = 2
  VOCAB_SIZE = 32
  NUM_EXPERTS = 8
  BALANCE_LOSS_WEIGHT = 0.0
  MAX_SEQ_LEN = 128


@register(tags=['envy', 'moe'])
class EnvySwitchBase(Envy):
  """envy-switch-base: 22B parameters."""

  NUM_LAYERS = 12
  MODEL_DIMS = 1536
  HIDDEN_DIMS = 6144
  NUM_HEADS = 12
  TOPOLOGY = 'v5p-16'
  ICI_MESH_SHAPE = {'expert': 8}


@register(tags=['envy', 'moe'])
class EnvySwitchLarge(Envy):
  """envy-switch-large: 78B parameters."""

  MODEL_DIMS = 2048
  HIDDEN_DIMS = 8192
  NUM_HEADS = 16
  TOPOLOGY = 'v5p-64'
  ICI_MESH_SHAPE = {'fsdp': 2, 'expert': 16}


@register(tags=['envy', 'moe'])
class EnvySwitchXxl(Envy):
  """envy-switch-xxl: 396B parameters."""

  MODEL_DIMS = 8192
  HIDDEN_DIMS = 20_480
  NUM_HEADS = 64
  NUM_KV_HEADS = 8
  NUM_EXPERTS = 64
  TOPOLOGY = 'v5p-256'
  ICI_MESH_SHAPE = {'fsdp': 4, 'expert': 32}
