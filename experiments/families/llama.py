"""Llama, Mistral and Mixtral, which use the default layer templates unchanged."""

from paxml_moe.experiment_registry import register
from paxml_moe.experiments import gpu_nodes
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import DenseTransformer
from paxml_moe.sharding.mesh import MeshShape, named_sizes


class Llama(DenseTransformer):
  """Grouped-query attention with RoPE, and SwiGLU."""

  NORM_EPSILON = 1e-5


class Mistral(DenseTransformer):
  """Llama's block, whose attention may have a SLIDING_WINDOW."""

  NUM_LAYERS = 32
  MODEL_DIMS = 4096
  HIDDEN_DIMS = 14_336
  NUM_HEADS = 32
  NUM_KV_HEADS = 8
  NORM_EPSILON = 1e-5
  ROPE_THETA = 1e6


class Mixtral(Mistral, MoeTransformer):
  """Mistral with experts in place of every MLP."""

  BALANCE_LOSS_WEIGHT = 0.02


@register(tags=['llama', 'dense'])
class SmolLM2(Llama):
  """SmolLM2-135M, from fresh weights."""

  NUM_LAYERS = 30
  MODEL_DIMS = 576
  HIDDEN_DIMS = 1536
  NUM_HEADS = 9
  NUM_KV_HEADS = 3
  VOCAB_SIZE = 49_152
  TIE_EMBEDDINGS = True
  ROPE_THETA = 1e5
  MAX_SEQ_LEN = 2048
  PERCORE_BATCH_SIZE = 8
  TOPOLOGY = 'v6e-4'
  ICI_MESH_SHAPE = {'data': 4}


@register(tags=['mistral', 'dense'])
class Mistral7B(Mistral):
  """mistral-7b v0.2, which has no window."""

  TOPOLOGY = 'v6e-8'
  ICI_MESH_SHAPE = {'fsdp': 8}


@register(tags=['mixtral', 'moe'])
class Mixtral8x7B(Mixtral):
  """mixtral-8x7b: 47B parameters."""

  TOPOLOGY = 'v5p-32'
  MOE_DISPATCH = 'ring_3d'
  ZERO1 = gpu_nodes.beside_replicas()

  @property
  def ICI_MESH_SHAPE(self) -> MeshShape:  # type: ignore[override]
    """On GPUs FSDP alone, whose traffic can overlap computation, as that of tokens cannot."""
    return gpu_nodes.mesh_of(self) if self._is_for_gpus() else {'fsdp': 4, 'expert': 4}

  @property
  def PREFETCH_WEIGHTS(self) -> bool:  # type: ignore[override]
    """On several GPUs that gather all the experts."""
    has_experts_in_place = named_sizes(self.ICI_MESH_SHAPE)['expert'] != 1
    return self._is_for_gpus() and self.num_devices() > 1 and not has_experts_in_place

  def _is_for_gpus(self) -> bool:
    return self.TOPOLOGY is not None and self.platform() == 'gpu'
