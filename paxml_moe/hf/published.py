"""A published model: its config as knobs, and its tensors by the names of a text model."""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError
from paxml_moe.hf import formats, mapping, transfer
from paxml_moe.hf.folder import CONFIG, GENERATION_CONFIG, ModelFolder
from paxml_moe.hf.settings import Settings
from paxml_moe.hf.tensor_files import TensorReader
from paxml_moe.model import loading
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.forward import Weights
from paxml_moe.model.names import Shape
from paxml_moe.templates import added_field

_log = logging.getLogger('paxml_moe.hf')

# Fields that any config may have, which say how to store, run or sample a model.
_BOOKKEEPING = re.compile(
  r'_.*|.*_version|.*_token_ids?|(torch_)?dtype|model_type|architectures|auto_map|name_or_path'
  r'|(attn|experts|cache)_implementation|use_cache|return_dict.*|output_(attentions|hidden_states)'
  r'|id2label|label2id|num_labels|problem_type|chunk_size_feed_forward|tokenizer_class'
  r'|task_specific_params|transformers\.js_config|(max|min)_length|temperature|top_[kp]|typical_p'
  r'|do_sample|num_(beams|beam_groups|return_sequences)|.*_penalty|tie_encoder_decoder|unsloth_.*'
)
_HEAD, _EMBEDDING = 'lm_head.weight', 'model.embed_tokens.weight'


class ModelConfig:
  """A config.json's text model.

  Attributes:
    format: Its family's.
    settings: Its fields, less the ignored ones.
    knobs: What they set.
    nested: Whether it lay inside a multimodal config.
    block_shape: Of the fp8 tensors' scales.
  """

  def __init__(self, content: Mapping[str, Any], ignored: Collection[str] = ()) -> None:
    self.format = formats.for_model_type(content.get('model_type'))
    self.nested = content['model_type'] != self.format.model_type
    text = self._text_config(content) if self.nested else content
    if unknown := set(ignored) - text.keys():
      raise UserError(f'HF_IGNORED_FIELDS names {min(unknown)}, but there is no such field.')
    given = {name: value for name, value in text.items() if name not in ignored}
    for alias, name in self.format.aliases.items():
      if alias in given:
        given[name] = given.pop(alias)
    self.settings = Settings(given, self.format.defaults)
    self.block_shape = _block_shape(self.settings.get('quantization_config', dict | None))
    self.settings.require('is_causal', True)
    self.settings.require('is_encoder_decoder', False)
    self.knobs = self.format.read(self.settings)
    self._check_nothing_is_left()

  @property
  def inert_fields(self) -> dict[str, Any]:
    return {name: value for name, value in self.settings.given.items() if name in self.format.inert}

  @property
  def token_ids(self) -> dict[str, Any]:
    return {name: ids for name, ids in self.settings.given.items() if name.endswith('_token_id')}

  def _text_config(self, outer: Mapping[str, Any]) -> dict[str, Any]:
    text = Settings(outer, {}).get('text_config', dict | None) or {}
    if text.get('model_type', self.format.model_type) != self.format.model_type:
      raise UserError(f'text_config has the unknown model_type {text["model_type"]!r}.')
    outer_fields = ['quantization_config', 'eos_token_id']
    outer_fields += ['tie_word_embeddings'] if self.format.ties_outside else []
    return text | {name: outer[name] for name in outer_fields if outer.get(name) is not None}

  def _check_nothing_is_left(self) -> None:
    for name, value in self.settings.unread.items():
      if name in self.format.inert or _BOOKKEEPING.fullmatch(name):
        continue
      if value:
        raise UserError(
          f'{name}={value!r} is not implemented for {self.format.model_type}. If it makes no '
          f'difference, set HF_IGNORED_FIELDS=[{name}].'
        )
      if value is not None:
        _log.info(
          '%s has no setting %s, which this config turns off.', self.format.model_type, name
        )


class PublishedModel:
  """What HF_MODEL names. Weights are not touched, or downloaded, until they are asked for."""

  def __init__(self, name: str, ignored_fields: Collection[str] = ()) -> None:
    self.folder = ModelFolder(name)
    if (content := self.folder.read_json(CONFIG)) is None:
      raise UserError(f'HF_MODEL {name} has no {CONFIG}.')
    try:
      self.config = ModelConfig(content, ignored_fields)
    except UserError as error:
      raise UserError(f'In the config of {name}: {error}') from None

  @property
  def has_tokenizer(self) -> bool:
    return any(map(self.folder.find, ('tokenizer.json', 'tokenizer.model', 'spiece.model')))

  @functools.cached_property
  def generation_config(self) -> dict[str, Any]:
    return self.folder.read_json(GENERATION_CONFIG) or {}

  @property
  def stop_tokens(self) -> list[int] | None:
    either = Settings(
      self.generation_config, {'eos_token_id': self.config.settings.get('eos_token_id')}
    )
    ids = either.get('eos_token_id', int | list[int] | None)
    ids = [ids] if isinstance(ids, int) else ids or []
    return [token for token in ids if 0 <= token < self.config.knobs['VOCAB_SIZE']] or None

  @functools.cached_property
  def reader(self) -> TensorReader:
    return TensorReader(self.folder, self.config.block_shape)

  @functools.cached_property
  def stored_names(self) -> dict[str, str]:
    """The stored name of each of the text model's tensors, by its name in a text-only folder."""
    names: dict[str, str] = {}
    for stored in self.reader.names:
      name = re.sub(r'^(model\.)?language_model\.', r'\1', stored)
      if self._skipped_as(name) is None and 0 not in self.reader.shape(stored):
        if name in names:
          raise UserError(f'{self.folder.name} has both the tensors {stored} and {names[name]}.')
        names[name] = stored
    return names

  def read(self, name: str) -> np.ndarray:
    return self.reader.read(self.stored_names[name])

  @property
  def skipped_parts(self) -> list[str]:
    """What it has beside the text model."""
    return sorted({self._skipped_as(name) or '' for name in self.reader.names} - {''})

  @functools.cached_property
  def _skipped(self) -> Mapping[str, str]:
    return self.config.format.skipped(self.config.settings)

  def _skipped_as(self, name: str) -> str | None:
    return next((what for names, what in self._skipped.items() if re.match(names, name)), None)


class _Tensors:
  """A `loading.Source`. A tensor that holds no weight goes by its own name, less `model.`."""

  def __init__(self, model: PublishedModel, blueprint: Blueprint) -> None:
    self._model, self.where, stored = model, model.folder.name, model.stored_names
    placements = mapping.place(model.config.format.tensors(), blueprint, stored, partial=True)
    self._tensor_of: dict[str, str] = {}
    for placement in reversed(placements):
      if placement.name not in stored:
        self._tensor_of |= dict.fromkeys(placement.rule.weights, placement.name)
    self._placements = [
      one for one in placements if not self._tensor_of.keys() & {*one.rule.weights}
    ]
    shapes: dict[str, Shape] = {}
    for placement in self._placements:
      self._check(placement)
      specs = (part.spec for part in placement.parts)
      shapes |= {name: spec.shape for name, spec in zip(placement.rule.weights, specs, strict=True)}
    left_over = {name.removeprefix('model.'): stored[name] for name in self._left_over()}
    self._tensor_of |= left_over
    self.shapes: Mapping[str, Shape] = dict.fromkeys(left_over, (-1,)) | shapes

  def describe(self, name: str) -> str:
    return (
      f'the tensor {self._tensor_of[name]}' if name in self._tensor_of else f'the weight {name}'
    )

  def read(self, targets: Mapping[str, loading.Target], names: Collection[str]) -> Weights:
    shardings = {path: target.array.sharding for path, target in targets.items()}
    return transfer.scatter(self._placements, self._model.read, shardings)

  def _check(self, placement: mapping.Placement) -> None:
    reader, stored, where = self._model.reader, self._model.stored_names[placement.name], self.where
    if (shape := reader.shape(stored)) != placement.shape:
      raise UserError(
        f'The tensor {stored} of {where} has shape {list(shape)}, but the model needs '
        f'{list(placement.shape)}.'
      )
    dtype, needed = reader.dtype(stored), np.dtype(placement.parts[0].spec.dtype)
    if (dtype.kind == 'i') != (needed.kind == 'i'):
      raise UserError(f'The tensor {stored} of {where} is {dtype}, but the model needs {needed}.')

  def _left_over(self) -> list[str]:
    used = {placement.name for placement in self._placements}
    extra = self._model.stored_names.keys() - used
    if _HEAD in extra and _EMBEDDING in used:
      if not np.array_equal(self._model.read(_HEAD), self._model.read(_EMBEDDING)):
        raise UserError(
          f'The model ties its head, but the tensor {_HEAD} of {self.where} differs from '
          f'{_EMBEDDING}. Set TIE_EMBEDDINGS=False.'
        )
      extra.remove(_HEAD)
    return sorted(extra)


@dataclasses.dataclass(frozen=True)
class PublishedWeights:
  """A `WeightSource`: the tensors of a hub name or folder. See `CheckpointWeights` too."""

  model: str
  ignored_fields: Sequence[str] = ()
  allow_missing: list[str] = added_field(default_factory=list)
  allow_unused: list[str] = added_field(default_factory=list)
  seed: int = added_field(default=0)

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    model = PublishedModel(self.model, self.ignored_fields)
    for what in model.skipped_parts:
      _log.warning('Skipping %s of %s.', what, model.folder.name)
    allowed = (self.allow_missing, self.allow_unused)
    return loading.load_weights(
      _Tensors(model, blueprint), blueprint, shardings, *allowed, self.seed
    )


def _block_shape(quantization: Mapping[str, Any] | None) -> list[int] | None:
  settings = Settings(quantization or {}, {'quant_method': 'unnamed' if quantization else None})
  try:
    settings.require('quant_method', 'fp8')
    settings.require('activation_scheme', 'dynamic')
    shape = settings.get('weight_block_size', list[int] | None)
    if shape is not None and (len(shape) != 2 or min(shape) < 1):
      raise UserError(f'weight_block_size must be two sizes, not {shape}.')
  except UserError as error:
    raise UserError(f'quantization_config: {error}') from None
  return shape
