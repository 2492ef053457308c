"""Gemma 4's text stack."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Amount, Size
from paxml_moe.errors import check_range
from paxml_moe.experiment_registry import register
from paxml_moe.experiments import rope_settings
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.combinators import Chain, FixedScale, Parallel


class Gemma4(MoeTransformer):
  """Sliding-window attention, with full attention and wider heads in every sixth layer.

  The experts run in parallel with a dense MLP. Every sub-layer has a norm before and after it.
  """

  ATTENTION_PATTERN = ['sliding'] * 5 + ['full']
  SLIDING_WINDOW = 1024
  NUM_LAYERS = 30
  MODEL_DIMS = 2816
  HIDDEN_DIMS = 2112
  NUM_HEADS = 16
  NUM_KV_HEADS = 8
  DIMS_PER_HEAD = 256
  VOCAB_SIZE = 262_144
  TIE_EMBEDDINGS = True
  ACTIVATION = 'gelu_tanh'
  NUM_EXPERTS = 128
  EXPERTS_PER_TOKEN = 8
  EXPERT_DIMS = 704
  BALANCE_LOSS_WEIGHT = 0.001
  ADD_BOS = 'config'

  FULL_KV_HEADS: Size = 2  # NUM_KV_HEADS for the layers with full attention.
  FULL_DIMS_PER_HEAD: Size = 512  # DIMS_PER_HEAD for the layers with full attention.
  FULL_ROPE_THETA: Amount = 1e6  # ROPE_THETA for the layers with full attention.
  # ROPE_SCALING for the layers with full attention.
  FULL_ROPE_SCALING: dict[str, Any] | None = {
    'rope_type': 'proportional',
    'partial_rotary_factor': 0.25,
  }
  FULL_KEYS_AS_VALUES: bool = True  # Full-attention layers use their raw keys as their values.
  LOGIT_CAP: float | None = 30.0  # Logits become cap * tanh(logits / cap).

  def attention_kind(self, layer: int) -> str:
    """The last layer always has full attention, whatever ATTENTION_PATTERN says."""
    return 'full' if layer == self.NUM_LAYERS - 1 else super().attention_kind(layer)

  def embedding(self) -> Config:
    return fdl.copy_with(super().embedding(), scale=self.base_dims() ** 0.5)

  def head(self) -> Config:
    check_range('LOGIT_CAP', self.LOGIT_CAP, above=0)
    return fdl.copy_with(super().head(), logit_cap=self.LOGIT_CAP)

  def block(self, layer: int) -> Config:
    block = super().block(layer)
    block.mixer_post_norm_tpl, block.ffn_post_norm_tpl = self.norm(), self.norm()
    block.output_tpl = fdl.Config(FixedScale)
    if self.is_moe(layer):
      block.ffn_norm_tpl = None  # The MLP, the router and the experts have their own norms.
    return block

  def mixer(self, layer: int) -> Config:
    attention = super().mixer(layer)
    attention.qk_norm_tpl = self.norm()
    attention.value_norm_tpl = fdl.copy_with(self.norm(), use_gain=False)
    attention.core_tpl.scale = 1.0
    if self.attention_kind(layer) == 'full':
      attention.num_kv_heads = self.FULL_KV_HEADS
      attention.head_dims = self.FULL_DIMS_PER_HEAD
      attention.keys_as_values = self.FULL_KEYS_AS_VALUES
      attention.rope_tpl = rope_settings.rope(self.FULL_ROPE_THETA, self.FULL_ROPE_SCALING)
    return attention

  def moe(self, layer: int) -> Config:
    mixture = fdl.copy_with(super().moe(layer), expert_input_tpl=self.norm())
    branches = {
      'dense': {'norm': self.norm(), 'mlp': self.mlp(self.HIDDEN_DIMS), 'post_norm': self.norm()},
      'routed': {'moe': mixture, 'post_norm': self.norm()},
    }
    chains = {name: fdl.Config(Chain, step_tpls=steps) for name, steps in branches.items()}
    return fdl.Config(Parallel, branch_tpls=chains)

  def router(self, layer: int) -> Config:
    norm = fdl.copy_with(self.norm(), output_scale=self.base_dims() ** -0.5)
    return fdl.copy_with(super().router(layer), input_tpl=norm, per_expert_scale=True)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {'FULL_KV_HEADS': 1, 'FULL_DIMS_PER_HEAD': 32}


@register(tags=['gemma4', 'moe'])
class Gemma4Moe26B(Gemma4):
  """gemma4-26b-a4b."""

  TOPOLOGY = 'v5p-16'
  ICI_MESH_SHAPE = {'fsdp': 2, 'expert': 4}
  MOE_DISPATCH = 'ring_3d'
