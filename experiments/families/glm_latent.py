"""GLM-4.7-Flash and GLM-5, which have DeepSeek's latent attention."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Count
from paxml_moe.errors import UserError
from paxml_moe.experiment_registry import register
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.deepseek import DeepSeekV3
from paxml_moe.experiments.families.deepseek_sparse import DeepSeekV32
from paxml_moe.experiments.gpu_nodes import beside_replicas, on_any_nodes
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.attention.indexer import SharedIndexer


class _GlmSettings(DeepSeekV3):
  """The values in which both families differ from DeepSeek V3."""

  VOCAB_SIZE = 154_880
  NORM_EPSILON = 1e-5
  UNROTATED_DIMS = 192
  VALUE_DIMS = 256
  ROPE_SCALING: dict[str, Any] | None = None
  EXPERT_GROUPS = 1
  GROUPS_PER_TOKEN = 1
  ADD_BOS = None


class Glm4MoeLite(_GlmSettings):
  """DeepSeek V3 with plain RoPE, wider heads, and its experts in one group."""

  NUM_LAYERS = 47
  MODEL_DIMS = 2048
  HIDDEN_DIMS = 10_240
  NUM_HEADS = 20
  QUERY_RANK = 768
  ROPE_THETA = 1e6
  FIRST_DENSE_LAYERS = 1
  NUM_EXPERTS = 64
  EXPERTS_PER_TOKEN = 4
  EXPERT_DIMS = 1536
  ROUTE_SCALE = 1.8


class GlmMoeDsa(_GlmSettings, DeepSeekV32):
  """DeepSeek V3.2, in which a layer may attend to the keys that an earlier one's indexer chose."""

  NUM_LAYERS = 78
  MODEL_DIMS = 6144
  HIDDEN_DIMS = 12_288
  NUM_HEADS = 64
  QUERY_RANK = 2048
  ROPE_THETA = 8e6
  INDEXER_HEADS = 32

  FIRST_INDEXER_LAYERS: Count = 2  # Layers at the start with an indexer, before INDEXER_PATTERN.
  # Repeats over the other layers: 'full' has an indexer, and 'shared' reuses the last one's keys.
  INDEXER_PATTERN: list[str] = ['full', 'shared', 'shared', 'shared']

  def indexer_kinds(self) -> list[str]:
    """Whether each layer is 'full' or 'shared'."""
    first = min(self.FIRST_INDEXER_LAYERS, self.NUM_LAYERS)
    kinds = ['full'] * first + [
      patterns.kind_at('INDEXER_PATTERN', self.INDEXER_PATTERN, layer, ('full', 'shared'))
      for layer in range(self.NUM_LAYERS - first)
    ]
    if kinds[0] == 'shared':
      raise UserError(
        'The first layer has no earlier indexer to share. Start INDEXER_PATTERN with full, or set '
        'FIRST_INDEXER_LAYERS.'
      )
    return kinds

  def mixer(self, layer: int) -> Config:
    mixer, kinds = super().mixer(layer), self.indexer_kinds()
    if kinds[layer] == 'shared':
      mixer.indexer_tpl = fdl.Config(SharedIndexer, top_k=self.INDEXER_TOP_K)
    elif 'shared' in kinds:
      # Also where the next layer is 'full', so that all such layers are alike and share a scan.
      mixer.core_tpl.shares_selection = True
    return mixer

  def indexer_rope(self) -> Config:
    return fdl.copy_with(super().indexer_rope(), pairing='adjacent')

  def prediction_block(self) -> Config:
    """Like the last layer, but it always has an indexer, as the first layer does."""
    return fdl.copy_with(super().prediction_block(), mixer_tpl=self.mixer(0))

  def mini(self) -> dict[str, Any]:
    if 'shared' not in self.indexer_kinds():
      return super().mini()
    # After the first layer, [shared, full] runs twice. So a selection passes into a scan, from one
    # of its iterations to the next, and likewise into and between two pipeline stages.
    return super().mini() | {
      'NUM_LAYERS': 5,
      'FIRST_INDEXER_LAYERS': 0,
      'INDEXER_PATTERN': ['full', 'shared'],
    }


@register(tags=['glm4_moe_lite', 'moe', 'gpu'])
class Glm47Flash(Glm4MoeLite):
  """glm-4.7-flash: 30B parameters, less its prediction layer."""

  TOPOLOGY = 'h100-16'
  ICI_MESH_SHAPE = on_any_nodes(expert=8)
  ZERO1 = beside_replicas()


@register(tags=['glm_moe_dsa', 'moe'])
class Glm52Sparse(GlmMoeDsa):
  """glm-5.2: 743B parameters, less its prediction layer. 21 of its 78 layers have an indexer."""

  TOPOLOGY = 'tpu7x-1024'
  ICI_MESH_SHAPE = {'fsdp': 64, 'expert': 16}
  MOE_DISPATCH = 'ring_3d'
