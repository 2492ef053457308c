"""The Hugging Face format of DeepSeek V4."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import UserError, check_choice
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.deepseek_v4 import DeepSeekV4
from paxml_moe.experiments.huggingface import rope_fields, transformer
from paxml_moe.experiments.huggingface.formats.deepseek import INDEXER_FIELDS
from paxml_moe.experiments.huggingface.transformer import MoeFormat, read_kinds, their_name
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import AdapterLayout
from paxml_moe.hf.mapping import Rule, linear, norm, same, under
from paxml_moe.hf.prediction_layout import PredictionLayout
from paxml_moe.hf.settings import Settings

_SPARSE, _HEAVY = 'compressed_sparse_attention', 'heavily_compressed_attention'
# Maps transformers' `layer_types` to ATTENTION_PATTERN entries.
_KINDS = {'sliding_attention': 'sliding', _SPARSE: 'indexed', _HEAVY: 'compressed'}
_KINDS_BY_RATIO = {0: 'sliding', 4: 'indexed', 128: 'compressed'}
_SCORINGS = {'sqrtsoftplus': 'sqrt_softplus', 'sigmoid': 'sigmoid'}
_RATES = {
  _SPARSE: ('INDEXED_RATE', 'compress_rate_csa'),
  _HEAVY: ('COMPRESSED_RATE', 'compress_rate_hca'),
}
_ROPES = {'main': '', 'compress': 'COMPRESSED_'}  # Maps a RoPE's name to its knobs' prefix.
_SHARE = 'partial_rotary_factor'
_MLP_NAMES = ('w1', 'w3', 'w2')
# The renames that transformers applies, in order, on loading. Checkpoints may use either name.
_HELD_NAMES = {
  '.attn.': '.self_attn.',
  '.ffn.': '.mlp.',
  '.attn_norm.': '.input_layernorm.',
  '.ffn_norm.': '.post_attention_layernorm.',
  '.hc_attn_': '.attn_hc.',
  '.hc_ffn_': '.ffn_hc.',
  '.indexer.compressor.': '.indexer.',
  '.indexer.': '.compressor.indexer.',
  '.weights_proj.': '.scorer.weights_proj.',
  '.attn_sink': '.sinks',
  '.ape': '.position_bias',
  '.norm.': '.kv_norm.',
  '.q_norm.': '.q_a_norm.',
  '.wq_a.': '.q_a_proj.',
  '.wq_b.': '.q_b_proj.',
  '.wkv.': '.kv_proj.',
  '.wgate.': '.gate_proj.',
  '.wo_a.': '.o_a_proj.',
  '.wo_b.': '.o_b_proj.',
  '.gate.bias': '.gate.e_score_correction_bias',
  '.w1.': '.gate_proj.',
  '.w2.': '.down_proj.',
  '.w3.': '.up_proj.',
}


@formats.register
class DeepSeekV4Format(MoeFormat):
  model_type = 'deepseek_v4'
  architecture = 'DeepseekV4ForCausalLM'
  # The engines name its modules in their own ways, which no export follows.
  adapters = AdapterLayout(not_in_vllm='.', not_in_sglang='.')
  family = DeepSeekV4
  defaults = MoeFormat.defaults | {
    'max_position_embeddings': 1_048_576,
    'eos_token_id': 1,
    'mlp_bias': False,
    'compress_rates': {_SPARSE: 4, _HEAVY: 128},
    'compress_rope_theta': 160_000.0,
    'num_hash_layers': 3,
    'scoring_func': 'sqrtsoftplus',
    'router_aux_loss_coef': 0.001,
  }
  aliases = {'num_local_experts': 'n_routed_experts', 'intermediate_size': 'moe_intermediate_size'}
  fields = MoeFormat.fields | {
    **transformer.DEEPSEEK_FIELDS,
    **INDEXER_FIELDS,
    'head_dim': 'DIMS_PER_HEAD',
    'q_lora_rank': 'QUERY_RANK',
    'o_groups': 'OUTPUT_GROUPS',
    'o_lora_rank': 'OUTPUT_RANK',
    'sliding_window': 'SLIDING_WINDOW',
    'swiglu_limit': 'ACTIVATION_LIMIT',
    'hc_mult': 'MHC_EXPANSION_RATE',
    'hc_sinkhorn_iters': 'MHC_SINKHORN_ITERATIONS',
    'hc_eps': 'MHC_EPSILON',
  }
  # transformers accepts other values for these fields, but ignores them.
  fixed = MoeFormat.fixed | {
    'attention_bias': False,
    'num_key_value_heads': 1,
    'n_shared_experts': 1,
    'norm_topk_prob': True,
    'topk_method': 'noaux_tc',
  }
  choices = MoeFormat.choices | {'scoring_func': ('ROUTER_SCORING', _SCORINGS)}
  prediction = PredictionLayout(('num_nextn_predict_layers',))

  def read(self, config: Settings) -> dict[str, Any]:
    config.require('expert_dtype', 'fp4', 'fp8')  # The tensors' own dtypes decide how they load.
    if config.size('hc_mult') == 1:
      raise UserError('hc_mult=1 is not implemented: here one stream is a plain residual.')
    layers, first = config.size('num_hidden_layers'), config.get('num_hash_layers', int)
    hashed = read_kinds(config, 'mlp_layer_types', {'hash_moe': True, 'moe': False}, cut=True)
    hash_layers = [at for at in range(layers) if (hashed[at] if hashed else at < first)]
    return super().read(config) | {'HASH_LAYERS': hash_layers}

  def read_attention(self, config: Settings) -> dict[str, Any]:
    config.size('sliding_window')
    # Config fields that are never read get reported, so read this one even if it goes unused.
    config.get('compress_ratios')
    layers = range(config.size('num_hidden_layers'))
    otherwise = ['indexed' if layer > 1 and layer % 2 else 'compressed' for layer in layers]
    kinds = (
      read_kinds(config, 'layer_types', _KINDS, cut=True)
      or read_kinds(config, 'compress_ratios', _KINDS_BY_RATIO, cut=True)
      or otherwise
    )
    sliding = next((layer for layer, kind in enumerate(kinds) if kind != 'sliding'), 0)
    values = {
      'FIRST_SLIDING_LAYERS': sliding,
      'ATTENTION_PATTERN': patterns.period_of(kinds[sliding:]),
    }
    usual = self.defaults['compress_rates']
    rates = Settings(config.get('compress_rates', dict | None) or {}, usual)
    for name, (knob, older_field) in _RATES.items():
      values[knob] = config.size(older_field, rates.size(name))
    for name in rates.unread:
      check_choice('key of compress_rates', name, _RATES)
    return values

  def read_rope(self, config: Settings) -> dict[str, Any]:
    field, given = rope_fields.given_parameters(config)
    values, rotated = dict[str, Any](), set()
    for name, rope in _both_ropes(config, given).items():
      values |= rope_fields.parse(f'{field}.{name}', rope, config, _ROPES[name], partial=True)
      rotated.add(int(config.size('head_dim') * values.pop('ROPE_SHARE')))
    if len(rotated) > 1:
      raise UserError(f'{field}: main and compress need the same partial_rotary_factor.')
    return values | {'ROTATED_DIMS': rotated.pop()}

  def write(self, experiment: Any) -> dict[str, Any]:
    hashed = [layer in experiment.HASH_LAYERS for layer in range(experiment.NUM_LAYERS)]
    fields = super().write(experiment)
    fields['mlp_layer_types'] = ['hash_moe' if is_hashed else 'moe' for is_hashed in hashed]
    if all(hashed[: sum(hashed)]):
      fields['num_hash_layers'] = sum(hashed)  # For SGLang, which ignores `mlp_layer_types`.
    return fields

  def write_attention(self, experiment: Any) -> dict[str, Any]:
    layers = range(experiment.NUM_LAYERS)
    kinds = [their_name(_KINDS, experiment.attention_kind(layer)) for layer in layers]
    rates = {name: getattr(experiment, knob) for name, (knob, _) in _RATES.items()}
    return {
      'layer_types': kinds,
      'compress_rates': rates,
      # SGLang reads `compress_ratios`, and ignores `layer_types` and `compress_rates`.
      'compress_ratios': [rates.get(kind, 0) for kind in kinds],
    }

  def write_rope(self, experiment: Any) -> dict[str, Any]:
    share = {_SHARE: experiment.ROTATED_DIMS / experiment.DIMS_PER_HEAD}
    main, compress = (rope_fields.write_parameters(experiment, name) for name in _ROPES.values())
    fields = share | {
      'qk_rope_head_dim': experiment.ROTATED_DIMS,
      'rope_theta': experiment.ROPE_THETA,
      'compress_rope_theta': experiment.COMPRESSED_ROPE_THETA,
      'rope_parameters': {'main': main | share, 'compress': compress | share},
    }
    # SGLang reads only `rope_scaling`. That field cannot scale the main RoPE, and has a different
    # default for YaRN's `attention_factor`, so it is written only where it means the same.
    has_magnitude = compress['rope_type'] != 'yarn' or 'attention_factor' in compress
    if main['rope_type'] == 'default' and has_magnitude:
      fields['rope_scaling'] = rope_fields.write(experiment.COMPRESSED_ROPE_SCALING)
    return fields

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    spellings = {older: fields['compress_rates'][name] for name, (_, older) in _RATES.items()}
    layers = source.get('num_hidden_layers', self.defaults['num_hidden_layers'])
    of_mtp_layers = (source.get('compress_ratios') or [])[layers:]
    spellings['compress_ratios'] = fields['compress_ratios'] + of_mtp_layers
    if (scaling := fields.get('rope_scaling')) and 'type' in (source.get('rope_scaling') or {}):
      spellings['rope_scaling'] = scaling | {'type': scaling['rope_type']}
    return spellings

  def tensors(self) -> list[Rule]:
    """Rules for three namings: transformers' saved one, its in-memory one, and DeepSeek's own."""
    saved = under('layers.{layer}', 'layers.{layer}', self.block_tensors())
    held = [dataclasses.replace(rule, name=_as_held(rule.name)) for rule in saved]
    held += under('layers.{layer}.mlp', 'layers.{layer}.ffn', transformer.fused_expert_tensors())
    return [
      *same('model.embed_tokens.weight', 'embedding.table'),
      *under('model', '', saved, held, norm('norm', 'final_norm')),
      *_stream_tensors('model.hc_head.hc', 'reduce'),
      *same('head.weight', 'head.table'),
      *same('lm_head.weight', 'head.table'),
      *same('embed.weight', 'embedding.table'),
      *saved,
      *norm('norm', 'final_norm'),
      *_stream_tensors('hc_head', 'reduce'),
    ]

  def module_tensors(self) -> list[Rule]:
    saved = under('model.layers.{layer}', 'layers.{layer}', self.block_tensors())
    renamed = {rule.name for rule in saved if _as_held(rule.name) != rule.name}
    return [rule for rule in super().module_tensors() if rule.name not in renamed]

  def block_tensors(self) -> list[Rule]:
    return [
      *_stream_tensors('hc_attn', 'mixer_residual'),
      *norm('attn_norm', 'mixer_norm'),
      *under('attn', 'mixer', self.mixer_tensors()),
      *_stream_tensors('hc_ffn', 'ffn_residual'),
      *norm('ffn_norm', 'ffn_norm'),
      *under('ffn', 'ffn', self.moe_tensors()),
    ]

  def mixer_tensors(self) -> list[Rule]:
    compressor = under(
      'compressor',
      'compressor',
      linear('wkv', 'value'),
      linear('wgate', 'gate'),
      same('ape', 'offset_bias'),
      norm('norm', 'norm'),
    )
    indexer = compressor + linear('wq_b', 'query') + linear('weights_proj', 'head_weights')
    return [
      *linear('wq_a', 'query_latent'),
      *norm('q_norm', 'query_norm'),
      *linear('wq_b', 'query'),
      *linear('wkv', 'key'),
      *norm('norm', 'key_norm'),
      *norm('kv_norm', 'key_norm'),
      *compressor,
      *under('indexer', 'indexer', indexer),
      *same('attn_sink', 'core.sinks'),
      Rule('wo_a.weight', ('group_kernel',), 'out_in', reshape=lambda s: (s[0] * s[1], s[2])),
      *linear('wo_b', 'output'),
    ]

  def moe_tensors(self) -> list[Rule]:
    return [
      *transformer.router_tensor('gate'),
      *same('gate.bias', 'router.bias'),
      *same('gate.tid2eid', 'router.choice.table'),
      *transformer.expert_tensors(_MLP_NAMES),
      *transformer.mlp_tensors('shared_experts', 'shared', _MLP_NAMES),
    ]


def _both_ropes(config: Settings, given: dict[str, Any]) -> dict[str, dict[str, Any]]:
  """The complete parameters of the 'main' and 'compress' RoPEs, from a nested or a flat dict."""
  theta, compress_theta = (
    config.get(name, float) for name in ('rope_theta', 'compress_rope_theta')
  )
  rotated, share = config.get('qk_rope_head_dim', int | None), config.get(_SHARE, float | None)
  if all(isinstance(given.get(name), dict) for name in _ROPES):
    ropes = {name: {'rope_theta': theta, _SHARE: share} | given[name] for name in _ROPES}
    if any(parameters[_SHARE] is None for parameters in ropes.values()):
      raise UserError(f'The RoPE parameters of main and compress need a {_SHARE}.')
    return ropes
  if share is None:
    share = 64 / 512 if rotated is None else rotated / config.size('head_dim')
  # RoPE parameters that are not nested under 'main' and 'compress' apply only to 'compress', the
  # RoPE of layers with compressed keys. With YaRN, its `attention_factor` defaults to 1.
  yarn = {'attention_factor': 1.0} if given.get('rope_type', given.get('type')) == 'yarn' else {}
  return {
    'main': {'rope_theta': theta, _SHARE: share},
    'compress': yarn | given | {'rope_theta': compress_theta, _SHARE: share},
  }


def _stream_tensors(prefix: str, layer: str) -> list[Rule]:
  names = {'fn': 'kernel', 'base': 'bias', 'scale': 'scale'}
  return [Rule(f'{prefix}_{theirs}', (f'{layer}.{ours}',)) for theirs, ours in names.items()]


def _as_held(name: str) -> str:
  for saved, held in _HELD_NAMES.items():
    name = name.replace(saved, held)
  return name
