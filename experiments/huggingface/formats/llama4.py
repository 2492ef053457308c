"""The Hugging Face format of Llama 4."""

from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.llama4 import Llama4
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat, mlp_tensors
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import AdapterLayout
from paxml_moe.hf.mapping import Rule, under
from paxml_moe.hf.settings import Settings


@formats.register
class Llama4Format(MoeFormat):
  model_type = 'llama4_text'
  multimodal_type = 'llama4'
  ties_outside = False
  architecture = 'Llama4ForCausalLM'
  family = Llama4
  peft_turns_experts = True
  # Both engines permute the rows of q_proj and k_proj as they load them, but not an adapter's.
  adapters = AdapterLayout(
    held_prefix='language_model.model.',
    stored_prefix='language_model.model.',
    not_in_vllm=r'\.[qk]_proj',
    not_in_sglang=r'\.[qk]_proj|\.feed_forward\.',
  )
  defaults = MoeFormat.defaults | {
    'num_key_value_heads': 8,
    'head_dim': 128,
    'max_position_embeddings': 131_072,
    'rms_norm_eps': 1e-5,
    'rope_theta': 5e5,
    'eos_token_id': 2,
    'attention_bias': False,
    'num_local_experts': 16,
    'interleave_moe_layer_step': 1,
    'use_qk_norm': True,
    'no_rope_layer_interval': 4,
    'attn_temperature_tuning': True,
    'attn_scale': 0.1,
  }
  inert = MoeFormat.inert | {'for_llm_compressor'}
  fields = MoeFormat.fields | {
    'intermediate_size': 'EXPERT_DIMS',
    'intermediate_size_mlp': 'HIDDEN_DIMS',
    'use_qk_norm': 'QK_NORM',
    'attention_chunk_size': 'ATTENTION_CHUNK_SIZE',
    'floor_scale': 'ATTENTION_TEMPERATURE_PERIOD',
  }

  def read(self, config: Settings) -> dict[str, Any]:
    step = config.size('interleave_moe_layer_step')
    moe_layers = config.get('moe_layers', list[int] | None)
    if moe_layers is None:
      moe_layers = range(step - 1, config.size('num_hidden_layers'), step)
    strength = config.get('attn_scale', float)
    return super().read(config) | {
      'FFN_PATTERN': transformer.ffn_pattern(config, moe_layers.__contains__),
      'ATTENTION_TEMPERATURE': strength if config.get('attn_temperature_tuning') else 0.0,
    }

  def read_attention(self, config: Settings) -> dict[str, Any]:
    layers, interval = config.size('num_hidden_layers'), config.size('no_rope_layer_interval')
    # Despite its name, a 1 in `no_rope_layers` means that the layer has RoPE.
    listed = config.get('no_rope_layers', list[int | bool] | None)
    if listed and len(listed) < layers:
      raise UserError(f'no_rope_layers has {len(listed)} entries for {layers} layers.')
    rotates = [bool(listed[layer] if listed else (layer + 1) % interval) for layer in range(layers)]
    kinds = self.read_layer_types(config, lambda layer: 'chunked' if rotates[layer] else 'full')
    values = super().read_attention(config) | {'ATTENTION_PATTERN': patterns.period_of(kinds)}
    if rotates != [kind == 'chunked' for kind in kinds]:
      values['ROPE_PATTERN'] = patterns.period_of(rotates)
    return values

  def write(self, experiment: Any) -> dict[str, Any]:
    layers = range(experiment.NUM_LAYERS)
    chunked = experiment.ATTENTION_CHUNK_SIZE is not None
    return super().write(experiment) | {
      'moe_layers': [layer for layer in layers if experiment.is_moe(layer)],
      'interleave_moe_layer_step': len(experiment.FFN_PATTERN),  # Some engines lack `moe_layers`.
      'no_rope_layers': [int(experiment.has_rope(layer)) for layer in layers],
      'layer_types': transformer.layer_types(experiment) if chunked else None,
      'attn_temperature_tuning': bool(experiment.ATTENTION_TEMPERATURE),
      'attn_scale': experiment.ATTENTION_TEMPERATURE,
    }

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    interval = transformer.interval_of([not rotates for rotates in fields['no_rope_layers']])
    regular = {'no_rope_layer_interval': interval} if interval else {}
    return super().other_spellings(fields, source) | regular

  def ffn_tensors(self) -> list[Rule]:
    return mlp_tensors('feed_forward', 'ffn') + under(
      'feed_forward',
      'ffn',
      transformer.router_tensor('router'),
      transformer.fused_expert_tensors('in_out'),
      transformer.expert_tensors(),
      mlp_tensors('shared_expert', 'shared'),
    )
