"""The Hugging Face formats of GLM-4.7-Flash and GLM-5. Their tensors are named as DeepSeek's."""

import logging
from collections.abc import Sequence
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.families.glm_latent import Glm4MoeLite, GlmMoeDsa
from paxml_moe.experiments.huggingface.formats import deepseek
from paxml_moe.experiments.huggingface.transformer import MoeFormat, translated_kinds
from paxml_moe.hf import formats
from paxml_moe.hf.settings import Settings

_log = logging.getLogger('paxml_moe.hf')

# DeepSeek's formats have their own sizes among their defaults, so these start from `MoeFormat`'s.
_DEFAULTS = MoeFormat.defaults | {
  'attention_bias': False,
  'max_position_embeddings': 202_752,
  'rms_norm_eps': 1e-5,
  'eos_token_id': 1,
  'rope_interleave': True,
  'num_nextn_predict_layers': 1,
}
_KINDS = {'full': 'full', 'shared': 'shared'}
_LETTERS = {'F': 'full', 'S': 'shared'}
_PERIOD, _OFFSET = 'index_topk_freq', 'index_skip_topk_offset'


@formats.register
class Glm4MoeLiteFormat(deepseek.DeepSeekV3Format):
  model_type = 'glm4_moe_lite'
  architecture = 'Glm4MoeLiteForCausalLM'
  family = Glm4MoeLite
  defaults = _DEFAULTS | {'num_key_value_heads': 20}

  def read(self, config: Settings) -> dict[str, Any]:
    values = super().read(config)
    listed = deepseek.read_mlp_types(config) or {'FIRST_DENSE_LAYERS': 1}
    dense, given = listed['FIRST_DENSE_LAYERS'], config.given.get('first_k_dense_replace')
    if given is not None and min(given, values['NUM_LAYERS']) != dense:
      _log.warning(
        'first_k_dense_replace=%d has no effect on %s, as in transformers: FIRST_DENSE_LAYERS is '
        '%d. Set that knob, or mlp_layer_types.',
        *(given, self.model_type, dense),
      )
    return values | listed

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | deepseek.write_mlp_types(experiment)


@formats.register
class GlmMoeDsaFormat(deepseek.DeepSeekV32Format):
  model_type = 'glm_moe_dsa'
  architecture = 'GlmMoeDsaForCausalLM'
  family = GlmMoeDsa
  defaults = _DEFAULTS | {'num_key_value_heads': 64}
  # transformers replaces `head_dim` with `qk_rope_head_dim`. The other field lets a serving engine
  # reuse one selection for all its draft tokens.
  inert = deepseek.DeepSeekV32Format.inert | {'head_dim', 'index_share_for_mtp_iteration'}
  # transformers reads neither. vLLM rotates the indexer in halves unless the first is written.
  fixed = deepseek.DeepSeekV32Format.fixed | {
    'indexer_rope_interleave': True,
    'moe_router_dtype': 'float32',
  }

  def read(self, config: Settings) -> dict[str, Any]:
    values, kinds = super().read(config), _read_indexer_kinds(config)
    first = kinds.index('shared') - 1 if 'shared' in kinds else 0
    # The pattern starts where it is shortest, so that it also suits another NUM_LAYERS.
    first = min((0, first), key=lambda start: len(patterns.period_of(kinds[start:])))
    pattern = patterns.period_of(kinds[first:])
    return values | {'FIRST_INDEXER_LAYERS': first, 'INDEXER_PATTERN': pattern}

  def write(self, experiment: Any) -> dict[str, Any]:
    kinds = experiment.indexer_kinds()
    return super().write(experiment) | {'indexer_types': kinds, **_schedule_fields(kinds)}


def _read_indexer_kinds(config: Settings) -> list[str]:
  """Each layer's kind, from the first of three spellings that the config has."""
  layers, spellings = config.size('num_hidden_layers'), {}
  for field, spelled_as in (('indexer_types', list), ('index_topk_pattern', str | list)):
    if (given := config.get(field, spelled_as | None)) is not None:
      names = _LETTERS if isinstance(given, str) else _KINDS
      spellings[field] = translated_kinds(field, given, layers, names, cut=True)
  period, offset = config.get(_PERIOD, int | None), config.get(_OFFSET, int | None)
  if period is not None or not spellings:
    schedule = _scheduled(layers, max(period or 1, 1), 2 if offset is None else offset)
    spellings[f'{_PERIOD} with {_OFFSET}'] = schedule
  (field, kinds), *others = spellings.items()
  for other in (name for name, theirs in others if theirs != kinds):
    _log.warning('%s has no effect, as in transformers: %s differs, and wins.', other, field)
  if kinds[0] == 'shared':
    raise UserError(f'By {field} the first layer is shared, but there is no earlier indexer.')
  return kinds


def _scheduled(layers: int, period: int, offset: int) -> list[str]:
  """The first `offset` layers are full, and then every `period`th one."""
  distances = (max(layer + 1 - offset, 0) for layer in range(layers))
  return ['shared' if distance % period else 'full' for distance in distances]


def _schedule_fields(kinds: Sequence[str]) -> dict[str, Any]:
  """The same kinds in the spellings that serving engines read: a period if one fits, or letters."""
  offset = kinds.index('shared') if 'shared' in kinds else 1
  period = [*kinds[offset:], 'full'].index('full') + 1
  if _scheduled(len(kinds), period, offset) == kinds:
    return {'index_topk_pattern': None, _PERIOD: period, _OFFSET: offset}
  return {'index_topk_pattern': ''.join(kind[0].upper() for kind in kinds)}
