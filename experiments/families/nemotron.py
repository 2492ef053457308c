"""Nemotron 3."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Amount, Size
from paxml_moe.errors import check_range
from paxml_moe.experiment_registry import register
from paxml_moe.experiments import patterns
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.routing import BiasedRouting, GroupedRouting
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.attention.dot_product import DotProductAttention
from paxml_moe.layers.attention.grouped_query import GroupedQueryAttention
from paxml_moe.layers.feed_forward import UngatedMlp
from paxml_moe.layers.recurrent.mamba import Mamba2

MAMBA, ATTENTION, EXPERTS, MLP = LAYER_KINDS = ('M', '*', 'E', '-')


class NemotronH(BiasedRouting, GroupedRouting):
  """Each layer is Mamba-2, attention without RoPE, or ungated experts that may work in a latent."""

  NUM_LAYERS = 88
  MODEL_DIMS = 4096
  HIDDEN_DIMS = 2688
  NUM_HEADS = 32
  NUM_KV_HEADS = 2
  DIMS_PER_HEAD = 128
  VOCAB_SIZE = 131_072
  ACTIVATION = 'relu2'
  NORM_EPSILON = 1e-5
  FIRST_DENSE_LAYERS = 0
  NUM_EXPERTS = 512
  EXPERTS_PER_TOKEN = 22
  EXPERT_DIMS = 2688
  SHARED_EXPERTS = 1
  SHARED_EXPERT_DIMS = 5376
  ROUTE_SCALE = 5.0
  BALANCE_LOSS_WEIGHT = 0.0001

  # A repeating text with a letter for each layer: M Mamba-2, * attention, E experts, - an MLP.
  LAYER_PATTERN: str = 3 * 'MEMEMEM*E' + 4 * 'MEMEMEMEM*E' + 'MEMEMEM*E' + 'MEMEMEME'
  EXPERT_LATENT_DIMS: Size | None = 1024  # The width that routed experts take. None is MODEL_DIMS.
  MAMBA_HEADS: Size = 128  # The heads of a Mamba-2 layer.
  MAMBA_HEAD_DIMS: Size = 64  # The width of a Mamba-2 head.
  MAMBA_GROUPS: Size = 8  # Groups of Mamba-2 heads. The heads of one share B, C and a norm.
  MAMBA_STATE_DIMS: Size = 128  # Mamba-2's state size, which is the width of B and C.
  MAMBA_CONV_WIDTH: Size = 4  # Tokens that Mamba-2's short convolution spans.
  MAMBA_CONV_BIAS: bool = True  # Mamba-2's convolution has a bias.
  MAMBA_BIAS: bool = False  # Mamba-2's projections have biases.
  MAMBA_ACTIVATION: str = 'silu'  # The activation function after Mamba-2's convolution.
  MAMBA_MIN_TIME_STEP: Amount = 0.0  # Clamps Mamba-2's time step from below.
  MAMBA_MAX_TIME_STEP: Amount | None = None  # Clamps Mamba-2's time step from above.
  MAMBA_CHUNK_SIZE: Size = 64  # Tokens per chunk of Mamba-2's recurrence. It changes no result.

  def layer_kind(self, layer: int) -> str:
    return patterns.kind_at('LAYER_PATTERN', self.LAYER_PATTERN, layer, LAYER_KINDS)

  def is_moe(self, layer: int) -> bool:
    return self.layer_kind(layer) == EXPERTS

  def block(self, layer: int) -> Config:
    if self.layer_kind(layer) in (MAMBA, ATTENTION):
      return self.block_of(self.mixer(layer), None)
    return self.block_of(None, self.ffn(layer))

  def prediction_block(self) -> Config:
    """Attention and then experts, as in the published models."""
    return self.block_of(self.attention(), self.moe(self.NUM_LAYERS))

  def mixer(self, layer: int) -> Config:
    return self.mamba() if self.layer_kind(layer) == MAMBA else self.attention()

  def attention(self) -> Config:
    return fdl.Config(
      GroupedQueryAttention,
      num_heads=self.NUM_HEADS,
      num_kv_heads=self.NUM_KV_HEADS,
      head_dims=self.DIMS_PER_HEAD,
      core_tpl=fdl.Config(DotProductAttention),
      linear_tpl=self.linear(self.ATTENTION_BIAS),
    )

  def mamba(self) -> Config:
    check_range('MAMBA_MAX_TIME_STEP', self.MAMBA_MAX_TIME_STEP, above=0)
    check_range('MAMBA_MIN_TIME_STEP', self.MAMBA_MIN_TIME_STEP, at_most=self.MAMBA_MAX_TIME_STEP)
    return fdl.Config(
      Mamba2,
      num_key_heads=self.MAMBA_GROUPS,
      num_value_heads=self.MAMBA_HEADS,
      key_dims=self.MAMBA_STATE_DIMS,
      value_dims=self.MAMBA_HEAD_DIMS,
      conv_width=self.MAMBA_CONV_WIDTH,
      chunk_size=self.MAMBA_CHUNK_SIZE,
      activation=self.MAMBA_ACTIVATION,
      use_conv_bias=self.MAMBA_CONV_BIAS,
      min_time_step=self.MAMBA_MIN_TIME_STEP,
      max_time_step=self.MAMBA_MAX_TIME_STEP,
      norm_epsilon=self.NORM_EPSILON,
      linear_tpl=self.linear(self.MAMBA_BIAS),
    )

  def mlp(self, hidden_dims: int) -> Config:
    linear = self.linear(self.MLP_BIAS)
    return fdl.Config(UngatedMlp, hidden_dims, self.ACTIVATION, linear_tpl=linear)

  def experts(self) -> Config:
    return fdl.copy_with(super().experts(), gated=False)

  def moe(self, layer: int) -> Config:
    moe = super().moe(layer)
    if self.EXPERT_LATENT_DIMS is not None:
      moe.latent_dims, moe.latent_linear_tpl = self.EXPERT_LATENT_DIMS, self.linear(self.MLP_BIAS)
    return moe

  def mini(self) -> dict[str, Any]:
    pattern = ''.join(patterns.each_once(self.LAYER_PATTERN))
    return super().mini() | {
      'NUM_LAYERS': 2 * len(pattern),
      'LAYER_PATTERN': pattern,
      'EXPERT_LATENT_DIMS': self.EXPERT_LATENT_DIMS and 48,
      'MAMBA_HEADS': 8,
      'MAMBA_HEAD_DIMS': 16,
      'MAMBA_GROUPS': 4,
      'MAMBA_STATE_DIMS': 8,
      'MAMBA_CHUNK_SIZE': 8,
    }


@register(tags=['nemotron_h', 'moe', 'gpu'])
class Nemotron3Super120B(NemotronH):
  """nemotron-3-super-120b-a12b, less its prediction layer."""

  TOPOLOGY = 'h200-32'
  ICI_MESH_SHAPE = on_any_nodes(expert=8)
  ZERO1 = beside_replicas()
