"""DeepSeek V4."""

from typing import Any, Literal

import fiddle as fdl

from paxml_moe.config.values import Amount, Count, Size
from paxml_moe.errors import UserError
from paxml_moe.experiment_registry import register
from paxml_moe.experiments import rope_settings
from paxml_moe.experiments.families.deepseek_sparse import IndexedTransformer
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers import hyper_connections as mhc
from paxml_moe.layers.attention.compressed import CompressedAttention
from paxml_moe.layers.attention.compressor import Compressor
from paxml_moe.layers.attention.sparse import SparseAttention
from paxml_moe.layers.moe.hash_choice import HashChoice


class DeepSeekV4(IndexedTransformer, MoeTransformer):
  """Compressed attention, hyper-connections, and hash routing by token id in the first layers.

  Every layer attends to a sliding window. An 'indexed' layer also attends to the top-k compressed
  short blocks of tokens, and a 'compressed' layer to all the compressed long blocks.
  """

  attention_kinds = ('sliding', 'indexed', 'compressed')

  ATTENTION_PATTERN = ['indexed', 'compressed']
  SLIDING_WINDOW = 128
  NUM_LAYERS = 43
  MODEL_DIMS = 4096
  NUM_HEADS = 64
  DIMS_PER_HEAD = 512
  VOCAB_SIZE = 129_280
  INDEXER_TOP_K = 512
  NUM_EXPERTS = 256
  EXPERTS_PER_TOKEN = 6
  EXPERT_DIMS = 2048
  SHARED_EXPERTS = 1
  BALANCE_LOSS_WEIGHT = 0.0001
  MHC_EXPANSION_RATE = 4
  ADD_BOS = 'config'

  FIRST_SLIDING_LAYERS: Count = 2  # Layers at the start that are 'sliding', whatever the pattern.
  INDEXED_RATE: Size = 4  # Tokens that an 'indexed' layer compresses into one key.
  COMPRESSED_RATE: Size = 128  # Tokens that a 'compressed' layer compresses into one key.
  QUERY_RANK: Size = 1024  # The rank of the queries' latent.
  OUTPUT_GROUPS: Size = 8  # Groups of heads, each with an output projection of its own.
  OUTPUT_RANK: Size = 1024  # The width that each group of heads is projected to.
  ROTATED_DIMS: Size = 64  # RoPE rotates this many channels at the end of a head.
  COMPRESSED_ROPE_THETA: Amount = 160_000.0  # ROPE_THETA for 'indexed' and 'compressed' layers.
  # ROPE_SCALING for 'indexed' and 'compressed' layers.
  COMPRESSED_ROPE_SCALING: dict[str, Any] | None = {
    'rope_type': 'yarn',
    'factor': 16.0,
    'original_max_position_embeddings': 65_536,
    'attention_factor': 1.0,
  }
  HASH_LAYERS: list[int] = [0, 1, 2]  # The layers whose experts are fixed for each token id.
  ROUTER_SCORING: Literal['sqrt_softplus', 'sigmoid'] = 'sqrt_softplus'  # Turns logits into scores.
  ROUTE_SCALE: Amount = 1.5  # Multiplies the weights of a token's routed experts.
  ROUTER_BIAS_UPDATE_RATE: Amount = 0.001  # The balancing bias's step size. 0 freezes the bias.
  ACTIVATION_LIMIT: Amount | None = 10.0  # Clips the gate and up projections of every expert.
  MHC_EPSILON: Amount = 1e-6  # Keeps mHC's input weights and Sinkhorn's divisors above zero.
  MHC_SINKHORN_ITERATIONS: Size = 20  # Rounds that normalize mHC's stream-mixing matrix.

  def attention_kind(self, layer: int) -> str:
    if layer < self.FIRST_SLIDING_LAYERS:
      return 'sliding'
    return super().attention_kind(layer - self.FIRST_SLIDING_LAYERS)

  def mixer(self, layer: int) -> Config:
    kind = self.attention_kind(layer)
    attention = fdl.Config(
      CompressedAttention,
      num_heads=self.NUM_HEADS,
      head_dims=self.DIMS_PER_HEAD,
      query_rank=self.QUERY_RANK,
      output_groups=self.OUTPUT_GROUPS,
      output_rank=self.OUTPUT_RANK,
      rope_tpl=self.rope() if kind == 'sliding' else self.compressed_rope(),
      norm_tpl=self.norm(),
      head_norm_tpl=fdl.copy_with(self.norm(), use_gain=False),
      core_tpl=fdl.Config(SparseAttention, window=self.SLIDING_WINDOW, use_sinks=True),
      linear_tpl=self.linear(),
      init_std=self.INIT_STD,
    )
    if kind == 'compressed':
      attention.compressor_tpl = self.compressor(self.COMPRESSED_RATE, overlap=False)
    elif kind == 'indexed':
      attention.compressor_tpl = self.compressor(self.INDEXED_RATE, overlap=True)
      attention.indexer_tpl = self.indexer(self.compressed_rope())
      attention.indexer_tpl.compressor_tpl = self.compressor(self.INDEXED_RATE, overlap=True)
    return attention

  def compressor(self, rate: int, overlap: bool) -> Config:
    return fdl.Config(
      Compressor,
      rate=rate,
      overlap=overlap,
      rope_tpl=self.compressed_rope(),
      norm_tpl=self.norm(),
      linear_tpl=self.linear(),
    )

  def rope(self) -> Config:
    return self._on_last_channels(super().rope())

  def compressed_rope(self) -> Config:
    rope = rope_settings.rope(self.COMPRESSED_ROPE_THETA, self.COMPRESSED_ROPE_SCALING)
    return self._on_last_channels(rope)

  def _on_last_channels(self, rope: Config) -> Config:
    return fdl.copy_with(rope, pairing='adjacent', rotated_dims=self.ROTATED_DIMS, side='last')

  def router(self, layer: int) -> Config:
    if any(index < 0 for index in self.HASH_LAYERS):
      raise UserError(f'HASH_LAYERS counts layers from 0, so it cannot be {self.HASH_LAYERS}.')
    router = super().router(layer)
    router.scoring, router.weight_scale = self.ROUTER_SCORING, self.ROUTE_SCALE
    if layer in self.HASH_LAYERS:
      router.choice_tpl = fdl.Config(HashChoice, vocab_size=self.VOCAB_SIZE)
      router.balance_loss_weight = 0.0  # Hash routing is fixed, so no loss could balance it.
    else:
      router.bias_update_rate = self.ROUTER_BIAS_UPDATE_RATE
    return router

  def experts(self) -> Config:
    return fdl.copy_with(super().experts(), activation_limit=self.ACTIVATION_LIMIT)

  def mlp(self, hidden_dims: int) -> Config:
    return fdl.copy_with(super().mlp(hidden_dims), activation_limit=self.ACTIVATION_LIMIT)

  def hyper_connection(self) -> Config:
    connection = fdl.copy_with(super().hyper_connection(), **self._stream_settings())
    if self.MHC_MIXING == 'sinkhorn':
      connection.mixing_tpl.iterations = self.MHC_SINKHORN_ITERATIONS
      connection.mixing_tpl.epsilon = self.MHC_EPSILON
    return connection

  def stream_reduction(self) -> Config:
    return fdl.Config(mhc.WeightedStreams, **self._stream_settings())

  def _stream_settings(self) -> dict[str, Any]:
    return {
      'use_gain': False,
      'scale_init': 1.0,
      'norm_epsilon': self.NORM_EPSILON,
      'epsilon': self.MHC_EPSILON,
      'init_std': self.INIT_STD,
    }

  def mini(self) -> dict[str, Any]:
    small, sliding = super().mini(), min(self.FIRST_SLIDING_LAYERS, 1)
    return small | {
      'NUM_LAYERS': sliding + len(set(self.ATTENTION_PATTERN)),
      'FIRST_SLIDING_LAYERS': sliding,
      'HASH_LAYERS': [0] if self.HASH_LAYERS else [],
      'INDEXED_RATE': 2,
      'COMPRESSED_RATE': 5,
      'QUERY_RANK': 40,
      'OUTPUT_GROUPS': 2,
      'OUTPUT_RANK': 24,
      'ROTATED_DIMS': 8,
    }


@register(tags=['deepseek_v4', 'moe', 'mhc'])
class DeepSeekV4Flash(DeepSeekV4):
  """deepseek-v4-flash: 284B parameters."""

  TOPOLOGY = 'v5p-256'
  ICI_MESH_SHAPE = {'fsdp': 16, 'expert': 8}
  MOE_DISPATCH = 'ring_3d'
