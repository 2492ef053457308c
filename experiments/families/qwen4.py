"""Qwen4, and Qwen3.8-Flash-Next, which has the same layers."""

from typing import Annotated, Any, Literal

import fiddle as fdl

from paxml_moe.config.values import Count, Size
from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.families.deepseek_sparse import IndexedTransformer
from paxml_moe.experiments.families.qwen3_next import Qwen35Moe
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.attention.block_indexer import MAX_BLOCK_TOKENS, BlockIndexer
from paxml_moe.layers.attention.sparse import SparseAttention
from paxml_moe.layers.block import Block
from paxml_moe.layers.gated_streams import CopyStreams, GatedRead, GatedResidual, StreamNorm
from paxml_moe.layers.ngrams import NgramEmbedding, NgramInjection

_PUBLISHED_EOS = 248_044


class Qwen4Moe(IndexedTransformer, Qwen35Moe):
  """Qwen3.5 with gated residual streams, an indexer over blocks of tokens, and hashed n-grams."""

  NUM_EXPERTS = 512
  EXPERTS_PER_TOKEN = 10
  INDEXER_HEADS = 4
  INDEXER_DIMS = 256
  INDEXER_TOP_K = 512

  GATED_STREAMS: Annotated[int, 2, 256] = 4  # Residual streams, read and written through gates.
  STREAM_GATE_RANK: Size = 320  # The rank of the gate through which the streams are read.
  # The indexer keeps INDEXER_TOP_K blocks of this many tokens.
  INDEXER_BLOCK_TOKENS: Annotated[int, 1, MAX_BLOCK_TOKENS] = 4
  DELTA_GATE: Literal['silu', 'sigmoid'] = 'silu'  # The activation of a DeltaNet's output gate.
  NGRAM_LAYERS: list[int] = []  # The layers, counted from 0, that start by adding hashed n-grams.
  NGRAM_SIZE: Annotated[int, 2, 64] = 3  # The tokens in the longest n-gram. The shortest has 2.
  NGRAM_HEADS: Size = 8  # The hash functions for each length of n-gram.
  NGRAM_HEAD_ROWS: Size = 20_000_000  # Each head has a prime number of rows, and at least this.
  NGRAM_ROW_MULTIPLE: Size = 128  # An n-gram table is padded to a multiple of this many rows.
  NGRAM_CONV_WIDTH: Size = 4  # The taps of the n-grams' convolution, NGRAM_SIZE tokens apart.
  NGRAM_SEED: int = 1234  # Decides the hash's multipliers in fresh weights.

  @property
  def NGRAM_DIMS(self) -> Size:
    """The width of a token's n-gram embeddings, over all lengths and heads."""
    return self.MODEL_DIMS

  @property
  def NGRAM_EOS_ID(self) -> Count:
    """N-grams do not reach back past this token, and are padded by it. It is TOKENIZER's EOS."""
    has_published_ids = self.TOKENIZER in (None, 'bytes') and self.VOCAB_SIZE > _PUBLISHED_EOS
    if has_published_ids or not self.NGRAM_LAYERS:
      return _PUBLISHED_EOS
    eos = tokenizers.load(self.TOKENIZER).eos_id if self.TOKENIZER else None
    if eos is None:
      raise UserError('N-grams need an EOS token, and TOKENIZER names none. Set NGRAM_EOS_ID.')
    return eos

  def model(self) -> Config:
    if beyond := [layer for layer in self.NGRAM_LAYERS if layer not in range(self.NUM_LAYERS)]:
      raise UserError(
        f'NGRAM_LAYERS has {beyond[0]}, and the layers are 0 to {self.NUM_LAYERS - 1}.'
      )
    return fdl.copy_with(super().model(), final_norm_tpl=None)

  def prediction_layer(self) -> Config:
    return fdl.copy_with(super().prediction_layer(), final_norm_tpl=None)

  def prediction_block(self) -> Config:
    return fdl.copy_with(super().prediction_block(), input_tpl=None)  # It gets no n-gram table.

  def block(self, layer: int) -> Config:
    # This and `_streams` do not read MHC_EXPANSION_RATE, so setting that is reported.
    return fdl.Config(
      Block,
      input_tpl=self.ngrams(layer) if layer in self.NGRAM_LAYERS else None,
      mixer_tpl=self.mixer(layer),
      ffn_tpl=self.ffn(layer),
      mixer_norm_tpl=None,
      ffn_norm_tpl=None,
      residual_tpl=self._on_streams(GatedResidual, rank=self.STREAM_GATE_RANK),
      branch_dropout=self.DROPOUT,
    )

  def mixer(self, layer: int) -> Config:
    if self.attention_kind(layer) == 'linear':
      return fdl.copy_with(super().mixer(layer), gate_activation=self.DELTA_GATE)
    return fdl.copy_with(super().mixer(layer), indexer_tpl=self.indexer(self.rope()))

  def attention_core(self, layer: int) -> Config:
    return fdl.Config(SparseAttention)

  def indexer(self, rope: Config) -> Config:
    fdl.update_callable(indexer := super().indexer(rope), BlockIndexer)
    return fdl.copy_with(indexer, block_tokens=self.INDEXER_BLOCK_TOKENS, norm_tpl=self.norm())

  def ngrams(self, layer: int) -> Config:
    embedding = fdl.Config(
      NgramEmbedding,
      longest=self.NGRAM_SIZE,
      heads=self.NGRAM_HEADS,
      dims=self.NGRAM_DIMS,
      min_rows=self.NGRAM_HEAD_ROWS,
      eos_id=self.NGRAM_EOS_ID,
      vocab_size=self.VOCAB_SIZE,
      number=sorted({*self.NGRAM_LAYERS}).index(layer),
      row_multiple=self.NGRAM_ROW_MULTIPLE,
      seed=self.NGRAM_SEED,
    )
    if self.INIT_STD is not None:
      embedding.init_std = self.INIT_STD
    convolution = {'conv_width': self.NGRAM_CONV_WIDTH, 'conv_dilation': self.NGRAM_SIZE}
    return self._on_streams(NgramInjection, embedding_tpl=embedding, **convolution)

  def _streams(self) -> dict[str, Config]:
    return {
      'expand_tpl': fdl.Config(CopyStreams, count=self.GATED_STREAMS),
      'reduce_tpl': self._on_streams(GatedRead, rank=self.STREAM_GATE_RANK),
    }

  def _on_streams(self, layer: type, **fields: Any) -> Config:
    norm = fdl.Config(StreamNorm, epsilon=self.NORM_EPSILON, gain_offset=1.0)
    return fdl.Config(layer, norm_tpl=norm, linear_tpl=self.linear(), **fields)

  def mini(self) -> dict[str, Any]:
    small = super().mini() | {'STREAM_GATE_RANK': 8, 'INDEXER_TOP_K': 2, 'INDEXER_BLOCK_TOKENS': 3}
    if not self.NGRAM_LAYERS:
      return small
    # One more layer goes in front, so that the others still repeat.
    small |= {'NUM_LAYERS': small['NUM_LAYERS'] + 1, 'NGRAM_LAYERS': [0]}
    return small | {'NGRAM_HEADS': 2, 'NGRAM_DIMS': 48, 'NGRAM_HEAD_ROWS': 50, 'NGRAM_EOS_ID': 1}


class Qwen4Exp(Qwen4Moe):
  """Qwen4's templates, under the `model_type` of its preview."""


@register(tags=['qwen4_moe', 'moe'])
class Qwen4Moe67B(Qwen4Moe):
  """The sizes that transformers gives Qwen4 by default. It has no n-grams."""

  TOPOLOGY = 'v5p-64'
  ICI_MESH_SHAPE = {'fsdp': 4, 'expert': 8}
  MOE_DISPATCH = 'ring_3d'


@register(tags=['qwen4_exp', 'moe'])
class Qwen38FlashNext(Qwen4Exp):
  """qwen3.8-flash-next: 177B parameters, of which 51B are in the n-gram table."""

  NUM_LAYERS = 48
  MODEL_DIMS = 2560
  NUM_HEADS = 24
  DELTA_VALUE_HEADS = 48
  DELTA_GATE = 'sigmoid'
  INDEXER_DIMS = 128
  EXPERT_DIMS = 640
  NGRAM_LAYERS = [1]

  TOPOLOGY = 'v5p-128'
  ICI_MESH_SHAPE = {'fsdp': 8, 'expert': 8}
  MOE_DISPATCH = 'ring_3d'
