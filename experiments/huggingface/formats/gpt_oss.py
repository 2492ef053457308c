"""The Hugging Face format of GPT-OSS."""

from collections.abc import Mapping
from typing import Any

from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.gpt_oss import YARN, GptOss
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import NUMBERED_MLP_NAMES, AdapterLayout
from paxml_moe.hf.mapping import Rule, same
from paxml_moe.hf.settings import Settings


@formats.register
class GptOssFormat(MoeFormat):
  model_type = 'gpt_oss'
  architecture = 'GptOssForCausalLM'
  family = GptOss
  adapters = AdapterLayout(expert_names=NUMBERED_MLP_NAMES, fused_in_vllm=True)
  defaults = MoeFormat.defaults | {
    'num_key_value_heads': 8,
    'head_dim': 64,
    'max_position_embeddings': 131_072,
    'rms_norm_eps': 1e-5,
    'rope_theta': 150_000.0,
    'rope_parameters': YARN,
    'attention_bias': True,
    'router_aux_loss_coef': 0.001,
  }
  aliases = {'num_experts': 'num_local_experts'}
  inert = MoeFormat.inert | {'initial_context_length'}
  fixed = MoeFormat.fixed | {'swiglu_alpha': 1.702, 'hidden_act': 'silu'}
  fields = MoeFormat.fields | {
    **transformer.MIXTRAL_FIELDS,
    'sliding_window': 'SLIDING_WINDOW',
    'swiglu_limit': 'ACTIVATION_LIMIT',
  }

  def read(self, config: Settings) -> dict[str, Any]:
    config.require('experts_per_token', config.size('num_experts_per_tok'))
    kinds = self.read_layer_types(config, lambda layer: 'full' if layer % 2 else 'sliding')
    own = {'ACTIVATION': 'quick_gelu', 'ATTENTION_PATTERN': patterns.period_of(kinds)}
    return super().read(config) | own

  def write(self, experiment: Any) -> dict[str, Any]:
    fields = super().write(experiment)
    return fields | {
      'hidden_act': 'silu',
      'layer_types': transformer.layer_types(experiment),
      'experts_per_token': experiment.EXPERTS_PER_TOKEN,
      # transformers would read a null `rope_scaling` as YaRN.
      'rope_scaling': fields['rope_scaling'] or {'rope_type': 'default'},
    }

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    length = fields['rope_scaling'].get('original_max_position_embeddings')
    initial = {'initial_context_length': length} if length else {}
    return super().other_spellings(fields, source) | initial

  def mixer_tensors(self) -> list[Rule]:
    return super().mixer_tensors() + same('self_attn.sinks', 'mixer.core.sinks')

  def moe_tensors(self) -> list[Rule]:
    units = 'experts.gate_bias'  # Gate and up are interleaved by hidden unit, with the gate first.
    return [
      *transformer.router_tensor('router'),
      *same('router.bias', 'router.logit_bias'),
      Rule('experts.gate_up_proj', ('experts.gate', 'experts.up'), 'in_out', units),
      Rule('experts.gate_up_proj_bias', ('experts.gate_bias', 'experts.up_bias'), 'in_out', units),
      *same('experts.down_proj', 'experts.down'),
      *same('experts.down_proj_bias', 'experts.down_bias'),
    ]
