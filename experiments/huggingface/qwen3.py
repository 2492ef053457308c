"""The formats of Qwen3 and Qwen3-MoE."""

from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.qwen3 import Qwen3, Qwen3Moe
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat, TransformerFormat
from paxml_moe.hf.formats import register
from paxml_moe.hf.settings import Settings

QWEN_DEFAULTS = TransformerFormat.defaults | {
  'vocab_size': 151_936,
  'max_position_embeddings': 32_768,
  'attention_bias': False,
}


@register
class Qwen3Format(TransformerFormat):
  model_type = 'qwen3'
  architecture = 'Qwen3ForCausalLM'
  family = Qwen3
  defaults = QWEN_DEFAULTS | {
    'hidden_size': 4096,
    'intermediate_size': 22_016,
    'num_hidden_layers': 32,
    'num_attention_heads': 32,
    'num_key_value_heads': 32,
    'head_dim': 128,
    'sliding_window': 4096,
    'max_window_layers': 28,
  }

  def read_attention(self, config: Settings) -> dict[str, Any]:
    window, first = _read_window(config), config.get('max_window_layers', int)
    kinds = transformer.read_attention_kinds(
      config,
      Qwen3.attention_kinds,
      lambda layer: 'sliding' if window and layer >= first else 'full',
    )
    values = super().read_attention(config)
    if 'sliding' not in kinds:
      return values
    if window is None:
      raise UserError('layer_types has sliding layers, but use_sliding_window is off.')
    return values | {'SLIDING_WINDOW': window, 'ATTENTION_PATTERN': patterns.period_of(kinds)}

  def write(self, experiment: Any) -> dict[str, Any]:
    kinds = {'layer_types': transformer.layer_types(experiment)}
    return super().write(experiment) | _write_window(experiment) | kinds


class SparseStepFormat(MoeFormat):
  """For Qwen's families whose config says which layers have experts."""

  def read(self, config: Settings) -> dict[str, Any]:
    step = config.size('decoder_sparse_step')
    dense = config.get('mlp_only_layers', list[int] | None) or ()
    pattern = transformer.ffn_pattern(config, lambda at: at not in dense and (at + 1) % step == 0)
    return super().read(config) | {'FFN_PATTERN': pattern}

  def write(self, experiment: Any) -> dict[str, Any]:
    dense = [layer for layer in range(experiment.NUM_LAYERS) if not experiment.is_moe(layer)]
    return super().write(experiment) | {'decoder_sparse_step': 1, 'mlp_only_layers': dense}


@register
class Qwen3MoeFormat(SparseStepFormat):
  model_type = 'qwen3_moe'
  architecture = 'Qwen3MoeForCausalLM'
  family = Qwen3Moe
  defaults = QWEN_DEFAULTS | {
    'hidden_size': 2048,
    'intermediate_size': 6144,
    'num_hidden_layers': 24,
    'num_attention_heads': 32,
    'num_key_value_heads': 4,
    'sliding_window': 4096,
    'decoder_sparse_step': 1,
    'moe_intermediate_size': 768,
    'num_experts': 128,
    'num_experts_per_tok': 8,
    'norm_topk_prob': False,
    'router_aux_loss_coef': 0.001,
  }
  aliases = {'num_local_experts': 'num_experts'}
  inert = MoeFormat.inert | {'max_window_layers'}  # Here a window applies to every layer.

  def read_attention(self, config: Settings) -> dict[str, Any]:
    return super().read_attention(config) | {'SLIDING_WINDOW': _read_window(config)}

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | _write_window(experiment)


def _read_window(config: Settings) -> int | None:
  window = config.get('sliding_window', int | None)
  return window if config.get('use_sliding_window', bool | None) else None


def _write_window(experiment: Any) -> dict[str, Any]:
  window = experiment.SLIDING_WINDOW
  return {'sliding_window': window, 'use_sliding_window': window is not None}
