"""The Hugging Face formats of Qwen4, and of its preview Qwen3.8-Flash-Next."""

from collections.abc import Mapping
from typing import Any

from paxml_moe.config.values import Size
from paxml_moe.errors import UserError, check_choice, check_range
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.qwen4 import Qwen4Exp, Qwen4Moe
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.formats import qwen
from paxml_moe.experiments.huggingface.formats.qwen3_next import Qwen35MoeFormat
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import AdapterLayout
from paxml_moe.hf.mapping import Rule, convolution, linear, norm, same, under
from paxml_moe.hf.prediction_layout import PredictionLayout
from paxml_moe.hf.settings import Settings
from paxml_moe.hf.stored_layout import StoredLayout

# Published configs call the layers that have an indexer `full_attention`.
_KINDS = {'linear_attention': 'linear', 'full_attention': 'full', 'indexed_attention': 'full'}
_SHARDS = 'split_ngram_parts'
_INDEXER_FIELDS = ('n_heads', 'kv_heads', 'head_dim', 'budget', 'compress_ratio')
# They are read even without n-grams, so that no field of a config is left over.
_NGRAM_FIELDS = {
  'ngram_size': 'NGRAM_SIZE',
  'heads_per_ngram': 'NGRAM_HEADS',
  'ngram_vocab_size_base': 'NGRAM_HEAD_ROWS',
  'make_ngram_vocab_size_divisible_by': 'NGRAM_ROW_MULTIPLE',
  'ple_conv_kernel_size': 'NGRAM_CONV_WIDTH',
}


@formats.register
class Qwen4MoeFormat(Qwen35MoeFormat):
  model_type = 'qwen4_moe_text'
  multimodal_type = 'qwen4_moe'
  architecture = 'Qwen4MoeForCausalLM'
  family = Qwen4Moe
  forces_tokenizer = False
  hashes_eos = True
  stored = StoredLayout('ngram_embedding', _SHARDS, wide=('layer_multipliers',))
  # Qwen3.5's rules, and no adapters on the n-grams' projections.
  adapters = AdapterLayout(
    fused_in_multimodal_vllm=True, not_in_vllm=r'\.ple\.', not_in_sglang=r'\.ple\.|\.in_proj_'
  )
  # The published layers read the streams before they are reduced, which ours cannot.
  prediction = PredictionLayout(
    ('mtp_num_hidden_layers', 'mtp_use_dedicated_embeddings', 'mtp_layer_types', 'mtp')
  )
  aliases = {'num_mtp_layers': 'mtp_num_hidden_layers'}
  defaults = qwen.QWEN_DEFAULTS | {
    'num_key_value_heads': 2,
    'head_dim': 256,
    'attention_bias': False,
    'full_attention_interval': 4,
    'router_aux_loss_coef': 0.001,
    'indexer_kv_heads': 1,
    'indexer_budget': 2048,
    'seed': 1234,
    _SHARDS: 512,
  }
  inert = Qwen35MoeFormat.inert | {_SHARDS}
  fixed = MoeFormat.fixed | {'indexer_kv_heads': 1}
  fields = Qwen35MoeFormat.fields | {
    'hc_count': 'GATED_STREAMS',
    'hc_lowrank': 'STREAM_GATE_RANK',
    'indexer_n_heads': 'INDEXER_HEADS',
    'indexer_head_dim': 'INDEXER_DIMS',
    'indexer_compress_ratio': 'INDEXER_BLOCK_TOKENS',
    **_NGRAM_FIELDS,
  }

  def read(self, config: Settings) -> dict[str, Any]:
    # Qwen3.5's configs have these, and Qwen4 has only the behaviour that these values describe.
    for name, value in Qwen35MoeFormat.fixed.items():
      if name not in self.fields:
        config.require(name, value)
    values = super().read(config)
    return values | _read_ngrams(config, values['ATTENTION_PATTERN'])

  def read_attention(self, config: Settings) -> dict[str, Any]:
    interval, layers = config.size('full_attention_interval'), config.size('num_hidden_layers')
    kinds = transformer.read_kinds(config, 'layer_types', _KINDS)
    kinds = kinds or ['linear' if (at + 1) % interval else 'full' for at in range(layers)]
    budget, block = config.size('indexer_budget'), config.size('indexer_compress_ratio')
    if budget % block:
      raise UserError(f'indexer_compress_ratio={block} must divide indexer_budget={budget}.')
    gate = config.get('output_gate_type') or config.get('hidden_act')
    check_choice('output_gate_type (or else hidden_act)', gate, ('silu', 'sigmoid'))
    return MoeFormat.read_attention(self, config) | {
      'ATTENTION_PATTERN': patterns.period_of(kinds),
      'INDEXER_TOP_K': budget // block,
      'DELTA_GATE': gate,
    }

  def write(self, experiment: Any) -> dict[str, Any]:
    fields = super().write(experiment) | {
      'indexer_budget': experiment.INDEXER_TOP_K * experiment.INDEXER_BLOCK_TOKENS,
      'output_gate_type': experiment.DELTA_GATE,
      'ple_layer_ids': sorted({layer + 1 for layer in experiment.NGRAM_LAYERS}),
      'ple_embed_dim': experiment.NGRAM_DIMS,
      'seed': experiment.NGRAM_SEED,
    }
    return fields | ({'eos_token_id': experiment.NGRAM_EOS_ID} if experiment.NGRAM_LAYERS else {})

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    states = {'number_of_conv_states': 3 if fields['ple_layer_ids'] else 1}
    return super().other_spellings(fields, source) | states

  def tensors(self) -> list[Rule]:
    return super().tensors() + _gate_tensors('model.hyper_connection_mixer', 'reduce')

  def block_tensors(self) -> list[Rule]:
    return [
      *_ngram_tensors(),
      *_gate_tensors('attn_hyper_connection', 'mixer_residual'),
      *self.mixer_tensors(),
      *_gate_tensors('mlp_hyper_connection', 'ffn_residual'),
      *self.ffn_tensors(),
    ]

  def mixer_tensors(self) -> list[Rule]:
    return super().mixer_tensors() + under(
      'self_attn.indexer',
      'mixer.indexer',
      linear('index_qk_proj', 'query', 'key'),
      norm('q_layernorm', 'query_norm'),
      norm('k_layernorm', 'key_norm'),
    )


@formats.register
class Qwen4ExpFormat(Qwen4MoeFormat):
  model_type = 'qwen4_exp_text'
  multimodal_type = 'qwen4_exp'
  architecture = 'Qwen4ExpForCausalLM'
  family = Qwen4Exp
  defaults = Qwen4MoeFormat.defaults | {f'indexer_{name}': None for name in _INDEXER_FIELDS}


def _read_ngrams(config: Settings, pattern: list[str]) -> dict[str, Any]:
  config.size(_SHARDS)
  config.get('number_of_conv_states')  # transformers derives it from `ple_layer_ids`.
  numbers = config.get('ple_layer_ids', list[int] | None) or ()
  values: dict[str, Any] = {'NGRAM_LAYERS': sorted({number - 1 for number in numbers})}
  seed = config.get('seed', int | None)
  values['NGRAM_SEED'] = Qwen4Moe.NGRAM_SEED if seed is None else seed
  values['NGRAM_DIMS'] = config.get('ple_embed_dim', Size | None) or config.size('hidden_size')
  if not numbers:
    return values
  layers = config.size('num_hidden_layers')
  for number in numbers:
    check_range('An entry of ple_layer_ids', number, at_least=1, at_most=layers)
    if pattern[(number - 1) % len(pattern)] != 'linear':
      raise UserError(
        f'ple_layer_ids has {number}, but transformers has n-grams only in linear layers.'
      )
  eos = config.get('eos_token_id', int | list[int] | None)
  if eos in (None, []):
    raise UserError('ple_layer_ids needs an eos_token_id, with which n-grams are padded.')
  return values | {'NGRAM_EOS_ID': eos[0] if isinstance(eos, list) else eos}


def _gate_tensors(theirs: str, ours: str) -> list[Rule]:
  return under(
    theirs,
    ours,
    norm('hc_norm', 'norm'),
    linear('input_mix_weight_down', 'down'),
    linear('input_mix_weight_up', 'up'),
    linear('block_inject_weight', 'write'),
  )


def _ngram_tensors() -> list[Rule]:
  embedding = under(
    'ple_embedding',
    'ngrams',
    same('ngram_embedding.weight', 'table'),
    same('layer_multipliers', 'multiplier_words'),
    same('ngram_heads_vocab_sizes', 'head_sizes'),
    same('ngram_heads_offsets', 'head_offsets'),
  )
  return under(
    'ple',
    'input',
    embedding,
    linear('key_proj', 'key'),
    linear('value_proj', 'value'),
    *(norm(f'norm_{name}', f'{name}_norm') for name in ('key', 'query', 'conv')),
    convolution('conv1d', 'value'),
  )
