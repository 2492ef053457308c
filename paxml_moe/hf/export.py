"""Writes a job's model as a folder that transformers loads."""

import functools
import json
import logging
from collections.abc import Mapping
from typing import Any, cast

import fiddle as fdl
import jax.numpy as jnp
import numpy as np
from fiddle import daglish

from paxml_moe.config import knobs, tree
from paxml_moe.config.job import Job
from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf import formats, mapping, peft, tensor_files, transfer
from paxml_moe.hf.carried import CarriedLayers
from paxml_moe.hf.export_folder import ExportFolder
from paxml_moe.hf.folder import CONFIG, GENERATION_CONFIG
from paxml_moe.hf.prediction_layout import PredictionLayout, published_name
from paxml_moe.hf.published import ModelConfig, PublishedModel, PublishedWeights
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.hf.tokenizer_files import tokenizer_files
from paxml_moe.inference import sampling
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.forward import Weights

_log = logging.getLogger('paxml_moe.hf')


class Export:
  """Checks that the job can be written to `folder`, before any weight exists."""

  def __init__(self, job: Job, folder: str) -> None:
    self._folder = ExportFolder(folder)
    self.format = formats.for_experiment(job.experiment)
    self._source: PublishedModel | None = getattr(job.experiment, 'published', None)
    first = job.task.train.initial_weights
    self._starts_from_source = isinstance(first, PublishedWeights) and not first.allow_missing
    self._has_given_adapters = job.task.train.initial_adapters is not None
    self._depths = self._publishable_depths(job)
    fields, exported = self._faithful_fields(job)
    descends = getattr(job.experiment, 'HF_WEIGHTS', False)
    self._carried = CarriedLayers(self._source if descends else None, self._depths, exported)
    self._layers = exported.knobs['NUM_LAYERS']
    fields |= self._prediction_fields()
    tokenizer = _tokenizer_of(job, fields['vocab_size'])
    ids, generation = self._special_tokens(tokenizer)
    if (ids.get('pad_token_id') or 0) >= fields['vocab_size']:
      ids['pad_token_id'] = None  # transformers would refuse to build the embedding.
    stops, ends = sampling.stop_tokens(job.task.decode, tokenizer), generation.get('eos_token_id')
    if self._keeps_tokenizer(tokenizer) and self._source and stops == self._source.stop_tokens:
      generation['eos_token_id'] = stops
    elif job.task.decode.stop_tokens is not None or stops not in ([], [ends]):
      ids['eos_token_id'] = generation['eos_token_id'] = stops
    if tokenizer and tokenizer.adds_bos != tokenizers.load(tokenizer.name).adds_bos:
      _log.warning(
        'The tokenizer is exported as it is, so it adds %s BOS to a text, unlike this run.',
        'no' if tokenizer.adds_bos else 'a',
      )
    self._files = tokenizer_files(tokenizer) if tokenizer else {}
    self._files[GENERATION_CONFIG] = _as_json(generation)

    source = self._source
    longest = source.config.settings.size('max_position_embeddings') if source else 0
    length = {'max_position_embeddings': max(longest, job.train_input.seq_len)}
    inert = source.config.inert_fields if source and source.config.format is self.format else {}
    self._config = inert | ids | length | fields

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
      blueprint: The model's blueprint.
      weights: Its weights.
      trained: Whether the weights differ from the job's initial ones.
      dtype: The dtype of the parameters. None loses nothing: published tensors that were not
        trained keep their own dtype, and all else is float32.
      max_file_bytes: A file is larger only if one tensor is.
    """
    is_unchanged = self._starts_from_source and not (trained or self._has_given_adapters)
    source = self._source if is_unchanged else None
    stored = source.stored_names | source.predictions if source else {}
    gather, tensors = transfer.Gatherer(weights, blueprint.adapters), {}
    published = blueprint.without(
      [*blueprint.mtp_prefixes[self._depths :], *blueprint.adapter_paths]
    )
    for placement in mapping.place(self.format.tensors(), published, stored):
      kind = _dtype_for(placement, dtype)
      if source and dtype is None and placement.name in stored:
        kind = source.reader.dtype(stored[placement.name])
      fetch = functools.partial(gather, placement, kind)
      tensors[placement.name] = Tensor(placement.shape, kind, fetch)
    main_dtype = max(tensors.values(), key=lambda tensor: tensor.size).dtype.name
    tensors |= self._prediction_tensors(tensors, dtype)

    names = source.stored_names if source and not source.config.nested else {}
    tensors = {
      names.get(name) or published_name(name, self._layers): tensor
      for name, tensor in tensors.items()
    }
    shards, index = tensor_files.divide(tensors, max_file_bytes)
    config = _as_json(self._config | {'dtype': main_dtype, 'torch_dtype': main_dtype})
    # The config comes last, so that a folder whose writing was cut short is not taken for a model.
    self._folder.write(shards, index | self._files | {CONFIG: config})
    return self._summary(tensors, main_dtype)

  def write_adapter(
    self, blueprint: Blueprint, weights: Weights, dtype: str | None = None
  ) -> dict[str, Any]:
    """Writes the adapters alone, as PEFT stores them. Every host must call this."""
    base = self._source.folder.name if self._source and self._starts_from_source else None
    if base is None:
      _log.warning('The base of these adapters is no published model, so their config names none.')
    if blueprint.mtp_prefixes:
      _log.warning('A PEFT folder has no place for the multi-token-prediction layers.')
    arrays, config = peft.to_files(self.format, blueprint, weights, base)
    kind = jnp.dtype(dtype or 'float32')
    tensors = {
      name: Tensor(array.shape, kind, functools.partial(array.astype, kind))
      for name, array in arrays.items()
    }
    self._folder.write({peft.TENSORS: tensors}, {peft.CONFIG: config})
    return self._summary(tensors, kind.name)

  def _summary(self, tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Any]:
    return {
      'model_type': self._config['model_type'],
      'dtype': dtype,
      'tensors': len(tensors),
      'bytes': sum(tensor.size for tensor in tensors.values()),
    }

  def _publishable_depths(self, job: Job) -> int:
    """How many of the model's own prediction layers are written."""
    own = len(getattr(job.task.model, 'mtp_tpls', ()))
    most = self.format.prediction.most if self.format.prediction else 0
    if own > most:
      _log.warning(
        "%s has no names for this model's prediction layers from depth %d on. They stay in the "
        'checkpoint, and are not exported.',
        self.format.architecture,
        most + 1,
      )
    return min(own, most)

  def _prediction_fields(self) -> dict[str, Any]:
    if (layout := self.format.prediction) is None:
      return {}
    depths, source = self._carried.depths, self._source
    return (source.config.prediction_fields if source and depths else {}) | {
      layout.fields[0]: depths
    }

  def _prediction_tensors(self, own: Mapping[str, Tensor], dtype: str | None) -> dict[str, Tensor]:
    """The source's further layers, and every layer's copies of the tables."""
    tensors = self._carried.tensors(dtype)
    for depth in range(self._carried.depths):
      for name, table in cast(PredictionLayout, self.format.prediction).copies_at(depth).items():
        tensor = own.get(table, own[mapping.EMBEDDING])
        if depth < self._depths or self._carried.follows(name, table, tensor.shape):
          tensors[name] = tensor
    return tensors

  def _faithful_fields(self, job: Job) -> tuple[dict[str, Any], ModelConfig]:
    """The config's fields, if a model built from them computes what the job's model does."""
    kind, own = self.format, _without_adapters(job.config.task.model)
    fields = {'architectures': [kind.architecture], 'model_type': kind.known_as or kind.model_type}
    if further := getattr(own, 'mtp_tpls', ()):
      own = fdl.copy_with(own, mtp_tpls=further[: self._depths])
    with prefixed(f'{job.name} cannot be exported as {kind.architecture}.'):
      fields |= kind.write(job.experiment)
      written = ModelConfig(json.loads(_as_json(fields)))
      values = written.knobs | ({'MTP_DEPTH': self._depths} if self._depths else {})
      rebuilt: Any = knobs.with_values(kind.family, values, 'the written config')()
      model = tree.unshared(rebuilt.model())
      tree.fill_defaults(model)
      if changes := tree.differences(kind.computation(own), kind.computation(model)):
        raise UserError(
          f'It would compute something else, from {changes[0]}'
          + (f' (and {len(changes) - 1} more).' if len(changes) > 1 else '.')
        )
    return fields, written

  def _special_tokens(
    self, tokenizer: tokenizers.Tokenizer | None
  ) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config's token ids, and the generation config: the source's, if its tokenizer is kept."""
    if (source := self._source) and self._keeps_tokenizer(tokenizer):
      return dict(source.config.token_ids), dict(source.generation_config)
    bos, eos = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else (None, None)
    ends = {'bos_token_id': bos, 'eos_token_id': eos}
    return ends | {'pad_token_id': None}, ends

  def _keeps_tokenizer(self, tokenizer: tokenizers.Tokenizer | None) -> bool:
    return tokenizer is None or tokenizer.name == (self._source and self._source.folder.name)


def _without_adapters(model: fdl.Config[Any]) -> fdl.Config[Any]:
  model = tree.unshared(model)
  for node in list(daglish.iterate(model)):
    if isinstance(node[0], fdl.Buildable) and fdl.ordered_arguments(node[0]).get('lora_tpl'):
      node[0].lora_tpl = None
  return model


def _tokenizer_of(job: Job, vocab_size: int) -> tokenizers.Tokenizer | None:
  if (tokenizer := job.train_input.load_tokenizer()) is None:
    return None
  unused_default = tokenizer.name == 'bytes' and tokenizer.vocab_size > vocab_size
  return None if unused_default else tokenizer


def _dtype_for(placement: mapping.Placement, dtype: str | None) -> np.dtype:
  spec = placement.parts[0].spec
  if jnp.issubdtype(spec.dtype, jnp.integer):
    return np.dtype(np.int64)  # What torch indexes with.
  # A router's bias moves in steps that bfloat16 cannot hold.
  widest = jnp.promote_types(spec.dtype, np.float32)
  return jnp.dtype(widest if dtype is None or spec.role == 'buffer' else dtype)


def _as_json(content: Any) -> bytes:
  return json.dumps(content, indent=2, sort_keys=True).encode() + b'\n'
