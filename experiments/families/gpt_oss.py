"""GPT-OSS."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Amount
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config

YARN = {
  'rope_type': 'yarn',
  'factor': 32.0,
  'original_max_position_embeddings': 4096,
  'truncate': False,
}


class GptOss(MoeTransformer):
  """Attention sinks, a window in every second layer, and biases everywhere, experts included."""

  NUM_LAYERS = 36
  MODEL_DIMS = 2880
  NUM_HEADS = 64
  NUM_KV_HEADS = 8
  DIMS_PER_HEAD = 64
  VOCAB_SIZE = 201_088
  ACTIVATION = 'quick_gelu'
  NORM_EPSILON = 1e-5
  ATTENTION_BIAS = True
  ATTENTION_PATTERN = ['sliding', 'full']
  SLIDING_WINDOW = 128
  ROPE_THETA = 150_000.0
  ROPE_SCALING: dict[str, Any] | None = YARN
  NUM_EXPERTS = 128
  EXPERTS_PER_TOKEN = 4
  EXPERT_DIMS = 2880

  ACTIVATION_LIMIT: Amount | None = 7.0  # Clips an expert's gate from above, and `up` at ± this.

  def attention_core(self, layer: int) -> Config:
    return fdl.copy_with(super().attention_core(layer), use_sinks=True)

  def router(self, layer: int) -> Config:
    return fdl.copy_with(super().router(layer), use_logit_bias=True)

  def experts(self) -> Config:
    limit = self.ACTIVATION_LIMIT
    return fdl.copy_with(super().experts(), use_bias=True, up_offset=1.0, activation_limit=limit)


@register(tags=['gpt_oss', 'moe'])
class GptOss120B(GptOss):
  """gpt-oss-120b as in Google's recipe for 64 chips, with layer inputs on the host."""

  TOPOLOGY = 'tpu7x-128'
  ICI_MESH_SHAPE = {'data': 2, 'fsdp': 64}
  PERCORE_BATCH_SIZE = 10
  MAX_SEQ_LEN = 8192
  OFFLOAD = ['layer_inputs']
