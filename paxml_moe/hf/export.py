"""Writes a job's model as a folder that transformers loads."""

import functools
import json
import logging
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from paxml_moe.config.job import Job
from paxml_moe.data import tokenizers
from paxml_moe.data.inputs import PackedInput
from paxml_moe.errors import UserError
from paxml_moe.hf import mapping, peft, tensor_files, transfer
from paxml_moe.hf.carried import CarriedLayers
from paxml_moe.hf.export_config import ExportConfig
from paxml_moe.hf.export_folder import ExportFolder
from paxml_moe.hf.folder import CONFIG, GENERATION_CONFIG
from paxml_moe.hf.prediction_layout import depth_of, published_name
from paxml_moe.hf.published import PublishedModel, PublishedWeights
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.hf.tokenizer_files import tokenizer_files
from paxml_moe.inference import sampling
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.growing import GrownVocabulary
from paxml_moe.model.model import Weights

_log = logging.getLogger('paxml_moe.hf')


class Export:
  """Writes a job's model to `folder`. The constructor makes all checks, before weights load.

  `data` is the job's input as its checkpoint continues it, whose tokenizer is exported.

  Attributes:
    format: The format that the job is exported in.
    depths: How many of the model's multi-token-prediction layers are exported.
    published: The published model that the job's initial weights are read from, if there is one.
    is_grown: Whether the model has tokens that the source of its initial weights lacks.
    settings: The job's knobs and config fields, as a checkpoint records them.
  """

  def __init__(self, job: Job, folder: str, data: PackedInput | None = None) -> None:
    self._folder = ExportFolder(folder)
    described = ExportConfig(job)
    self.format, self.depths = described.format, described.depths
    source: PublishedModel | None = getattr(job.experiment, 'published', None)
    self._train, first = job.task.train, job.task.train.initial_weights
    # The published model that all the job's initial weights come from, if there is one.
    self._base = source if isinstance(first, PublishedWeights) and not first.allow_missing else None
    self.is_grown = isinstance(first, GrownVocabulary)
    inner = first.source if isinstance(first, GrownVocabulary) else first
    # The published model that its adapters fit, once that has any new tokens.
    self._adapted = (
      source if isinstance(inner, PublishedWeights) and not inner.allow_missing else None
    )
    is_read = isinstance(inner, PublishedWeights) and source and inner.model == source.folder.name
    self.published, self.settings = source if is_read else None, job.settings()
    if len(getattr(job.task.model, 'mtp_tpls', ())) > self.depths:
      _log.warning(
        '%s cannot store multi-token-prediction layers from depth %d on. They stay in the '
        'checkpoint, and are not exported.',
        self.format.architecture,
        self.depths + 1,
      )
    pretrained = source if getattr(job.experiment, 'HF_WEIGHTS', False) else None
    self._carried = CarriedLayers(pretrained, self.depths, described.parsed)
    self._layers = described.parsed.knobs['NUM_LAYERS']
    fields = described.fields | described.prediction_fields(self._carried.depths)
    tokenizer = _tokenizer_of(data or job.train_input, fields['vocab_size'])
    keeps_tokenizer = tokenizer is None or tokenizer.name == (source and source.folder.name)
    ids, generation = _special_tokens(job, tokenizer, source if keeps_tokenizer else None)
    if (ids.get('pad_token_id') or 0) >= fields['vocab_size']:
      ids['pad_token_id'] = None  # transformers refuses a pad id outside the embedding.
    if self.format.hashes_eos and (eos := fields.get('eos_token_id')) is not None:
      ends = ids.get('eos_token_id')
      ids['eos_token_id'] = ends if isinstance(ends, list) and ends[:1] == [eos] else eos
    if tokenizer and tokenizer.adds_bos != tokenizers.load(tokenizer.name).adds_bos:
      _log.warning(
        'The tokenizer is exported as it is, so it adds %s BOS to a text, unlike this run.',
        'no' if tokenizer.adds_bos else 'a',
      )
    is_forced = self.format.forces_tokenizer
    self._files = tokenizer_files(tokenizer, is_forced, keeps_tokenizer) if tokenizer else {}
    self._files[GENERATION_CONFIG] = _as_json(generation)
    is_replaced = source and not keeps_tokenizer
    self._has_own_tokenizer = bool(tokenizer and (tokenizer.template_digest or is_replaced))

    longest = source.config.settings.size('max_position_embeddings') if source else 0
    length = {'max_position_embeddings': max(longest, job.train_input.seq_len)}
    self._config = fields | ids | described.with_aliases(length)

  def placements(
    self, blueprint: Blueprint, stored: Mapping[str, Tensor]
  ) -> list[mapping.TensorLayout]:
    """The tensors to write. Where the format has a choice, they follow the `stored` ones."""
    left_out = [*blueprint.mtp_prefixes[self.depths :], *blueprint.adapter_paths]
    return mapping.place(self.format.tensors(), blueprint.without(left_out), stored)

  def write(
    self,
    blueprint: Blueprint,
    weights: Weights,
    trained: bool,
    dtype: str | None = None,
    max_file_bytes: int = 2**30,
  ) -> dict[str, Any]:
    """Writes the folder, and returns a summary. Every host must call this.

    Args:
      blueprint: The model's structure.
      weights: The model's weights by path, as `ExportWeights` loads them. The published files
        supply any that it lacks.
      trained: Whether the weights differ from the job's initial ones.
      dtype: The dtype to write parameters in. None is lossless: an untrained published model keeps
        its own dtypes, and any other is written in float32.
      max_file_bytes: The size limit of a safetensors file. A larger tensor gets a file of its own.
    """
    is_unchanged = self._base and not trained and self._train.initial_adapters is None
    # LoRA may hold its base rounded or packed, but adapters are merged onto the original values.
    for path in weights.keys() & blueprint.base_paths:
      if (spec := blueprint.weights[path]).is_low_precision and weights[path].dtype != np.float32:
        raise ValueError(f'{path} is rounded, in {spec.held.dtype}. Load it with ExportWeights.')
    blueprint = blueprint.unrounded()
    is_partial = bool(blueprint.weights.keys() - weights.keys())
    original = self.published if is_partial else self._base if is_unchanged else None
    stored = original.tensors if original else {}
    gatherer, tensors = transfer.Gatherer(weights, blueprint.adapters, stored), {}
    for placement in self.placements(blueprint, stored):
      base = stored.get(placement.name)
      kind = base.dtype if base and is_unchanged and not dtype else _dtype_for(placement, dtype)
      tensors[placement.name] = gatherer.tensor(placement, kind)
    main_dtype = max(tensors.values(), key=lambda tensor: tensor.size).dtype.name
    tensors |= self._carried.tensors(tensors, dtype)

    names = {name: stored[name].stored_as for name in stored if depth_of(name) is None}
    names = {} if original and original.config.nested else names
    tensors = {
      names.get(name) or self.format.stored_name(published_name(name, self._layers)): tensor
      for name, tensor in tensors.items()
    }
    tensors = self.format.stored.to_files(tensors, self.format.defaults | self._config)
    shards, index = tensor_files.split_into_files(tensors, max_file_bytes)
    config = _as_json(self._config | {'dtype': main_dtype, 'torch_dtype': main_dtype})
    # config.json is written last, so that an interrupted export cannot be loaded as a model.
    self._folder.write(shards, index | self._files | {CONFIG: config})
    depths = self._carried.depths
    if stale := 0 if is_unchanged else depths - self.depths:
      _log.warning(
        "The multi-token-prediction layers from depth %d on are the base model's, and were not "
        'trained with this one. Speculative decoding may accept fewer of their drafts.%s',
        self.depths + 1,
        f' To train them too, set MTP_DEPTH={depths}.' * (depths <= self.format.prediction.most),
      )
    return self._summary(tensors, main_dtype) | {'stale_mtp_layers': stale}

  def adapter_files(self, blueprint: Blueprint, reader: str = 'peft') -> peft.AdapterFiles:
    """The layout of the adapters for `reader`. Raises if that could not load them."""
    if self._is_untied(blueprint) and any(adapter.rows for adapter in blueprint.adapters.values()):
      raise UserError('PEFT would tie the rows that this run trains apart. Leave out --adapter.')
    if self.is_grown and reader != 'peft':
      raise UserError(
        'vLLM and SGLang cannot serve an adapter that needs new tokens. Merge it into the model '
        'instead, by leaving out --adapter and --adapter_for.'
      )
    is_nested = bool(self._adapted and self._adapted.config.nested)
    return peft.AdapterFiles(self.format, blueprint, reader, is_nested)

  def write_adapter(
    self, blueprint: Blueprint, weights: Weights, dtype: str | None = None, reader: str = 'peft'
  ) -> dict[str, Any]:
    """Writes the adapters alone, for a `reader` of `AdapterFiles`. Every host must call this."""
    if (base := self._adapted.folder.name if self._adapted else None) is None:
      _log.warning('The base model is not a published one, so the adapter config names no base.')
    if blueprint.mtp_prefixes:
      _log.warning('PEFT cannot store the multi-token-prediction layers, so they are left out.')
    arrays, config = self.adapter_files(blueprint, reader).build(weights, base)
    if self.is_grown:
      _log.warning(
        'The model has new tokens. Before loading the adapter, call resize_token_embeddings(%d).',
        blueprint.vocab_size,
      )
    kind = jnp.dtype(dtype or 'float32')
    tensors = {
      name: Tensor(array.shape, kind, functools.partial(array.astype, kind))
      for name, array in arrays.items()
    }
    # The base's tokenizer would lack the new tokens or the template.
    files = self._files if self.is_grown or self._has_own_tokenizer else {}
    self._folder.write({peft.TENSORS: tensors}, files | {peft.CONFIG: config})
    return self._summary(tensors, kind.name)

  def _is_untied(self, blueprint: Blueprint) -> bool:
    """Whether the model has a head of its own, which the published one ties to its embedding."""
    is_tied = self._adapted and self._adapted.config.knobs.get('TIE_EMBEDDINGS')
    return bool(is_tied) and 'head.table' in blueprint.weights

  def _summary(self, tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Any]:
    return {
      'model_type': self._config['model_type'],
      'dtype': dtype,
      'tensors': len(tensors),
      'bytes': sum(tensor.size for tensor in tensors.values()),
    }


def _special_tokens(
  job: Job, tokenizer: tokenizers.Tokenizer | None, owner: PublishedModel | None
) -> tuple[dict[str, Any], dict[str, Any]]:
  """Returns the special token ids for config.json, and the content of generation_config.json.

  Both start from those of `owner`, the published model whose tokenizer the job uses, if any.
  """
  if owner:
    ids, generation = owner.config.tokenizer_fields, dict(owner.generation_config)
  else:
    bos, eos = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else (None, None)
    generation = {'bos_token_id': bos, 'eos_token_id': eos}
    ids = generation | {'pad_token_id': None}
  stops, ends = sampling.stop_tokens(job.task.decode, tokenizer), generation.get('eos_token_id')
  if owner and stops == owner.stop_tokens:
    generation['eos_token_id'] = stops
  elif job.task.decode.stop_tokens is not None or stops not in ([], [ends]):
    ids['eos_token_id'] = generation['eos_token_id'] = stops
  return ids, generation


def _tokenizer_of(data: PackedInput, vocab_size: int) -> tokenizers.Tokenizer | None:
  if (tokenizer := data.load_tokenizer()) is None:
    return None
  if tokenizer.new_tokens:
    tokenizer.check_fits(vocab_size)
  unused_default = tokenizer.name == 'bytes' and tokenizer.vocab_size > vocab_size
  return None if unused_default else tokenizer


def _dtype_for(placement: mapping.TensorLayout, dtype: str | None) -> np.dtype:
  spec = placement.parts[0].spec
  if jnp.issubdtype(spec.dtype, jnp.integer):
    return np.dtype(np.int64)  # torch needs int64 indices.
  # Buffers stay in float32: a router's balancing bias changes in steps too small for bfloat16.
  widest = jnp.promote_types(spec.dtype, np.float32)
  return jnp.dtype(widest if dtype is None or spec.role == 'buffer' else dtype)


def _as_json(content: Any) -> bytes:
  return json.dumps(content, indent=2, sort_keys=True).encode() + b'\n'
