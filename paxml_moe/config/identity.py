"""Which settings make a model the model that it is."""

import re
from typing import Any

from paxml_moe.config import tree

# Fields that say how a model is run, started or steered, and not what it computes from its weights.
_RUN_SETTING = re.compile(
  r'(^|\.)(scan|checkpoint_policy|fprop_dtype|dispatch_tpl|block_size|max_logits|init_std|\w+_init'
  r'|bias_update_rate|\w*loss_weight|mixer_tpl\.chunk_size)(\.|$)'
)


def model_identity(model: Any) -> dict[str, str]:
  """The settings of a model's config that weights are only meaningful under, as text by path."""
  flat = tree.flatten(model, 'task.model')
  return {path: text for path, text in flat.items() if not _RUN_SETTING.search(path)}
