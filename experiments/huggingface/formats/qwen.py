"""The Hugging Face formats of Qwen2 and Qwen3, and the parts that later Qwens inherit."""

from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.qwen2 import Qwen2, Qwen2Moe
from paxml_moe.experiments.families.qwen3 import Qwen3, Qwen3Moe
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat, TransformerFormat
from paxml_moe.hf import formats
from paxml_moe.hf.mapping import Rule, linear
from paxml_moe.hf.settings import Settings

QWEN_DEFAULTS = TransformerFormat.defaults | {'max_position_embeddings': 32_768}
_WINDOW_DEFAULTS = QWEN_DEFAULTS | {'sliding_window': 4096, 'max_window_layers': 28}
EXPERT_DEFAULTS = {'decoder_sparse_step': 1, 'router_aux_loss_coef': 0.001}


class _WindowFormat(TransformerFormat):
  """A format whose config says which layers have a sliding window."""

  def slides(self, layer: int, max_window_layers: int) -> bool:
    """Whether a layer has the window, in a config without `layer_types`."""
    return layer >= max_window_layers

  def read_attention(self, config: Settings) -> dict[str, Any]:
    window, bound = _read_window(config), config.get('max_window_layers', int)
    kinds = self.read_layer_types(
      config, lambda layer: 'sliding' if window and self.slides(layer, bound) else 'full'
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

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    slides = [kind == 'sliding_attention' for kind in fields['layer_types']]
    layers, spellings = range(len(slides)), super().other_spellings(fields, source)
    theirs = source.get('max_window_layers')
    if not any(slides):  # With no sliding layers, `max_window_layers` has no effect.
      return spellings | {'max_window_layers': theirs}
    for bound in (theirs or 0, *range(len(slides) + 1)):
      if slides == [self.slides(layer, bound) for layer in layers]:
        return spellings | {'max_window_layers': bound}
    return spellings


class SparseStepFormat(MoeFormat):
  """A format whose config says which layers have experts."""

  fields = MoeFormat.fields | transformer.QWEN_FIELDS

  def read(self, config: Settings) -> dict[str, Any]:
    step = config.size('decoder_sparse_step')
    dense = config.get('mlp_only_layers', list[int] | None) or ()
    pattern = transformer.ffn_pattern(config, lambda at: at not in dense and (at + 1) % step == 0)
    return super().read(config) | {'FFN_PATTERN': pattern}

  def write(self, experiment: Any) -> dict[str, Any]:
    dense = [layer for layer in range(experiment.NUM_LAYERS) if not experiment.is_moe(layer)]
    return super().write(experiment) | {'decoder_sparse_step': 1, 'mlp_only_layers': dense}


class GatedSharedFormat(MoeFormat):
  """A format with one shared expert of its own width, which each token gates."""

  fields = SparseStepFormat.fields | {'shared_expert_intermediate_size': 'SHARED_EXPERT_DIMS'}

  def write(self, experiment: Any) -> dict[str, Any]:
    if not experiment.SHARED_EXPERTS:
      raise UserError('That class always has a shared expert, and SHARED_EXPERTS is 0.')
    width = experiment.SHARED_EXPERTS * experiment.SHARED_EXPERT_DIMS
    return super().write(experiment) | {'shared_expert_intermediate_size': width}

  def moe_tensors(self) -> list[Rule]:
    return [
      # The first matching rule wins, and the inherited rules mistake `shared.gate` for an MLP gate.
      *linear('shared_expert_gate', 'shared.gate'),
      *transformer.mlp_tensors('shared_expert', 'shared.body'),
      *super().moe_tensors(),
    ]


def _read_window(config: Settings) -> int | None:
  window = config.get('sliding_window', int | None)
  return window if config.get('use_sliding_window', bool | None) else None


def _write_window(experiment: Any) -> dict[str, Any]:
  window = experiment.SLIDING_WINDOW
  return {'sliding_window': window, 'use_sliding_window': window is not None}


@formats.register
class Qwen2Format(_WindowFormat):
  model_type = 'qwen2'
  architecture = 'Qwen2ForCausalLM'
  family = Qwen2
  upcycled_as = 'qwen2_moe'
  forces_tokenizer = True
  defaults = _WINDOW_DEFAULTS | {
    'hidden_size': 4096,
    'intermediate_size': 22_016,
    'num_hidden_layers': 32,
    'num_attention_heads': 32,
    'num_key_value_heads': 32,
  }


@formats.register
class Qwen2MoeFormat(_WindowFormat, SparseStepFormat, GatedSharedFormat):
  model_type = 'qwen2_moe'
  architecture = 'Qwen2MoeForCausalLM'
  family = Qwen2Moe
  defaults = _WINDOW_DEFAULTS | EXPERT_DEFAULTS | {'num_key_value_heads': 16}
  fields = GatedSharedFormat.fields | {'qkv_bias': 'ATTENTION_BIAS'}

  def slides(self, layer: int, max_window_layers: int) -> bool:
    return layer < max_window_layers and layer % 2 == 0


@formats.register
class Qwen3Format(_WindowFormat):
  model_type = 'qwen3'
  architecture = 'Qwen3ForCausalLM'
  family = Qwen3
  upcycled_as = 'qwen3_moe'
  defaults = Qwen2Format.defaults | {'head_dim': 128, 'attention_bias': False}
  inert = _WindowFormat.inert | {'use_qk_norm'}  # Qwen3 always norms queries and keys.


@formats.register
class Qwen3MoeFormat(SparseStepFormat):
  model_type = 'qwen3_moe'
  architecture = 'Qwen3MoeForCausalLM'
  family = Qwen3Moe
  defaults = QWEN_DEFAULTS | {
    **EXPERT_DEFAULTS,
    'num_hidden_layers': 24,
    'num_key_value_heads': 4,
    'attention_bias': False,
    'sliding_window': 4096,
    'norm_topk_prob': False,
  }
  aliases = {'num_local_experts': 'num_experts'}
  # Qwen3-MoE always norms queries and keys, and a sliding window applies to all its layers.
  inert = SparseStepFormat.inert | {'use_qk_norm', 'max_window_layers'}

  def read_attention(self, config: Settings) -> dict[str, Any]:
    return super().read_attention(config) | {'SLIDING_WINDOW': _read_window(config)}

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | _write_window(experiment)
