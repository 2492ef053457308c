"""The Hugging Face format of Nemotron 3."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from paxml_moe.config import values
from paxml_moe.errors import UserError, check_choice
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families import nemotron
from paxml_moe.experiments.families.nemotron import ATTENTION, EXPERTS, MAMBA, MLP, NemotronH
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import ACTIVATIONS, MoeFormat
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import AdapterLayout
from paxml_moe.hf.mapping import HEAD, Rule, convolution, linear, norm, same, under
from paxml_moe.hf.prediction_layout import PredictionLayout
from paxml_moe.hf.settings import Settings

# The entries of `layers_block_type`. The last two are older names.
_LETTERS = {
  'linear_attention': MAMBA,
  'full_attention': ATTENTION,
  'moe': EXPERTS,
  'mlp': MLP,
  'mamba': MAMBA,
  'attention': ATTENTION,
}
_DEFAULT_PATTERN, _PREDICTION_PATTERN = 'ME*-', '*E'
_INFINITY = {'__float__': 'Infinity'}  # As transformers writes it, since JSON has no such number.
_TIME_STEP_INIT = ('time_step_min', 'time_step_max', 'time_step_floor')
_OLD_TIME_STEP_INIT = ('mamba_dt_min', 'mamba_dt_max', 'mamba_dt_init_floor')


@formats.register
class NemotronHFormat(MoeFormat):
  model_type = 'nemotron_h'
  architecture = 'NemotronHForCausalLM'
  family = NemotronH
  embedding = 'model.embeddings.weight'
  # The one prediction layer is stored as two layers, which must not be taken for two depths.
  stored_prefixes = {'model.': 'backbone.', 'mtp.0.': 'mtp.layers.'}
  defaults = {
    'initializer_range': 0.02,
    'max_position_embeddings': 4096,
    'eos_token_id': 2,
    'num_key_value_heads': 8,
    'head_dim': 128,
    'intermediate_size': 21_504,
    'mlp_hidden_act': 'relu2',
    'mamba_hidden_act': 'silu',
    'n_routed_experts': 8,
    'num_experts_per_tok': 2,
    'moe_intermediate_size': 7688,
    'moe_shared_expert_intermediate_size': 7688,
    'moe_latent_size': None,
    'routed_scaling_factor': 1.0,
  }
  aliases = {
    'layer_types': 'layers_block_type',
    'num_local_experts': 'n_routed_experts',
    'mamba_n_groups': 'n_groups',
    'mamba_d_conv': 'conv_kernel',
    'mamba_conv_bias': 'use_conv_bias',
    'mamba_dt_limit': 'time_step_limit',
  }
  inert = MoeFormat.inert | {
    # These affect only transformers' fresh weights.
    *(*_TIME_STEP_INIT, *_OLD_TIME_STEP_INIT, 'rescale_prenorm_residual'),
    # These say how to run the model.
    *('chunk_size', 'mamba_chunk_size', 'use_mamba_kernels', 'mamba_ssm_cache_dtype'),
    *('moe_shared_expert_overlap', 'residual_in_fp32'),
    # transformers reads none of these, and the model has no RoPE.
    *('expand', 'mamba_expand', 'mamba_proj_bias', 'norm_eps', 'rms_norm_eps'),
    *('rope_theta', 'partial_rotary_factor'),
  }
  fixed = MoeFormat.fixed | {
    'mtp_hybrid_override_pattern': _PREDICTION_PATTERN,
    # transformers ignores any other value of these.
    'attention_bias': False,
    'hidden_dropout': 0.0,
    'n_shared_experts': 1,
    'tie_word_embeddings': False,
  }
  fields = {
    'vocab_size': 'VOCAB_SIZE',
    'hidden_size': 'MODEL_DIMS',
    'intermediate_size': 'HIDDEN_DIMS',
    'num_attention_heads': 'NUM_HEADS',
    'layer_norm_epsilon': 'NORM_EPSILON',
    'mlp_bias': 'MLP_BIAS',
    'n_routed_experts': 'NUM_EXPERTS',
    'num_experts_per_tok': 'EXPERTS_PER_TOKEN',
    'moe_intermediate_size': 'EXPERT_DIMS',
    'moe_shared_expert_intermediate_size': 'SHARED_EXPERT_DIMS',
    'moe_latent_size': 'EXPERT_LATENT_DIMS',
    'norm_topk_prob': 'RENORMALIZE_ROUTES',
    'n_group': 'EXPERT_GROUPS',
    'topk_group': 'GROUPS_PER_TOKEN',
    'routed_scaling_factor': 'ROUTE_SCALE',
    'mamba_num_heads': 'MAMBA_HEADS',
    'mamba_head_dim': 'MAMBA_HEAD_DIMS',
    'n_groups': 'MAMBA_GROUPS',
    'ssm_state_size': 'MAMBA_STATE_DIMS',
    'conv_kernel': 'MAMBA_CONV_WIDTH',
    'use_conv_bias': 'MAMBA_CONV_BIAS',
    'use_bias': 'MAMBA_BIAS',
  }
  choices = {
    'mlp_hidden_act': ('ACTIVATION', ACTIVATIONS),
    'mamba_hidden_act': ('MAMBA_ACTIVATION', ACTIVATIONS),
  }
  prediction = PredictionLayout(
    fields=('num_nextn_predict_layers',),
    block='mtp.{depth}',
    parts={
      'embedding_norm': '{block}.0.enorm',
      'hidden_norm': '{block}.0.hnorm',
      'projection': '{block}.0.eh_proj',
      'final_norm': '{block}.1.final_layernorm',
    },
    most=1,
  )
  # SGLang assumes other shapes for Mamba's input projection, and a gate beside each up projection.
  adapters = AdapterLayout(not_in_peft=r'\.out_proj', not_in_sglang=r'\.(in|up|down)_proj')

  def read(self, config: Settings) -> dict[str, Any]:
    config.require('num_nextn_predict_layers', 0, 1)
    if _read_letters(config, 'mtp_layers_block_type') not in (None, _PREDICTION_PATTERN):
      raise UserError("Only the mtp_layers_block_type ['full_attention', 'moe'] is implemented.")
    return super().read(config) | _read_layers(config) | _read_time_step_limit(config)

  def read_rope(self, config: Settings) -> dict[str, Any]:
    config.size('max_position_embeddings')
    return {}

  def write(self, experiment: Any) -> dict[str, Any]:
    # Serving engines read the pattern and the count, and not `layers_block_type`.
    fields = super().write(experiment) | {
      'hybrid_override_pattern': ''.join(map(experiment.layer_kind, range(experiment.NUM_LAYERS))),
      'num_hidden_layers': experiment.NUM_LAYERS,
    }
    fields['moe_shared_expert_intermediate_size'] *= experiment.SHARED_EXPERTS or 1
    least, most = experiment.MAMBA_MIN_TIME_STEP, experiment.MAMBA_MAX_TIME_STEP
    if least or most is not None:
      fields['time_step_limit'] = [least, _INFINITY if most is None else most]
    return fields

  def write_rope(self, experiment: Any) -> dict[str, Any]:
    return {}

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    def names(pattern: str) -> list[str]:
      return [transformer.their_name(_LETTERS, letter) for letter in pattern]

    return {
      'layers_block_type': names(fields['hybrid_override_pattern']),
      'mtp_layers_block_type': names(_PREDICTION_PATTERN),
      'time_step_limit': fields.get('time_step_limit', [0.0, _INFINITY]),
    }

  def tensors(self) -> list[Rule]:
    mixer = norm('norm', 'mixer_norm') + self.mixer_tensors()
    ffn = norm('norm', 'ffn_norm') + self.ffn_tensors()
    return [
      *same(self.embedding, 'embedding.table'),
      *under('model.layers.{layer}', 'layers.{layer}', mixer, ffn),
      *norm('model.norm_f', 'final_norm'),
      *same(HEAD, 'head.table'),
      *self.prediction.rules(under('0', '', mixer) + under('1', '', ffn)),
    ]

  def mixer_tensors(self) -> list[Rule]:
    convolved = ('value', 'key', 'query')  # Mamba's x, B and C.
    mamba = [
      *linear('in_proj', 'gate', *convolved, 'decay'),
      *convolution('conv1d', *convolved),
      *same('A_log', 'decay_log_rate'),
      *same('dt_bias', 'decay_bias'),
      *same('D', 'skip'),
      Rule('norm.weight', ('norm_gain',), 'flat'),
      *linear('out_proj', 'output'),
    ]
    attention = map(
      linear, ('q_proj', 'k_proj', 'v_proj', 'o_proj'), ('query', 'key', 'value', 'output')
    )
    return under('mixer', 'mixer', under('', '', mamba, when='skip'), *attention)

  def ffn_tensors(self) -> list[Rule]:
    return [
      *transformer.mlp_tensors('mixer', 'ffn'),
      *under(
        'mixer',
        'ffn',
        self.moe_tensors(),
        [Rule('experts.up_proj', ('experts.up',), 'out_in')],
        linear('fc1_latent_proj', 'to_latent'),
        linear('fc2_latent_proj', 'from_latent'),
      ),
    ]


def _read_letters(config: Settings, field: str) -> str | None:
  """A list of layer types, as the letters of LAYER_PATTERN."""
  if (kinds := config.get(field, list[str] | None)) is None:
    return None
  for kind in kinds:
    check_choice(f'entry of {field}', kind, _LETTERS)
  return ''.join(_LETTERS[kind] for kind in kinds)


def _read_layers(config: Settings) -> dict[str, Any]:
  listed = _read_letters(config, 'layers_block_type')
  pattern = config.get('hybrid_override_pattern', str | None)
  if None not in (listed, pattern) and listed != pattern:
    raise UserError('layers_block_type and hybrid_override_pattern give different layers.')
  layers = next(given for given in (listed, pattern, _DEFAULT_PATTERN) if given is not None)
  for letter in layers or ['']:
    check_choice('letter of hybrid_override_pattern', letter, nemotron.LAYER_KINDS)
  if (count := config.size('num_hidden_layers', len(layers))) != len(layers):
    raise UserError(f'num_hidden_layers is {count}, but the layers are {layers}.')
  return {'NUM_LAYERS': count, 'LAYER_PATTERN': ''.join(patterns.period_of(layers))}


def _read_time_step_limit(config: Settings) -> dict[str, Any]:
  limit = config.get('time_step_limit', list | None) or [0.0, math.inf]
  if len(limit) != 2:
    raise UserError(f'time_step_limit takes a lower and an upper bound, not {limit}.')
  least, most = limit
  beyond_float32 = isinstance(most, int | float) and most > float(np.finfo(np.float32).max)
  bounds = [least, None if beyond_float32 or most == _INFINITY else most]
  return {
    'MAMBA_MIN_TIME_STEP': values.convert('time_step_limit', bounds[0], values.Amount),
    'MAMBA_MAX_TIME_STEP': values.convert('time_step_limit', bounds[1], values.Amount | None),
  }
