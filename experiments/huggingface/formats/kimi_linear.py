"""The Hugging Face format of Kimi Linear."""

from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.kimi_linear import KimiLinear
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.formats import deepseek
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import NUMBERED_MLP_NAMES, AdapterLayout
from paxml_moe.hf.mapping import Rule, convolution, linear, norm, same, under
from paxml_moe.hf.prediction_layout import PredictionLayout
from paxml_moe.hf.settings import Settings

# The sizes in `linear_attn_config`: transformers' own name for each, and its knob.
_DELTA_SIZES = {
  'num_heads': ('linear_num_heads', 'DELTA_HEADS'),
  'head_dim': ('linear_head_dim', 'DELTA_HEAD_DIMS'),
  'short_conv_kernel_size': ('linear_conv_kernel_dim', 'DELTA_CONV_WIDTH'),
}
_LAYER_LISTS = {'full_attn_layers': 'full', 'kda_layers': 'linear'}  # They count from 1.
_K3_FIELDS = ('attn_res_block_size', 'routed_expert_hidden_size', 'mla_use_output_gate')
_HELD_DECAY = '.forget_gate.'  # A loaded transformers model has the decay's tensors in this module.


@formats.register
class KimiLinearFormat(deepseek.DeepSeekV3Format):
  model_type = 'kimi_linear'
  architecture = 'KimiLinearForCausalLM'
  family = KimiLinear
  defaults = {
    'hidden_act': 'silu',
    'initializer_range': 0.02,
    'max_position_embeddings': 1_048_576,
    'eos_token_id': 163_586,
    'num_key_value_heads': 32,
    'attention_bias': False,
  }
  # The published names, of which transformers has DeepSeek's as synonyms.
  aliases = {
    'model_max_length': 'max_position_embeddings',
    'moe_renormalize': 'norm_topk_prob',
    'num_expert_group': 'n_group',
    'num_experts': 'num_local_experts',
    'num_experts_per_token': 'num_experts_per_tok',
    'num_shared_experts': 'n_shared_experts',
  }
  inert = MoeFormat.inert | {'head_dim', 'rope_theta'}
  fixed = MoeFormat.fixed | {
    'mla_use_nope': True,
    'moe_layer_freq': 1,
    'moe_router_activation_func': 'sigmoid',
    'use_grouped_topk': True,
    'num_nextn_predict_layers': 0,
    'tie_word_embeddings': False,  # transformers never ties this model.
  }
  fields = {
    'num_local_experts' if field == 'n_routed_experts' else field: knob
    for field, knob in (deepseek.DeepSeekV3Format.fields | dict(_DELTA_SIZES.values())).items()
  }
  choices = MoeFormat.choices
  prediction = PredictionLayout(fields=())
  # Neither engine's class for this model declares support for LoRA.
  adapters = AdapterLayout(expert_names=NUMBERED_MLP_NAMES, not_in_vllm='.', not_in_sglang='.')

  def read(self, config: Settings) -> dict[str, Any]:
    if found := [field for field in _K3_FIELDS if config.get(field)]:
      raise UserError(
        f'{found[0]} is a field of Kimi K3, which has the model_type of Kimi Linear but other '
        'layers. It is not implemented.'
      )
    nested = Settings(config.get('linear_attn_config', dict | None) or {}, {})
    values = super().read(config) | deepseek.read_mlp_types(config)
    values |= {knob: nested.size(key, values[knob]) for key, (_, knob) in _DELTA_SIZES.items()}
    listed = _read_layer_lists(nested, values['NUM_LAYERS'])
    if unknown := [key for key, value in nested.unread.items() if value]:
      raise UserError(f'{unknown[0]} in linear_attn_config is not implemented.')
    default = ['linear' if at % 4 or not at else 'full' for at in range(values['NUM_LAYERS'])]
    kinds = self.read_layer_types(config, (listed or default).__getitem__)
    if listed and listed != kinds:
      raise UserError('layer_types and linear_attn_config give different layers.')
    return values | {'ATTENTION_PATTERN': patterns.period_of(kinds)}

  def read_rope(self, config: Settings) -> dict[str, Any]:
    config.size('max_position_embeddings')
    return {}

  def write(self, experiment: Any) -> dict[str, Any]:
    fields = super().write(experiment) | deepseek.write_mlp_types(experiment)
    kinds = list(map(experiment.attention_kind, range(experiment.NUM_LAYERS)))
    # Serving engines read only the published names.
    fields['linear_attn_config'] = {
      **{key: fields[field] for key, (field, _) in _DELTA_SIZES.items()},
      **{
        key: [number for number, kind in enumerate(kinds, 1) if kind == wanted]
        for key, wanted in _LAYER_LISTS.items()
      },
    }
    published = {alias: fields[name] for alias, name in self.aliases.items() if name in fields}
    return fields | published | {'layer_types': transformer.layer_types(experiment)}

  def write_rope(self, experiment: Any) -> dict[str, Any]:
    return {}

  def mixer_tensors(self) -> list[Rule]:
    decay = [
      *linear('f_a_proj', 'decay_down'),
      *linear('f_b_proj', 'decay'),
      Rule('dt_bias', ('decay_bias',), 'flat'),
      Rule('A_log', ('decay_log_rate',), 'flat', reshape=lambda shape: (1, 1, *shape, 1)),
    ]
    convolved = ('query', 'key', 'value')
    delta = under(
      'self_attn',
      'mixer',
      *map(linear, ('q_proj', 'k_proj', 'v_proj'), convolved),
      *map(convolution, ('q_conv1d', 'k_conv1d', 'v_conv1d'), convolved),
      convolution('conv1d', *convolved),
      decay,
      under(_HELD_DECAY.strip('.'), '', decay),
      linear('b_proj', 'beta'),
      linear('g_a_proj', 'gate_down'),
      linear('g_b_proj', 'gate'),
      norm('o_norm', 'output_norm'),
      linear('o_proj', 'output'),
      when='decay_bias',
    )
    return delta + under('', '', super().mixer_tensors(), when='mixer.kv_latent.kernel')

  def ffn_tensors(self) -> list[Rule]:
    """The published names come first. transformers saves the dense MLP under the experts' name."""
    router = transformer.router_tensor('gate') + same('gate.e_score_correction_bias', 'router.bias')
    common = router + transformer.mlp_tensors('shared_experts', 'shared')
    return [
      *transformer.mlp_tensors('mlp', 'ffn'),
      *transformer.mlp_tensors('block_sparse_moe', 'ffn'),
      *under('block_sparse_moe', 'ffn', common, transformer.expert_tensors(NUMBERED_MLP_NAMES)),
      *under('mlp', 'ffn', common, transformer.fused_expert_tensors()),
    ]

  def module_tensors(self) -> list[Rule]:
    rules = [rule for rule in super().module_tensors() if '.block_sparse_moe.' not in rule.name]
    return sorted(rules, key=lambda rule: _HELD_DECAY not in rule.name)


def _read_layer_lists(nested: Settings, layers: int) -> list[str] | None:
  """Each layer's ATTENTION_PATTERN entry. None if `linear_attn_config` lists no layers."""
  given = {key: nested.get(key, list[int] | None) for key in _LAYER_LISTS}
  if all(numbers is None for numbers in given.values()):
    return None
  kinds = sorted((number, _LAYER_LISTS[key]) for key in given for number in given[key] or ())
  if None in given.values() or [number for number, _ in kinds] != [*range(1, layers + 1)]:
    raise UserError(
      'linear_attn_config needs both full_attn_layers and kda_layers, which must together name '
      f'each of the layers 1 to {layers} once.'
    )
  return [kind for _, kind in kinds]
