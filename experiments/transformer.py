"""The knobs and templates that all families share. A family overrides the methods that differ."""

from typing import Annotated, Any, Literal, TypeAlias

import fiddle as fdl

from paxml_moe.config.values import Amount, Size
from paxml_moe.errors import UserError, check_range
from paxml_moe.experiments import patterns, rope_settings, width_scaling
from paxml_moe.experiments.training import LanguageModelExperiment
from paxml_moe.layers import hyper_connections as mhc
from paxml_moe.layers.attention.dot_product import DotProductAttention
from paxml_moe.layers.attention.grouped_query import GroupedQueryAttention
from paxml_moe.layers.block import Block, Residual
from paxml_moe.layers.combinators import Gated
from paxml_moe.layers.embedding import Embedding, Head
from paxml_moe.layers.feed_forward import GatedMlp
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.multi_token import PredictionLayer
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.layers.stack import MAX_LAYERS, Stack, fold_into_stages
from paxml_moe.layers.transformer import TransformerLm

Config: TypeAlias = fdl.Config[Any]
_Policy: TypeAlias = Literal[
  'auto', 'save_nothing', 'save_context', 'save_out_proj', 'save_dot_only', 'save_everything'
]


class DenseTransformer(LanguageModelExperiment):
  """Pre-norm blocks of grouped-query attention with RoPE, and SwiGLU.

  Methods that take `layer`, counted from 0, may give each layer another template. Layers with equal
  templates are detected, and run in a scan.
  """

  attention_kinds: tuple[str, ...] = ('full', 'sliding')  # The valid ATTENTION_PATTERN entries.

  # The number of transformer blocks. It need not be a multiple of the length of ATTENTION_PATTERN.
  NUM_LAYERS: Annotated[int, 1, MAX_LAYERS] = 4
  MODEL_DIMS: Size = 512  # The width of the residual stream.
  HIDDEN_DIMS: Size = 2048  # The width of a dense MLP.
  NUM_HEADS: Size = 8  # The number of attention query heads.
  VOCAB_SIZE: Size = 32_000  # The vocabulary size, which is the embedding's number of rows.
  TIE_EMBEDDINGS: bool = False  # The output head shares the input embedding's table.
  ACTIVATION: str = 'silu'  # The activation function of every MLP and expert, on its gate if any.
  NORM_EPSILON: Amount = 1e-6  # Added to the mean square in every norm.
  ATTENTION_BIAS: bool = False  # Attention's projections have biases.
  MLP_BIAS: bool = False  # Dense MLPs and shared experts have biases.
  SLIDING_WINDOW: Size | None = None  # Tokens that a 'sliding' layer sees, its own included.
  ROPE_THETA: Amount = 10_000.0  # The base of RoPE's wavelengths.
  ROPE_SCALING: dict[str, Any] | None = None  # RoPE scaling, as `rope_scaling` in a config.json.
  INIT_STD: Amount | None = None  # The std of the initial weights. None is 1 / sqrt(fan-in).
  # Turns on muP: the MODEL_DIMS at which the rate and initialization were tuned. If other widths do
  # not grow in proportion, a dict of every knob in which that base model differs from this one.
  MUP_BASE_DIMS: Size | dict[str, int] | None = None
  DROPOUT: Amount = 0.0  # In training, the share of each sub-layer's output that is zeroed.
  MHC_EXPANSION_RATE: Annotated[int, 1, 256] = 1  # Residual streams, mixed by hyper-connections.
  MHC_MIXING: Literal['sinkhorn', 'lite'] = 'sinkhorn'  # How mHC builds its mixing matrix.
  MTP_DEPTH: Annotated[int, 0, 8] = 0  # Multi-token prediction: extra tokens predicted in training.
  MTP_LOSS_WEIGHT: Amount = 0.1  # The weight of the multi-token-prediction loss.

  FPROP_DTYPE: Literal['bfloat16', 'float32'] = 'bfloat16'  # For activations. Weights stay float32.
  MATMUL_DTYPE: Literal['float8_e4m3fn', 'int8'] | None = None  # Quantizes the blocks' matmuls.
  PREFETCH_WEIGHTS: bool = False  # All-gathers a layer's weights while the previous layer runs.

  @property
  def CHECKPOINT_POLICY(self) -> _Policy | list[str]:
    """A remat policy, or activations to save. By default auto on a GPU, and else save_nothing."""
    return 'auto' if self.platform() == 'gpu' else 'save_nothing'

  @property
  def USE_REPEATED_LAYER(self) -> bool | None:
    """Scans over repeated layers, which compiles faster. None leaves it to the policy auto."""
    return None if self.CHECKPOINT_POLICY == 'auto' else True

  @property
  def NUM_KV_HEADS(self) -> Size:
    """The number of key and value heads, for grouped-query attention."""
    return self.NUM_HEADS

  @property
  def DIMS_PER_HEAD(self) -> Size:
    """The width of an attention head."""
    return self.MODEL_DIMS // self.NUM_HEADS

  @property
  def ATTENTION_PATTERN(self) -> list[str]:
    """The kinds of attention in one period of layers, such as [sliding, sliding, full]."""
    return ['full' if self.SLIDING_WINDOW is None else 'sliding']

  def attention_kind(self, layer: int) -> str:
    pattern = self.ATTENTION_PATTERN
    return patterns.kind_at('ATTENTION_PATTERN', pattern, layer, self.attention_kinds)

  def task(self) -> Config:
    task = super().task()
    return fdl.copy_with(task, mtp_loss_weight=self.MTP_LOSS_WEIGHT) if self.MTP_DEPTH else task

  def model(self) -> Config:
    stack = self._stack([self.block(layer) for layer in range(self.NUM_LAYERS)])
    stack.prefetch = self.PREFETCH_WEIGHTS
    model = fdl.Config(
      TransformerLm,
      embedding_tpl=self.embedding(),
      stack_tpl=stack,
      final_norm_tpl=self.norm(),
      head_tpl=self.head(),
      fprop_dtype=self.FPROP_DTYPE,
      mtp_tpls=tuple(self.prediction_layer() for _ in range(self.MTP_DEPTH)),
      **self._streams(),
    )
    return model if self.MUP_BASE_DIMS is None else width_scaling.with_mup(self, model)

  def base_dims(self) -> int:
    """The width for a family's constant factors, such as sqrt(D). Under muP they do not grow."""
    given = self.MUP_BASE_DIMS
    return (given.get('MODEL_DIMS') if isinstance(given, dict) else given) or self.MODEL_DIMS

  def prediction_layer(self) -> Config:
    """One multi-token-prediction layer."""
    return fdl.Config(
      PredictionLayer,
      stack_tpl=self._stack([self.prediction_block()]),
      embedding_norm_tpl=self.norm(),
      hidden_norm_tpl=self.norm(),
      linear_tpl=self.linear(),
      final_norm_tpl=self.norm(),
      **self._streams(),
    )

  def prediction_block(self) -> Config:
    """The block of a multi-token-prediction layer: like the last full-attention layer, if any."""
    layers = range(self.NUM_LAYERS)
    return self.block(max(layers, key=lambda at: (self.attention_kind(at) == 'full', at)))

  def _stack(self, blocks: list[Config]) -> Config:
    return fdl.Config(
      Stack,
      stage_tpls=fold_into_stages(blocks),
      scan=self.USE_REPEATED_LAYER,
      checkpoint_policy=self.CHECKPOINT_POLICY,
      matmul_dtype=self.MATMUL_DTYPE,
    )

  def _streams(self) -> dict[str, Config]:
    if self.MHC_EXPANSION_RATE == 1:
      return {}
    expand = fdl.Config(mhc.ExpandStreams, rate=self.MHC_EXPANSION_RATE)
    return {'expand_tpl': expand, 'reduce_tpl': self.stream_reduction()}

  def embedding(self) -> Config:
    config = fdl.Config(Embedding, vocab_size=self.VOCAB_SIZE, model_dims=self.MODEL_DIMS)
    if self.INIT_STD is not None:
      config.init_std = self.INIT_STD
    return config

  def head(self) -> Config:
    return fdl.Config(Head, tied=self.TIE_EMBEDDINGS, init_std=self.INIT_STD)

  def block(self, layer: int) -> Config:
    return self.block_of(self.mixer(layer), self.ffn(layer))

  def block_of(self, mixer: Config | None, ffn: Config | None) -> Config:
    return fdl.Config(
      Block,
      mixer_tpl=mixer,
      ffn_tpl=ffn,
      mixer_norm_tpl=None if mixer is None else self.norm(),
      ffn_norm_tpl=None if ffn is None else self.norm(),
      residual_tpl=self.hyper_connection() if self.MHC_EXPANSION_RATE > 1 else fdl.Config(Residual),
      branch_dropout=self.DROPOUT,
    )

  def hyper_connection(self) -> Config:
    mixing = fdl.Config(mhc.MIXINGS[self.MHC_MIXING])
    return fdl.Config(mhc.HyperConnection, mixing_tpl=mixing, norm_epsilon=self.NORM_EPSILON)

  def stream_reduction(self) -> Config:
    return fdl.Config(mhc.SumStreams)

  def mixer(self, layer: int) -> Config:
    return fdl.Config(
      GroupedQueryAttention,
      num_heads=self.NUM_HEADS,
      num_kv_heads=self.NUM_KV_HEADS,
      head_dims=self.DIMS_PER_HEAD,
      rope_tpl=self.rope(),
      core_tpl=self.attention_core(layer),
      linear_tpl=self.linear(self.ATTENTION_BIAS),
    )

  def attention_core(self, layer: int) -> Config:
    if self.attention_kind(layer) != 'sliding':
      return fdl.Config(DotProductAttention)
    if self.SLIDING_WINDOW is None:
      raise UserError('ATTENTION_PATTERN has sliding layers, so SLIDING_WINDOW needs a value.')
    return fdl.Config(DotProductAttention, window=self.SLIDING_WINDOW)

  def rope(self) -> Config:
    return rope_settings.rope(self.ROPE_THETA, self.ROPE_SCALING)

  def ffn(self, layer: int) -> Config:
    return self.mlp(self.HIDDEN_DIMS)

  def mlp(self, hidden_dims: int) -> Config:
    return fdl.Config(
      GatedMlp,
      hidden_dims=hidden_dims,
      activation=self.ACTIVATION,
      linear_tpl=self.linear(self.MLP_BIAS),
    )

  def gated(self, body: Config) -> Config:
    return fdl.Config(Gated, body_tpl=body, linear_tpl=self.linear())

  def linear(self, use_bias: bool = False) -> Config:
    return fdl.Config(Linear, use_bias=use_bias, init_std=self.INIT_STD)

  def norm(self) -> Config:
    return fdl.Config(RmsNorm, epsilon=self.NORM_EPSILON)

  def mini(self) -> dict[str, Any]:
    pattern = patterns.each_once(self.ATTENTION_PATTERN)
    return super().mini() | {
      'NUM_LAYERS': 2 * len(pattern),
      **({} if pattern == self.ATTENTION_PATTERN else {'ATTENTION_PATTERN': pattern}),
      'SLIDING_WINDOW': self.SLIDING_WINDOW and 6,
      'MODEL_DIMS': 64,
      'HIDDEN_DIMS': 96,
      'NUM_HEADS': 8,
      'NUM_KV_HEADS': 8 if self.NUM_KV_HEADS == self.NUM_HEADS else 2,
      'DIMS_PER_HEAD': 16,
      'VOCAB_SIZE': 512,
    }


class PartialRope(DenseTransformer):
  """RoPE rotates only the first channels of each head."""

  ROPE_SHARE: float = 0.5  # The share of an attention head's channels that RoPE rotates.

  def rope(self) -> Config:
    check_range('ROPE_SHARE', self.ROPE_SHARE, above=0, at_most=1)
    return fdl.copy_with(super().rope(), rotated_dims=int(self.DIMS_PER_HEAD * self.ROPE_SHARE))
