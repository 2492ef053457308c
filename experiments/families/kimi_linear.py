"""Kimi Linear."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Size
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.families.deepseek import DeepSeekV3
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.recurrent.gated_delta_net import KimiDeltaAttention


class KimiLinear(DeepSeekV3):
  """DeepSeek V3's experts, under Kimi's delta attention and some latent attention without RoPE."""

  attention_kinds = ('full', 'linear')

  NUM_LAYERS = 27
  ATTENTION_PATTERN = 6 * ['linear', 'linear', 'linear', 'full'] + ['linear', 'linear', 'full']
  MODEL_DIMS = 2304
  HIDDEN_DIMS = 9216
  NUM_HEADS = 32
  VOCAB_SIZE = 163_840
  NORM_EPSILON = 1e-5
  ROPE_SCALING: dict[str, Any] | None = None
  QUERY_RANK = None  # type: ignore[assignment]
  FIRST_DENSE_LAYERS = 1
  EXPERT_DIMS = 1024
  EXPERT_GROUPS = 1
  GROUPS_PER_TOKEN = 1
  ROUTE_SCALE = 2.446
  ADD_BOS = None

  DELTA_HEADS: Size = 32  # The heads of Kimi's delta attention.
  DELTA_HEAD_DIMS: Size = 128  # The width of a head of Kimi's delta attention.
  DELTA_CONV_WIDTH: Size = 4  # Tokens that the short convolution of delta attention spans.
  DELTA_CHUNK_SIZE: Size = 64  # Tokens per chunk of the delta rule. It changes no result.

  def mixer(self, layer: int) -> Config:
    if self.attention_kind(layer) == 'full':
      return super().mixer(layer)
    return fdl.Config(
      KimiDeltaAttention,
      num_key_heads=self.DELTA_HEADS,
      num_value_heads=self.DELTA_HEADS,
      key_dims=self.DELTA_HEAD_DIMS,
      value_dims=self.DELTA_HEAD_DIMS,
      conv_width=self.DELTA_CONV_WIDTH,
      chunk_size=self.DELTA_CHUNK_SIZE,
      activation=self.ACTIVATION,
      output_norm_tpl=self.norm(),
      linear_tpl=self.linear(),
    )

  def rope(self) -> None:
    """The ROTATED_DIMS channels that all heads' keys share are kept, but not rotated."""

  def attention_scale(self) -> float:
    return (self.UNROTATED_DIMS + self.ROTATED_DIMS) ** -0.5

  def mini(self) -> dict[str, Any]:
    return super().mini() | {
      'DELTA_HEADS': 8,
      'DELTA_HEAD_DIMS': 8,
      'DELTA_CHUNK_SIZE': 8,
      # It smooths a document's first output, as in `DeltaNetHybrid.mini`. With a smaller one, fp8's
      # rounding error swamps the gradient of the first output norm.
      'NORM_EPSILON': 1e-2,
    }


@register(tags=['kimi_linear', 'moe', 'gpu'])
class KimiLinear48B(KimiLinear):
  """kimi-linear-48b-a3b."""

  TOPOLOGY = 'h200-16'
  ICI_MESH_SHAPE = on_any_nodes(expert=8)
  ZERO1 = beside_replicas()
