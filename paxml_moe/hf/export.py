"""Writes a job's model as a folder that transformers loads."""

import json
import logging
import math
import posixpath
from typing import Any

import jax.numpy as jnp
import numpy as np

from paxml_moe.config import knobs, tree
from paxml_moe.config.job import Job
from paxml_moe.data import files, tokenizers
from paxml_moe.errors import UserError
from paxml_moe.hf import formats, mapping, tensor_files, transfer
from paxml_moe.hf.folder import CONFIG, GENERATION_CONFIG
from paxml_moe.hf.published import ModelConfig, PublishedModel, PublishedWeights
from paxml_moe.hf.tokenizer_files import tokenizer_files
from paxml_moe.inference import sampling
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.forward import Weights
from paxml_moe.system import processes

_log = logging.getLogger(__name__)
_UNFINISHED = 'EXPORT_UNFINISHED'  # Lists the files of an export that is being written.


class Export:
  """Checks that the job can be written to `folder`, before any weight exists."""

  def __init__(self, job: Job, folder: str) -> None:
    self._fs, self._path = files.locate(folder)
    self._mark = posixpath.join(self._path, _UNFINISHED)
    is_taken = self._fs.exists(self._path) and self._fs.ls(self._path)
    if self._fs.isfile(self._path) or (is_taken and not self._fs.exists(self._mark)):
      raise UserError(f'{folder} already exists and is not empty. Choose another --output.')
    self.format = formats.for_experiment(job.experiment)
    self._written: list[str] = []
    self._source: PublishedModel | None = getattr(job.experiment, 'published', None)
    first = job.task.train.initial_weights
    self._starts_from_source = isinstance(first, PublishedWeights) and not first.allow_missing
    fields = self._faithful_fields(job)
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
    self._config = (source.config.inert_fields if source else {}) | ids | length | fields

  def write(
    self,
    blueprint: Blueprint,
    weights: Weights,
    trained: bool,
    dtype: str | None = None,
    max_file_bytes: int = 2**30,
  ) -> dict[str, Any]:
    """Every host must call this. The first writes. Returns a summary.

    Args:
      blueprint: The model's.
      weights: Its weights.
      trained: Whether they are other than the job's initial ones.
      dtype: Of the parameters. None loses nothing: published tensors that were not trained keep
        their own dtype, and all else is float32.
      max_file_bytes: A file is larger only if one tensor is.
    """
    source = self._source if self._starts_from_source and not trained else None
    stored = source.stored_names if source else {}
    placements, dtypes = {}, {}
    for placement in mapping.place(self.format.tensors(), blueprint, stored):
      name = stored[placement.name] if source and not source.config.nested else placement.name
      placements[name] = placement
      if source and dtype is None:
        dtypes[name] = source.reader.dtype(stored[placement.name])
      else:
        dtypes[name] = _dtype_for(placement, dtype)
    sizes = {
      name: math.prod(item.shape) * dtypes[name].itemsize for name, item in placements.items()
    }
    main_dtype = dtypes[max(sizes, key=sizes.__getitem__)].name

    self._remove_leftovers()
    gather = transfer.Gatherer(weights)
    for file, content in tensor_files.serialize(
      sizes, lambda name: gather(placements[name], dtypes[name]), max_file_bytes
    ):
      self._put(file, content)
    for file, content in self._files.items():
      self._put(file, content)
    # Last, so that a folder whose writing was cut short is not taken for a model.
    self._put(CONFIG, _as_json(self._config | {'dtype': main_dtype, 'torch_dtype': main_dtype}))
    if processes.is_leader():
      self._fs.rm_file(self._mark)
    return {
      'model_type': self.format.model_type,
      'dtype': main_dtype,
      'tensors': len(sizes),
      'bytes': sum(sizes.values()),
    }

  def _faithful_fields(self, job: Job) -> dict[str, Any]:
    """The config's fields, if a model built from them computes what the job's model does."""
    kind = self.format
    fields = {'architectures': [kind.architecture], 'model_type': kind.model_type}
    try:
      fields |= kind.write(job.experiment)
      written = ModelConfig(json.loads(_as_json(fields))).knobs
      rebuilt: Any = knobs.with_values(kind.family, written, 'the written config')()
      model = tree.unshared(rebuilt.model())
      tree.fill_defaults(model)
      changes = tree.differences(kind.computation(job.config.task.model), kind.computation(model))
      if changes:
        raise UserError(
          f'It would compute something else, from {changes[0]}'
          + (f' (and {len(changes) - 1} more).' if len(changes) > 1 else '.')
        )
    except UserError as error:
      raise UserError(f'{job.name} cannot be exported as {kind.architecture}. {error}') from None
    return fields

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

  def _remove_leftovers(self) -> None:
    if processes.is_leader() and self._fs.exists(self._mark):
      listed = self._fs.cat_file(self._mark).decode().split()
      for path in self._fs.find(self._path):
        if posixpath.relpath(path, self._path) in listed:
          self._fs.rm_file(path)

  def _put(self, file: str, content: bytes) -> None:
    if processes.is_leader():
      try:
        self._fs.makedirs(posixpath.dirname(posixpath.join(self._path, file)), exist_ok=True)
        self._written.append(file)
        self._fs.pipe_file(self._mark, '\n'.join(self._written).encode())
        self._fs.pipe_file(posixpath.join(self._path, file), content)
      except OSError as error:
        raise UserError(f'Cannot write {file} to {self._path}: {error}') from None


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
  return jnp.dtype(spec.dtype if dtype is None or spec.role == 'buffer' else dtype)


def _as_json(content: Any) -> bytes:
  return json.dumps(content, indent=2, sort_keys=True).encode() + b'\n'
