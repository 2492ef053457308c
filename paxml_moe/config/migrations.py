"""How today's config classes differ from those that stored jobs name.

Checkpoints, saved configs and golden files describe a config tree by its class and field names.
When you add a field to a config class, or move or rename one, add a row here.
"""

import dataclasses
import re
from typing import Any

import fiddle as fdl

from paxml_moe.templates import is_built_in

# Maps 'old.module:OldName' to 'new.module:NewName', for moved classes and functions that a saved
# config can name. If a class is renamed twice, both of its old names map to the newest.
RENAMED = {
  'paxml_moe.hf.peft:PeftAdapters': 'paxml_moe.hf.peft.reading:PeftAdapters',
  'paxml_moe.layers.gated_delta_net:GatedDeltaNet': (
    'paxml_moe.layers.recurrent.gated_delta_net:GatedDeltaNet'
  ),
}

# The fields that each config class gained after its first release. They are keyword-only, so they
# move no positional argument of a subclass. While such a field has its default value, it is left
# out of recorded settings and golden files, so that older records still match.
ADDED_FIELDS = {
  'AdamW': ('second_moment_dtype',),
  'AllToAllDispatch': ('force_all_to_all',),
  'BaseTask': (
    'plain_kernels',
    'frozen_models',
    'z_loss_weight',
    'mtp_loss_weight',
    'frozen_dtype',
    'rollouts',
    'causal',
  ),
  'Block': ('branch_dropout', 'branch_scale', 'input_tpl'),
  'CheckpointWeights': ('allow_missing', 'allow_unused', 'seed'),
  'Decode': ('use_cache', 'published_stops'),
  'Dispatch': ('chunk_tokens', 'chunk_experts'),
  'DistillationTask': ('vocab_size',),
  'DotProductAttention': ('use_sinks',),
  'Embedding': ('lora_tpl',),
  'ExpertLora': ('only', 'dropout'),
  'Experts': ('use_bias', 'up_offset', 'gated'),
  'GatedDeltaNet': ('gate_activation',),
  'GroupedQueryAttention': ('output_linear_tpl', 'projection_limit', 'indexer_tpl'),
  'Head': ('lora_tpl',),
  'Learner': ('spike_guard', 'qk_clip', 'rate_multipliers'),
  'Linear': ('lora_tpl',),
  'Lora': ('only', 'dropout'),
  'MeshLayout': ('pipeline_repeats',),
  'MixtureOfExperts': ('router_jitter', 'lora_tpl', 'latent_dims', 'latent_linear_tpl'),
  'PackedInput': (
    'num_epochs',
    'long_examples',
    'add_bos',
    'parse_special_tokens',
    'chat_date',
    'first_day',
    'chat_template',
    'kept_template',
    'learnt_template',
    'eval_split',
  ),
  'PromptInput': ('toolbox',),
  'PublishedWeights': ('allow_missing', 'allow_unused', 'seed'),
  'ReadOptions': ('text_encoding', 'rename_fields', 'reading_version'),
  'Rollouts': ('reward_weights', 'masks_truncated'),
  'Router': ('balance_scope', 'use_logit_bias', 'lora_tpl'),
  'SparseAttention': ('shares_selection',),
  'Stack': ('offload', 'matmul_dtype', 'prefetch'),
  'Train': (
    'save_interval_seconds',
    'hang_seconds',
    'metric_writers',
    'offload_optimizer',
    'initial_adapters',
    'conventions',
    'keep_best',
    'early_stopping',
  ),
  'TransformerLm': ('mtp_tpls', 'full_rank', 'mup'),
  'WarmupStableDecay': ('decay_steps',),
}

# Releases 0.1.0 and 0.2.0 let any config field that matches this pattern change on a resume, even
# in a user's own layer. So such a field may differ from the value in their checkpoints.
FORMER_RUN_SETTINGS = re.compile(
  r'\.(\w+_init|\w*loss_weight|init_std|scan|checkpoint_policy|fprop_dtype|dispatch_tpl)\b'
)

# Releases 0.1.0 and 0.2.0 saved these input defaults as if the user had set them. Today the fields
# are unset by default, and a resumed job takes their values from its checkpoint's data cursor.
FORMER_INPUT_DEFAULTS = {'reading_version': 2, 'text_unit': 'line', 'long_examples': 'split'}
# For any config class, the defaults that releases 0.1.0 and 0.2.0 recorded and that are now unset.
FORMER_DEFAULTS = FORMER_INPUT_DEFAULTS | {'max_logits': 2**25}


def current_name(name: str) -> str:
  """Today's name for a saved `module:Name`, or for a member of it such as `module:Name.VALUE`."""
  module, colon, attributes = name.rpartition(':')
  first, dot, rest = attributes.partition('.')
  return RENAMED.get(module + colon + first, module + colon + first) + dot + rest


def with_current_names(text: str) -> str:
  """A recorded setting, which names classes without their modules, with today's class names."""
  names = {old.partition(':')[2]: new.partition(':')[2] for old, new in RENAMED.items()}
  return re.sub(r'\w+', lambda word: names.get(word[0], word[0]), text)


def added_fields_at_default(config: fdl.Buildable) -> set[str]:
  """The config's fields that are in `ADDED_FIELDS`, and have their default values."""
  builder: Any = fdl.get_callable(config)
  given = fdl.ordered_arguments(config)
  return {
    field.name
    for parent in getattr(builder, '__mro__', ())
    for name in (ADDED_FIELDS.get(parent.__name__, ()) if is_built_in(parent) else ())
    # If a subclass declares the field again, it is the subclass's own and is always recorded.
    if (field := builder.__dataclass_fields__[name]) is parent.__dataclass_fields__[name]
    and given.get(name) == _default_of(field)
  }


def unset_former_defaults(datasets: Any) -> None:
  """Deletes the `FORMER_INPUT_DEFAULTS` from a saved config's datasets, which are still JSON."""
  for dataset in datasets if isinstance(datasets, list) else ():
    match dataset:
      case {'fields': dict(fields)} if fields.get('reading_version', 1) in (1, 2):
        for name, default in FORMER_INPUT_DEFAULTS.items():
          if fields.get(name) == default:
            del fields[name]


def _default_of(field: dataclasses.Field[Any]) -> Any:
  return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
