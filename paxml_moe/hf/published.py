"""Imports a Hugging Face model: converts its config to knobs, and loads its tensors as weights."""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf import formats, mapping, nearest, published_formats, scattering
from paxml_moe.hf.folder import CONFIG, GENERATION_CONFIG, ModelFolder
from paxml_moe.hf.mapping import EMBEDDING, HEAD
from paxml_moe.hf.prediction_layout import depth_of
from paxml_moe.hf.quantized import Quantization
from paxml_moe.hf.settings import Settings
from paxml_moe.hf.tensor_files import Tensor, listed_files, peek_at_tensors, read_tensors
from paxml_moe.kernels.block_formats import BlockFormat
from paxml_moe.model import loading
from paxml_moe.model.assembling import Assembler
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import DrawnWeights
from paxml_moe.model.model import Weights
from paxml_moe.model.weight_names import Shape

_log = logging.getLogger('paxml_moe.hf')

# Fields that any config may have. None of them changes the logits.
METADATA = re.compile(
  # The model's identity, and the software that saved it.
  r'_.*|.*_version|(torch_)?dtype|model_(type|name)|architectures|auto_map|name_or_path|is_decoder'
  r'|.*_token_ids?|tokenizer_class|tie_encoder_decoder|transformers\.js_config|unsloth_.*'
  # Options for how transformers runs and shards the model.
  r'|(attn|experts|cache)_implementation|use_(cache|kernels|bfloat16|flash_att\w+)|torchscript'
  r'|base_model_\w+_plan|distributed_config|gradient_checkpointing|chunk_size_feed_forward'
  r'|return_dict.*|output_(attentions|hidden_states|scores)|num_logits_to_keep'
  r'|keys_to_ignore_at_inference|ignore_keys_at_rope_validation'
  # Heads and losses for other tasks, such as classification.
  r'|id2label|label2id|num_labels|problem_type|task_specific_params|finetuning_task|tf_legacy_loss'
  # Sampling options, which newer models keep in generation_config.json.
  r'|(max|min)_(length|new_tokens)|temperature|(top|min|typical)_[kp]|do_sample|.*_penalty|prefix'
  r'|num_(beams|beam_groups|return_sequences)|early_stopping|(encoder_)?no_repeat_ngram_size'
  r'|bad_words_ids|(begin_)?suppress_tokens|remove_invalid_values|\w+_cutoff'
  r'|(\w+_)?assistant_\w+|target_lookbehind'
)
_TOKENIZER_FIELDS = re.compile(r'.*_token_ids?|tokenizer_class|bad_words_ids|.*suppress_tokens')
_MODELOPT_CONFIG = 'hf_quant_config.json'  # Older ModelOpt leaves config.json as it was.
_DECODER = {'is_causal': True, 'is_encoder_decoder': False}
# Maps a regex over the names of tensors that are never loaded to a description for the log.
SKIPPED = {
  r'(model\.)?(visual|vision_\w+|embed_vision|m(ulti_modal|m)_projector)\.': 'the vision tower',
  r'(model\.)?(audio_tower|embed_audio)\.': 'the audio tower',
  r'.*rotary_emb\.inv_freq$': 'stored RoPE frequencies',
}


class ModelConfig:
  """A parsed config.json. Of a multimodal config, only the text model is read.

  Attributes:
    format: The format of the model's family.
    settings: The config's fields, without the ignored ones.
    aliases: Maps each alternative field name that the config uses to its name in `settings`.
    knobs: The knob values that the fields translate to.
    nested: Whether the text model's config was nested in a multimodal one.
    quantization: How the model's tensors are quantized.
    prediction_fields: The fields that describe its multi-token-prediction layers.
  """

  def __init__(self, content: Mapping[str, Any], ignored: Collection[str] = ()) -> None:
    try:
      self.format = formats.for_model_type(content.get('model_type'))
    except UserError:
      raise UserError(nearest.refusal(content, METADATA)) from None
    self.nested = content['model_type'] != self.format.model_type
    text = self._text_config(content) if self.nested else content
    if unknown := set(ignored) - text.keys():
      raise UserError(f'HF_IGNORED_FIELDS names {min(unknown)}, but there is no such field.')
    given = {name: value for name, value in text.items() if name not in ignored}
    self.aliases = {alias: name for alias, name in self.format.aliases.items() if alias in given}
    for alias, name in self.aliases.items():
      given[name] = given.pop(alias)
    self.settings = Settings(given, self.format.defaults)
    quantization = self.settings.get('quantization_config', dict | None)
    self.quantization = Quantization(quantization, {**content, **given})
    for name, value in (_DECODER | self.format.fixed).items():
      self.settings.require(name, value)
    described = self.format.prediction.fields
    self.prediction_fields = {name: self.settings.get(name) for name in described if name in given}
    self.knobs = self.format.read(self.settings)
    self._check_nothing_is_left()

  @property
  def tokenizer_fields(self) -> dict[str, Any]:
    """The fields, such as token ids, that are valid only with the model's own tokenizer."""
    given = self.settings.given
    return {name: given[name] for name in given if _TOKENIZER_FIELDS.fullmatch(name)}

  def _text_config(self, outer: Mapping[str, Any]) -> dict[str, Any]:
    text = Settings(outer, {}).get('text_config', dict | None) or {}
    if text.get('model_type') not in (None, self.format.model_type, self.format.known_as):
      raise UserError(f'text_config has the unknown model_type {text["model_type"]!r}.')
    keeps_eos = self.format.hashes_eos and text.get('eos_token_id') is not None
    outer_fields = ['quantization_config'] + ([] if keeps_eos else ['eos_token_id'])
    outer_fields += ['tie_word_embeddings'] if self.format.ties_outside else []
    return text | {name: outer[name] for name in outer_fields if outer.get(name) is not None}

  def _check_nothing_is_left(self) -> None:
    for name, value in self.settings.unread.items():
      if name in self.format.inert or METADATA.fullmatch(name):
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
  """The model that HF_MODEL names. Its weights are downloaded and read only when first needed."""

  def __init__(self, name: str, ignored_fields: Collection[str] = ()) -> None:
    self.folder = ModelFolder(name)
    if (content := self.folder.read_json(CONFIG)) is None:
      raise UserError(f'HF_MODEL {name} has no {CONFIG}.')
    with prefixed(f'In the config of {name}:'):
      self.config = ModelConfig(content, ignored_fields)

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
  def tensors(self) -> dict[str, Tensor]:
    return self.tensors_in(())

  def tensors_in(self, files: Collection[str]) -> dict[str, Tensor]:
    """The dequantized tensors in these files, or in all if none is given, by our names for them."""
    return self._dequantized(read_tensors(self.folder, files))

  @functools.cached_property
  def quantization(self) -> Quantization:
    """As config.json describes it, or else ModelOpt's own file, for which it may ask the hub."""
    if self.config.quantization.method:
      return self.config.quantization
    with prefixed(f'In the {_MODELOPT_CONFIG} of {self.folder.name}:'):
      return Quantization(self.folder.read_json(_MODELOPT_CONFIG))

  def stored_formats(self, blueprint: Blueprint) -> dict[str, BlockFormat]:
    """The format that each quantized weight is stored in, by path. No weights are downloaded.

    A folder's headers say so exactly. Without them it is a guess, which loading checks.
    """
    tensors = self._dequantized(peek_at_tensors(self.folder))
    index = {*self.our_names(listed_files(self.folder)).values()}

    def format_of(placement: mapping.TensorLayout) -> BlockFormat | None:
      if tensor := tensors.get(placement.name):
        return published_formats.stored_format(placement, tensor)
      stored_as = self.config.format.stored_name(placement.name)
      return published_formats.likely_format(placement, stored_as, self.quantization, index)

    present = tensors.keys() or {re.sub('_(packed|blocks)$', '', name) for name in index}
    placements = mapping.place(self.config.format.tensors(), blueprint, present, partial=True)
    return published_formats.by_path(placements, format_of)

  def _dequantized(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    has_scales = any(name.endswith('.weight_scale') for name in stored)
    stored = (self.quantization if has_scales else self.config.quantization).dequantized(stored)
    stored = self.config.format.stored.from_files(stored)
    tensors: dict[str, Tensor] = {}
    for theirs, ours in self.our_names(stored).items():
      if (other := tensors.setdefault(ours, stored[theirs]).stored_as) != theirs:
        raise UserError(f'{self.folder.name} has both the tensors {theirs} and {other}.')
    if self.config.knobs.get('TIE_EMBEDDINGS') and HEAD in tensors and EMBEDDING not in tensors:
      tensors[EMBEDDING] = tensors.pop(HEAD)
    return tensors

  def our_names(self, stored: Iterable[str]) -> dict[str, str]:
    """Maps stored names to ours, which lack `language_model.` and number MTP layers from +0."""
    layout, layers = self.config.format.prediction, self.config.knobs['NUM_LAYERS']
    count = self.config.settings.get(layout.fields[0], int | None) if layout.fields else 0
    in_text_model = {name: re.sub(r'^(model\.)?language_model\.', r'\1', name) for name in stored}
    return {
      name: layout.our_name(self.config.format.rule_name(inner), layers, count or 0)
      for name, inner in in_text_model.items()
    }


def is_copy(tensors: Mapping[str, Tensor], name: str, table: str) -> bool:
  """Whether a tensor equals `table`, the embedding or the head. An absent head is the embedding."""
  original = tensors.get(table) or tensors.get(EMBEDDING)
  return original is None or np.array_equal(tensors[name].fetch(), original.fetch())


class _Tensors:
  """Presents a published model's tensors under our weights' names, as a `loading.NamedArrays`.

  A tensor that matches no weight keeps its own name, without the prefix `model.`.
  """

  def __init__(self, model: PublishedModel, depths: int, blueprint: Blueprint) -> None:
    self._tensors = tensors = _tensors_to_load(model, depths)
    is_untied = model.config.knobs.get('TIE_EMBEDDINGS') and 'head.table' in blueprint.weights
    if is_untied and EMBEDDING in tensors:  # TIE_EMBEDDINGS=False starts the head as a copy.
      tensors.setdefault(HEAD, tensors[EMBEDDING])
    self.where = model.folder.name
    placements = mapping.place(model.config.format.tensors(), blueprint, tensors, partial=True)
    absent = [item for item in reversed(placements) if item.name not in tensors]
    self.labels = {name: f'the tensor {item.name}' for item in absent for name in item.rule.weights}
    self._placements = [item for item in placements if not self.labels.keys() & item.rule.weights]
    shapes: dict[str, Shape] = {}
    for placement in self._placements:
      self._check(placement)
      specs = (part.spec for part in placement.parts)
      shapes |= {name: spec.shape for name, spec in zip(placement.rule.weights, specs, strict=True)}
    left_over = {name.removeprefix('model.'): tensors[name] for name in self._left_over()}
    self.labels |= {name: f'the tensor {tensor.stored_as}' for name, tensor in left_over.items()}
    self.shapes: dict[str, Shape] = dict.fromkeys(left_over, (-1,)) | shapes

  def fill(self, assemblers: Mapping[str, Assembler], names: Collection[str]) -> None:
    published_formats.check(self._placements, self._tensors, self.where)
    scattering.scatter(self._placements, self._tensors, assemblers)

  def _check(self, placement: mapping.TensorLayout) -> None:
    tensor, dtype = self._tensors[placement.name], np.dtype(placement.parts[0].spec.dtype)
    with prefixed(f'The tensor {tensor.stored_as} of {self.where}'):
      if tensor.shape != (shape := placement.shape):
        raise UserError(f'has shape {list(tensor.shape)}, but the model needs {list(shape)}.')
      if (tensor.dtype.kind in 'iu') != (dtype.kind in 'iu'):
        raise UserError(f'is {tensor.dtype}, but the model needs {dtype}.')

  def _left_over(self) -> list[str]:
    used = {placement.name for placement in self._placements}
    if HEAD in self._tensors and HEAD not in used and EMBEDDING in used:
      if not is_copy(self._tensors, HEAD, EMBEDDING):
        raise UserError(
          f'The model ties its head, but the tensor {HEAD} of {self.where} differs from '
          f'{EMBEDDING}. Set TIE_EMBEDDINGS=False.'
        )
      used.add(HEAD)
    return sorted(self._tensors.keys() - used)


@dataclasses.dataclass(frozen=True)
class PublishedWeights:
  """A `WeightSource` that loads a Hugging Face model, from the hub or from a folder."""

  model: str
  ignored_fields: Sequence[str] = ()
  _: dataclasses.KW_ONLY
  allow_missing: list[str] = dataclasses.field(default_factory=list)
  allow_unused: list[str] = dataclasses.field(default_factory=list)
  seed: int = 0

  def __str__(self) -> str:
    return f'the published model {self.model}'

  def stored_formats(self, blueprint: Blueprint) -> dict[str, BlockFormat]:
    return PublishedModel(self.model, self.ignored_fields).stored_formats(blueprint)

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    model = PublishedModel(self.model, self.ignored_fields)
    if any(tensor.coding for tensor in model.tensors.values()) and model.quantization.unapplied:
      _log.warning(
        "%s was published to run with quantized %s. Only its weights' quantization is applied, so "
        "results differ a little from an inference engine's.",
        self.model,
        ' and '.join(sorted(model.quantization.unapplied)),
      )
    layout = model.config.format.prediction
    depths = min(layout.depths_in(model.tensors), layout.most, len(blueprint.mtp_prefixes))
    if absent := blueprint.mtp_prefixes[depths:]:
      _log.warning(
        'The multi-token-prediction layers from depth %d on start at random: %s has none to load.',
        depths + 1,
        self.model,
      )
    loaded = blueprint.without(absent)
    source = _Tensors(model, depths, loaded)
    allowed = (self.allow_missing, self.allow_unused)
    weights = loading.load_weights(source, loaded, shardings, *allowed, self.seed)
    weights |= DrawnWeights(self.seed).load(blueprint.without(weights), shardings)
    return {path: weights[path] for path in blueprint.weights}


@dataclasses.dataclass(frozen=True)
class PublishedFormats:
  """A `WeightSource` of random weights, with a model's formats for FROZEN_DTYPE=published."""

  model: str
  ignored_fields: Sequence[str] = ()
  seed: int = 0
  source: ClassVar[None] = None  # As for any wrapper with no source, nothing is pretrained.

  def __str__(self) -> str:
    return f'random, in the formats of {self.model}'

  def stored_formats(self, blueprint: Blueprint) -> dict[str, BlockFormat]:
    return PublishedModel(self.model, self.ignored_fields).stored_formats(blueprint)

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    return DrawnWeights(self.seed).load(blueprint, shardings)


def _tensors_to_load(model: PublishedModel, depths: int) -> dict[str, Tensor]:
  """The tensors of the text model and of its first `depths` MTP layers. Logs what is left out."""
  layout, tensors, skipped = model.config.format.prediction, {}, set()
  for name, tensor in model.tensors.items():
    if depth_of(name) not in (None, *range(depths)):
      kept = ', which an export keeps' if layout.fields else ''
      skipped.add(f'the multi-token-prediction layers from depth {depths + 1} on{kept}')
    elif kinds := [what for pattern, what in SKIPPED.items() if re.match(pattern, name)]:
      skipped.add(kinds[0])
    elif tensor.size:
      tensors[name] = tensor
  for what in sorted(skipped):
    _log.warning('Not loading some tensors of %s: %s.', model.folder.name, what)
  for depth in range(depths):
    for name, table in layout.copies_at(depth).items():
      if (copy := tensors.pop(name, None)) and not is_copy(model.tensors, name, table):
        _log.warning(
          '%s differs from %s. The prediction layer will use the latter.', copy.stored_as, table
        )
  return tensors
