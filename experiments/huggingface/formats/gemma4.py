"""The Hugging Face format of Gemma 4."""

from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.gemma4 import Gemma4
from paxml_moe.experiments.huggingface import rope_fields, transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat, TransformerFormat, mlp_tensors
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import AdapterLayout
from paxml_moe.hf.mapping import Rule, norm, same, under
from paxml_moe.hf.settings import Settings

_ROPE = {
  'sliding_attention': {'rope_type': 'default', 'rope_theta': 1e4},
  'full_attention': {'rope_type': 'proportional', 'partial_rotary_factor': 0.25, 'rope_theta': 1e6},
}
_KNOB_PREFIXES = {'sliding_attention': '', 'full_attention': 'FULL_'}
_EXPERT_FIELDS = {
  'num_experts': 'NUM_EXPERTS',
  'top_k_experts': 'EXPERTS_PER_TOKEN',
  'moe_intermediate_size': 'EXPERT_DIMS',
}


@formats.register
class Gemma4Format(TransformerFormat):
  model_type = 'gemma4_text'
  multimodal_type = 'gemma4'
  # SGLang sizes its adapters as if all layers had the same heads, and knows no size for experts.
  adapters = AdapterLayout(fused_in_vllm=True, not_in_sglang='.')
  architecture = 'Gemma4ForCausalLM'
  family = Gemma4
  choices = {'hidden_activation': ('ACTIVATION', transformer.ACTIVATIONS)}
  defaults = TransformerFormat.defaults | {
    'hidden_size': 2304,
    'intermediate_size': 9216,
    'num_attention_heads': 8,
    'num_key_value_heads': 4,
    'head_dim': 256,
    'global_head_dim': 512,
    'hidden_activation': 'gelu_pytorch_tanh',
    'max_position_embeddings': 131_072,
    'eos_token_id': 1,
    'tie_word_embeddings': True,
    'attention_bias': False,
    'sliding_window': 512,
    'final_logit_softcapping': None,
    'hidden_size_per_layer_input': 256,
    'attention_k_eq_v': False,
  }
  # These fields affect only per-layer inputs, shared KV and images, which are not implemented.
  inert = MoeFormat.inert | {
    'vocab_size_per_layer_input',
    'use_double_wide_mlp',
    'use_bidirectional_attention',
  }
  fixed = TransformerFormat.fixed | {'hidden_size_per_layer_input': 0, 'num_kv_shared_layers': 0}
  fields = TransformerFormat.fields | {
    'sliding_window': 'SLIDING_WINDOW',
    'final_logit_softcapping': 'LOGIT_CAP',
    'attention_k_eq_v': 'FULL_KEYS_AS_VALUES',
  }

  def read(self, config: Settings) -> dict[str, Any]:
    config.require('use_bidirectional_attention', 'vision')
    values = super().read(config)
    if config.get('enable_moe_block', bool | None):
      return values | {knob: config.size(field) for field, knob in _EXPERT_FIELDS.items()}
    for field in _EXPERT_FIELDS:
      config.get(field)
    return values | {'FFN_PATTERN': ['dense']}

  def read_attention(self, config: Settings) -> dict[str, Any]:
    kinds = self.read_layer_types(config, lambda layer: 'sliding' if (layer + 1) % 6 else 'full')
    heads = _heads_by_kind(config, [*kinds[:-1], 'full'])
    return {
      'ATTENTION_PATTERN': patterns.period_of(kinds),
      'NUM_KV_HEADS': heads['sliding']['num_key_value_heads'],
      'DIMS_PER_HEAD': heads['sliding']['head_dim'],
      'FULL_KV_HEADS': heads['full']['num_key_value_heads'],
      'FULL_DIMS_PER_HEAD': heads['full']['head_dim'],
    }

  def read_rope(self, config: Settings) -> dict[str, Any]:
    by_type = _ROPE | (config.get('rope_parameters', dict[str, dict] | None) or {})
    values: dict[str, Any] = {}
    for name, prefix in _KNOB_PREFIXES.items():
      field = f'rope_parameters.{name}'
      values |= rope_fields.parse(field, by_type[name], config, prefix, partial=False)
    return values

  def write(self, experiment: Any) -> dict[str, Any]:
    has_experts = experiment.is_moe(0)
    return super().write(experiment) | {
      'enable_moe_block': has_experts,
      **{field: getattr(experiment, knob) for field, knob in _EXPERT_FIELDS.items() if has_experts},
    }

  def write_attention(self, experiment: Any) -> dict[str, Any]:
    kinds = transformer.layer_types(experiment)
    heads, dims = experiment.FULL_KV_HEADS, experiment.FULL_DIMS_PER_HEAD
    full = {'head_dim': dims, 'num_key_value_heads': heads}
    return super().write_attention(experiment) | {
      'layer_types': kinds,
      'per_layer_config': {
        str(at): full for at, kind in enumerate(kinds) if kind == 'full_attention'
      },
      'global_head_dim': dims,
      'num_global_key_value_heads': heads,
    }

  def write_rope(self, experiment: Any) -> dict[str, Any]:
    prefixes = _KNOB_PREFIXES.items()
    by_type = {name: rope_fields.write_parameters(experiment, prefix) for name, prefix in prefixes}
    return {'rope_parameters': by_type}

  def block_tensors(self) -> list[Rule]:
    return [
      *norm('input_layernorm', 'mixer_norm'),
      *self.mixer_tensors(),
      *norm('post_attention_layernorm', 'mixer_post_norm'),
      *norm('pre_feedforward_layernorm', 'ffn_norm'),
      *self.ffn_tensors(),
      *norm('post_feedforward_layernorm', 'ffn_post_norm'),
      *same('layer_scalar', 'output.scale'),
    ]

  def ffn_tensors(self) -> list[Rule]:
    return [
      *super().ffn_tensors(),
      *norm('pre_feedforward_layernorm', 'ffn.dense.norm'),
      *mlp_tensors('mlp', 'ffn.dense.mlp'),
      *norm('post_feedforward_layernorm_1', 'ffn.dense.post_norm'),
      *norm('post_feedforward_layernorm_2', 'ffn.routed.post_norm'),
      *under(
        '',
        'ffn.routed.moe',
        same('router.scale', 'router.input.gain'),
        transformer.router_tensor('router.proj'),
        same('router.per_expert_scale', 'router.expert_scale'),
        norm('pre_feedforward_layernorm_2', 'expert_input'),
        transformer.fused_expert_tensors(),
      ),
    ]


def _heads_by_kind(config: Settings, kinds: list[str]) -> dict[str, dict[str, int]]:
  """The KV heads and head width of each attention kind, from `per_layer_config` or older fields."""
  plain = {name: config.size(name) for name in ('head_dim', 'num_key_value_heads')}
  kv_heads = config.size('num_global_key_value_heads', plain['num_key_value_heads'])
  full = plain | {'head_dim': config.size('global_head_dim', plain['head_dim'])}
  listed = config.get('per_layer_config', dict[str, dict] | None) or {}
  if 'per_layer_config' not in config.given:
    shares_keys = {'num_key_value_heads': kv_heads} if config.get('attention_k_eq_v') else {}
    return {'sliding': plain, 'full': full | shares_keys}

  by_layer = {key.lstrip('0') or '0': changes for key, changes in listed.items()}
  heads: dict[str, dict[str, int]] = {}
  for layer, kind in enumerate(kinds):
    settings = Settings(by_layer.pop(str(layer), {}), plain)
    own = {name: settings.size(name) for name in plain}
    if settings.unread:
      raise UserError(f'per_layer_config is not implemented for {min(settings.unread)}.')
    if heads.setdefault(kind, own) != own:
      raise UserError(f'per_layer_config must give all {kind} layers the same heads.')
  if by_layer:
    raise UserError(f'per_layer_config names the layer {min(by_layer)}, which does not exist.')
  return {'sliding': plain} | heads
