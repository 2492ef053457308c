"""Base classes for the Hugging Face formats. A family overrides the parts that differ."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from paxml_moe.config import knobs
from paxml_moe.errors import UserError, check_choice
from paxml_moe.experiments import patterns
from paxml_moe.experiments.huggingface import rope_fields
from paxml_moe.experiments.transformer import DenseTransformer, PartialRope
from paxml_moe.hf.formats import Format
from paxml_moe.hf.mapping import Rule, linear, norm, same, under
from paxml_moe.hf.settings import Settings

# Maps transformers' activation names to ours. Of several synonyms, an export writes the first.
ACTIVATIONS = {
  **dict.fromkeys(('silu', 'swish'), 'silu'),
  **dict.fromkeys(('gelu', 'gelu_python'), 'gelu'),
  **dict.fromkeys(
    ('gelu_pytorch_tanh', 'gelu_new', 'gelu_fast', 'gelu_python_tanh', 'gelu_accurate'), 'gelu_tanh'
  ),
  **{name: name for name in ('relu', 'relu2', 'sigmoid', 'tanh')},
}
# The knobs of auxiliary losses and bias updates, which are off for an imported model.
_AUXILIARY_KNOBS = ('BALANCE_LOSS_WEIGHT', 'ROUTER_BIAS_UPDATE_RATE', 'INDEXER_LOSS_WEIGHT')

# transformers' defaults for Llama, which several later families' config classes copied.
LLAMA_SIZES = {
  'hidden_size': 4096,
  'intermediate_size': 11_008,
  'num_hidden_layers': 32,
  'num_attention_heads': 32,
  'max_position_embeddings': 2048,
  'eos_token_id': 2,
  'attention_bias': False,
}
# Maps from config.json's MoE fields to our knobs, in the three common naming conventions.
MIXTRAL_FIELDS = {'num_local_experts': 'NUM_EXPERTS', 'intermediate_size': 'EXPERT_DIMS'}
QWEN_FIELDS = {
  'num_experts': 'NUM_EXPERTS',
  'moe_intermediate_size': 'EXPERT_DIMS',
  'norm_topk_prob': 'RENORMALIZE_ROUTES',
}
DEEPSEEK_FIELDS = {
  'n_routed_experts': 'NUM_EXPERTS',
  'moe_intermediate_size': 'EXPERT_DIMS',
  'norm_topk_prob': 'RENORMALIZE_ROUTES',
  'n_shared_experts': 'SHARED_EXPERTS',
  'first_k_dense_replace': 'FIRST_DENSE_LAYERS',
  'n_group': 'EXPERT_GROUPS',
  'topk_group': 'GROUPS_PER_TOKEN',
  'routed_scaling_factor': 'ROUTE_SCALE',
}


class TransformerFormat(Format):
  """A format with Llama's names for fields and tensors.

  Attributes:
    fields: Maps config fields to the knobs that take their values unchanged. A field defaults to
      the knob's value in `family`, so `defaults` lists it only where transformers has another.
    optional_fields: More such entries, each of which applies only if `defaults` lists the field.
    choices: Maps further fields to a knob, and to that knob's value for each of the field's.
  """

  family: ClassVar[type[DenseTransformer]]
  defaults = {
    'hidden_act': 'silu',
    'initializer_range': 0.02,
    'rms_norm_eps': 1e-6,
    'tie_word_embeddings': False,
    'rope_theta': 10_000.0,
  }
  inert = frozenset({'pretraining_tp'})
  fixed = {'attention_dropout': 0.0}
  fields = {
    'vocab_size': 'VOCAB_SIZE',
    'hidden_size': 'MODEL_DIMS',
    'intermediate_size': 'HIDDEN_DIMS',
    'num_hidden_layers': 'NUM_LAYERS',
    'num_attention_heads': 'NUM_HEADS',
    'rms_norm_eps': 'NORM_EPSILON',
    'tie_word_embeddings': 'TIE_EMBEDDINGS',
  }
  optional_fields = {'attention_bias': 'ATTENTION_BIAS', 'mlp_bias': 'MLP_BIAS'}
  choices: ClassVar[dict[str, tuple[str, dict]]] = {'hidden_act': ('ACTIVATION', ACTIVATIONS)}

  def __init_subclass__(cls) -> None:
    """Completes `defaults` from the family, but for fields that are fixed, inert or aliases."""
    if 'family' in vars(cls):
      family, declared = cls.family(), {*cls.defaults, *cls.fixed, *cls.inert, *cls.aliases}
      cls.defaults = cls.defaults | {
        field: getattr(family, knob)
        for field, knob in cls.fields.items()
        if field not in declared and hasattr(family, knob)
      }

  def read(self, config: Settings) -> dict[str, Any]:
    return {
      **{knob: self._copy(config, field, knob) for field, knob in self._copied_fields()},
      **{knob: 0.0 for knob in _AUXILIARY_KNOBS if hasattr(self.family, knob)},
      **{knob: _chosen(config, field, ours) for field, (knob, ours) in self.choices.items()},
      'INIT_STD': config.get('initializer_range', float),
      **self.read_attention(config),
      **self.read_rope(config),
    }

  def read_attention(self, config: Settings) -> dict[str, Any]:
    heads = config.size('num_attention_heads')
    return {
      'NUM_KV_HEADS': config.size('num_key_value_heads', heads),
      'DIMS_PER_HEAD': config.size('head_dim', config.size('hidden_size') // heads),
    }

  def read_rope(self, config: Settings) -> dict[str, Any]:
    return rope_fields.read(config, partial=issubclass(self.family, PartialRope))

  def read_layer_types(self, config: Settings, default: Callable[[int], str]) -> list[str]:
    """Each layer's ATTENTION_PATTERN entry, from `layer_types` or else from `default(layer)`."""
    kinds = {f'{kind}_attention': kind for kind in self.family.attention_kinds}
    given = read_kinds(config, 'layer_types', kinds)
    return given or [default(layer) for layer in range(config.size('num_hidden_layers'))]

  def write(self, experiment: Any) -> dict[str, Any]:
    copied = {field: getattr(experiment, knob) for field, knob in self._copied_fields()}
    for field, (knob, ours_by_theirs) in self.choices.items():
      copied[field] = their_name(ours_by_theirs, getattr(experiment, knob))
    if experiment.MHC_EXPANSION_RATE > 1 and 'MHC_EXPANSION_RATE' not in self.fields.values():
      raise UserError(
        f'That class has no mHC, and MHC_EXPANSION_RATE is {experiment.MHC_EXPANSION_RATE}.'
      )
    return copied | {
      'initializer_range': experiment.INIT_STD or self.defaults['initializer_range'],
      **self.write_attention(experiment),
      **self.write_rope(experiment),
    }

  def write_attention(self, experiment: Any) -> dict[str, Any]:
    return {'num_key_value_heads': experiment.NUM_KV_HEADS, 'head_dim': experiment.DIMS_PER_HEAD}

  def write_rope(self, experiment: Any) -> dict[str, Any]:
    # Every release of transformers reads these fields, and only newer ones read `rope_parameters`.
    scaling = rope_fields.write(experiment.ROPE_SCALING)
    fields = {'rope_theta': experiment.ROPE_THETA, 'rope_scaling': scaling}
    if issubclass(self.family, PartialRope):
      fields['partial_rotary_factor'] = experiment.ROPE_SHARE
    return fields

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    return rope_fields.other_spellings(fields, source) if 'rope_scaling' in fields else {}

  def tensors(self) -> list[Rule]:
    return [
      *same('model.embed_tokens.weight', 'embedding.table'),
      *under('model.layers.{layer}', 'layers.{layer}', self.block_tensors()),
      *norm('model.norm', 'final_norm'),
      *same('lm_head.weight', 'head.table'),
      *self.prediction.rules(self.block_tensors()),
    ]

  def block_tensors(self) -> list[Rule]:
    return [
      *norm('input_layernorm', 'mixer_norm'),
      *self.mixer_tensors(),
      *norm('post_attention_layernorm', 'ffn_norm'),
      *self.ffn_tensors(),
    ]

  def mixer_tensors(self) -> list[Rule]:
    return attention_tensors(linear('q_proj', 'query'))

  def ffn_tensors(self) -> list[Rule]:
    return mlp_tensors('mlp', 'ffn')

  def _copied_fields(self) -> list[tuple[str, str]]:
    entries = (self.optional_fields | self.fields).items()
    return [(field, knob) for field, knob in entries if field in self.defaults]

  def _copy(self, config: Settings, field: str, knob: str) -> Any:
    try:
      return getattr(knobs.with_values(self.family, {knob: config.get(field)}, field), knob)
    except UserError as error:
      raise UserError(str(error).replace(knob, field)) from None


class MoeFormat(TransformerFormat):
  """A format with Qwen's and DeepSeek's names for experts."""

  inert = TransformerFormat.inert | {'output_router_logits', 'router_aux_loss_coef'}
  fixed = TransformerFormat.fixed | {'router_jitter_noise': 0.0}
  fields = TransformerFormat.fields | {'num_experts_per_tok': 'EXPERTS_PER_TOKEN'}
  optional_fields = (
    TransformerFormat.optional_fields | MIXTRAL_FIELDS | QWEN_FIELDS | DEEPSEEK_FIELDS
  )

  def read(self, config: Settings) -> dict[str, Any]:
    values = super().read(config)
    if 'router_aux_loss_coef' in self.defaults and config.get('output_router_logits'):
      # In transformers' balance loss the expert loads sum to top-k, and in ours they sum to 1.
      weight = config.get('router_aux_loss_coef', float)
      values['BALANCE_LOSS_WEIGHT'] = weight * values['EXPERTS_PER_TOKEN']
    return values

  def ffn_tensors(self) -> list[Rule]:
    return super().ffn_tensors() + under('mlp', 'ffn', self.moe_tensors())

  def moe_tensors(self) -> list[Rule]:
    return [
      *router_tensor('gate'),
      *same('gate.e_score_correction_bias', 'router.bias'),
      *expert_tensors(),
      *fused_expert_tensors(),
      *mlp_tensors('shared_experts', 'shared'),
    ]


def attention_tensors(query: list[Rule], when: str | None = None) -> list[Rule]:
  return under(
    'self_attn',
    'mixer',
    query,
    linear('k_proj', 'key'),
    linear('v_proj', 'value'),
    linear('o_proj', 'output'),
    norm('q_norm', 'query_norm'),
    norm('k_norm', 'key_norm'),
    when=when,
  )


_MLP_NAMES = ('gate_proj', 'up_proj', 'down_proj')


def mlp_tensors(theirs: str, ours: str, names: Sequence[str] = _MLP_NAMES) -> list[Rule]:
  return under(theirs, ours, *map(linear, names, ('gate', 'up', 'down')))


def router_tensor(theirs: str) -> list[Rule]:
  return [Rule(f'{theirs}.weight', ('router.kernel',), 'out_in')]


def expert_tensors(names: Sequence[str] = _MLP_NAMES) -> list[Rule]:
  """Rules for experts that are stored with separate matrices for each."""
  return [
    Rule(f'experts.{{expert}}.{theirs}.weight', (f'experts.{ours}',), 'out_in')
    for theirs, ours in zip(names, ('gate', 'up', 'down'), strict=True)
  ]


def fused_expert_tensors(layout: Literal['in_out', 'out_in'] = 'out_in') -> list[Rule]:
  """Rules for experts that are fused into two tensors, as in a loaded transformers model."""
  return [
    Rule('experts.gate_up_proj', ('experts.gate', 'experts.up'), layout),
    Rule('experts.down_proj', ('experts.down',), layout),
  ]


def _chosen(config: Settings, field: str, ours_by_theirs: Mapping[Any, str]) -> str:
  check_choice(field, name := config.get(field), ours_by_theirs)
  return ours_by_theirs[name]


def their_name(ours_by_theirs: Mapping[str, str], ours: str) -> str:
  """The first of transformers' names for our value `ours`, or else `ours` itself."""
  return next((name for name, value in ours_by_theirs.items() if value == ours), ours)


def read_kinds(
  config: Settings, field: str, ours_by_theirs: Mapping[Any, Any], cut: bool = False
) -> list[Any] | None:
  """Reads a per-layer list field, and translates its entries. `cut` drops any surplus entries."""
  layers = config.size('num_hidden_layers')
  if (given := config.get(field, list | None)) is None:
    return None
  return translated_kinds(field, given, layers, ours_by_theirs, cut)


def translated_kinds(
  field: str, given: Sequence[Any], layers: int, ours_by_theirs: Mapping[Any, Any], cut: bool
) -> list[Any]:
  """As `read_kinds`, for a field's value that has been read already."""
  if len(given) < layers or (len(given) > layers and not cut):
    raise UserError(f'{field} has {len(given)} entries, but num_hidden_layers is {layers}.')
  for name in given:
    check_choice(f'entry of {field}', name, ours_by_theirs)
  return [ours_by_theirs[name] for name in given[:layers]]


def layer_types(experiment: Any) -> list[str]:
  return [f'{experiment.attention_kind(layer)}_attention' for layer in range(experiment.NUM_LAYERS)]


def interval_of(flags: Sequence[bool]) -> int | None:
  """The n for which exactly every nth flag is set, counting from 1. None if there is no such n."""
  interval = [*flags, True].index(True) + 1
  fits = all(flag == (number % interval == 0) for number, flag in enumerate(flags, 1))
  return interval if fits else None


def ffn_pattern(config: Settings, is_moe: Callable[[int], bool]) -> list[str]:
  layers = range(config.size('num_hidden_layers'))
  return patterns.period_of(['moe' if is_moe(layer) else 'dense' for layer in layers])
