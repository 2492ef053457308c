"""Reads a PEFT folder: its config, and its tensors sorted by what they do to the model."""

import collections
import functools
import math
import re
from typing import NamedTuple

import numpy as np

from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf.folder import ModelFolder
from paxml_moe.hf.peft.factors import Factors
from paxml_moe.hf.peft.names import DOWN, GATE_UP, PREFIX, module_of
from paxml_moe.hf.published import SKIPPED
from paxml_moe.hf.settings import Settings
from paxml_moe.hf.tensor_files import map_file
from paxml_moe.storage import Path, hub

CONFIG, TENSORS = 'adapter_config.json', 'adapter_model.safetensors'
TOKEN_ROWS = 'token_adapter.trainable_tokens_delta'  # Despite its name, it holds the rows' values.
# Config fields that can be ignored: they select modules, or describe how the adapter was trained.
_INERT = re.compile(
  r'.*_(path|mapping)|(target|exclude)_.*|layers_.*|revision|task_type|fan_in_fan_out'
  r'|inference_mode|lora_dropout|megatron_core|qalora_group_size|modules_(to_save|to_tie)|.*_version'
  r'|(astra|corda|eva|loftq|lora_ga|megatron|runtime|velora)_config'
)
_FACTOR = re.compile(r'(.*)\.lora_(?:([AB])\.weight|embedding_([AB]))')


def is_adapter(name: str) -> bool:
  """Whether `name` is a PEFT folder or a hub name, as opposed to a job folder."""
  path = Path.of(name)
  return (path / CONFIG).is_file() or (not path.exists() and bool(hub.NAME.fullmatch(name)))


class Pair(NamedTuple):
  """The factors of one tensor as they are stored, and the name that the config knows it by."""

  factors: Factors
  module: str


class Content(NamedTuple):
  """An adapter's tensors, each under the name of the text model's tensor that it changes.

  Attributes:
    pairs: LoRA factors.
    whole: Values that replace a tensor, as those of `modules_to_save` do.
    rows: Token ids [n], and the values [n, D] that replace those rows of a table.
    skipped: The parts of a multimodal model that it adapts too, such as 'the vision tower'.
  """

  pairs: dict[str, Pair]
  whole: dict[str, np.ndarray]
  rows: dict[str, tuple[list[int], np.ndarray]]
  skipped: set[str]


class AdapterFolder:
  """A PEFT folder. Raises if its config uses a LoRA variant that is not implemented.

  Attributes:
    rank: The config's `r`. A tensor's own rank comes from its shape.
    version: The release of PEFT that wrote it, such as (0, 18, 1), or () if it does not say.
    ties_tables: Whether a change to a tied embedding applies to the head too.
  """

  def __init__(self, name: str) -> None:
    self.name, self._folder = name, ModelFolder(name, 'LORA_FROM')
    if (content := self._folder.read_json(CONFIG)) is None:
      raise UserError(f'LORA_FROM {name} has no {CONFIG}.')
    config = Settings(content, {'r': 8, 'lora_alpha': 8})
    self._parameters = config.given.get('target_parameters') or ()
    with prefixed(f'In the {CONFIG} of {name}:'):
      config.require('peft_type', 'LORA')
      config.require('bias', 'none')
      # Other initializations, such as PiSSA, also modify the base weights.
      config.require('init_lora_weights', True, False, 'gaussian', 'eva', 'orthogonal')
      self.rank, self._alpha = config.size('r'), config.get('lora_alpha', float)
      self._alphas = config.get('alpha_pattern', dict[str, float] | None) or {}
      self._is_stabilized = config.get('use_rslora', bool | None)
      config.get('rank_pattern')  # Accepted but unused: ranks come from the tensors' shapes.
      numbers = re.findall(r'\d+', config.get('peft_version', str | None) or '')
      self.version = tuple(map(int, numbers[:3]))
      self.ties_tables = bool(config.get('ensure_weight_tying', bool | None))
      ids = config.get('trainable_token_indices', list[int] | dict[str, list[int]] | None) or {}
      self._token_ids: dict[str, list[int]] = ids if isinstance(ids, dict) else {'': ids}
      for field, value in config.unread.items():
        if value and not _INERT.fullmatch(field):
          raise UserError(f'{field}={value!r} is not implemented.')

  @property
  def tokens(self) -> set[int]:
    """The ids of the tokens whose rows it trained."""
    return {token for ids in self._token_ids.values() for token in ids}

  @property
  def has_tokenizer(self) -> bool:
    return self._folder.find('tokenizer.json') is not None

  def scale(self, module: str, rank: int) -> float:
    own = (alpha for key, alpha in self._alphas.items() if re.fullmatch(rf'(.*\.)?({key})', module))
    return next(own, self._alpha) / (math.sqrt(rank) if self._is_stabilized else rank)

  @functools.cached_property
  def content(self) -> Content:
    """Each process reads the file for itself, since the model's config already depends on it."""
    if (path := self._folder.find(TENSORS)) is None:
      raise UserError(f'{self.name} lacks {TENSORS}. Pickled .bin files are never read.')
    found = Content({}, {}, {}, set())
    halves: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for stored, array in map_file(path).items():
      name = stored.removeprefix(PREFIX)
      if kinds := [what for pattern, what in SKIPPED.items() if re.match(pattern, name)]:
        found.skipped.add(kinds[0])
      elif match := _FACTOR.fullmatch(name):
        halves[match[1]][(match[2] or match[3]).lower()] = array
      elif name.endswith(TOKEN_ROWS):
        module = name.removesuffix(f'.{TOKEN_ROWS}')
        found.rows[_in_text_model(f'{module}.weight')] = self._ids_of(module, array), array
      else:
        found.whole[_in_text_model(re.sub(r'\.(token_adapter|base_layer)\b', '', name))] = array
    for module, pair in halves.items():
      shapes = [pair[letter].shape for letter in 'ab' if letter in pair]
      if [*map(len, shapes)] != [2, 2] or not 0 < shapes[0][0] == shapes[1][1]:
        raise UserError(f'{self.name} lacks a matching lora_A and lora_B for {module}.')
      name = self._tensor_of(module, has_inner=f'{module}.base_layer' in halves)
      found.pairs[_in_text_model(name)] = Pair(Factors(**pair), self._key_of(name))
    return found

  def _key_of(self, tensor: str) -> str:
    """The name that `alpha_pattern` is matched with: a parameter's, or else its module's."""
    is_parameter = any(f'.{tensor}'.endswith(f'.{name}') for name in self._parameters)
    return tensor if is_parameter else module_of(tensor)

  def _ids_of(self, module: str, rows: np.ndarray) -> list[int]:
    ids = next((ids for key, ids in self._token_ids.items() if module.endswith(key)), [])
    if len(ids) != len(rows):
      raise UserError(
        f'{self.name} has {len(rows)} trained rows of {module}, and {len(ids)} ids for them in '
        'trainable_token_indices.'
      )
    return ids

  def _tensor_of(self, module: str, has_inner: bool) -> str:
    """PEFT names a fused expert tensor's factors only by the depth at which it wraps them."""
    if module.endswith('.experts.base_layer'):
      return f'{module.removesuffix("base_layer")}{GATE_UP}'
    if not module.endswith('.experts'):
      return f'{module}.weight'
    is_first = not has_inner and any(GATE_UP in name for name in self._parameters)
    return f'{module}.{GATE_UP if is_first else DOWN}'


def _in_text_model(name: str) -> str:
  return re.sub(r'^(model\.)?language_model\.', r'\1', name)
