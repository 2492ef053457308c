"""Copies into an export the base model's multi-token-prediction (MTP) layers that the run lacks."""

import logging
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from paxml_moe import templates
from paxml_moe.config import knobs
from paxml_moe.errors import UserError
from paxml_moe.hf import mapping
from paxml_moe.hf.prediction_layout import depth_of
from paxml_moe.hf.published import ModelConfig, PublishedModel
from paxml_moe.hf.tensor_files import Tensor, TensorReader, indexed_files, weight_files
from paxml_moe.model.blueprint import Blueprint

_log = logging.getLogger('paxml_moe.hf')


class CarriedLayers:
  """The base model's MTP layers from depth `first` on, which an export copies unchanged.

  All hosts must create it and call its methods in the same order, because reads are collective.

  Attributes:
    depths: The number of MTP layers in the export: the run's own, plus the copied ones.
  """

  def __init__(self, source: PublishedModel | None, first: int, exported: ModelConfig) -> None:
    self._first = self.depths = first
    self._layout, self._stored = exported.format.prediction, dict[str, str]()
    if source is None or source.folder.config_only or not self._layout.fields:
      return
    try:
      # The index file, if there is one, gives the tensors' names without downloading them.
      names = source.predictions_among(indexed_files(source.folder) or source.reader.names)
      if (depths := self._layout.depths_in(names)) <= first:
        return
      if not _would_fit(source.config, exported):
        raise UserError("The model's sizes have changed.")
      wanted = {mapping.EMBEDDING, mapping.HEAD, *map(source.text_name, names.values())}
      files = weight_files(source.folder, lambda name: source.text_name(name) in wanted)
      self._reader = TensorReader(source.folder, source.config.quantization, files)
    except UserError as error:
      _log.warning('The export takes no prediction layers from %s. %s', source.folder.name, error)
      return
    self.depths = depths
    self._by_text_name = {source.text_name(name): name for name in self._reader.names}
    for name, stored in source.predictions_among(self._reader.names).items():
      if depth_of(name) in range(first, depths):
        self._stored[name] = stored

  def tensors(self, own: Mapping[str, Tensor], dtype: str | None) -> dict[str, Tensor]:
    """The tensors to add to the run's `own`: the copied layers, and each MTP layer's two tables.

    They have our MTP names. Copied matrices are cast to `dtype`, if it is given.
    """
    tensors = {name: self._copy(stored, dtype) for name, stored in self._stored.items()}
    for depth in range(self.depths):
      for name, table in self._layout.copies_at(depth).items():
        tensor = own.get(table, own[mapping.EMBEDDING])
        if depth < self._first or self._follows(name, table, tensor.shape):
          tensors[name] = tensor
    return tensors

  def _copy(self, stored: str, dtype: str | None) -> Tensor:
    shape, kind = self._reader.shape(stored), self._reader.dtype(stored)
    if dtype is not None and len(shape) > 1 and jnp.issubdtype(kind, jnp.floating):
      kind = jnp.dtype(dtype)
    return Tensor(shape, kind, lambda: self._reader.read(stored).astype(kind, copy=False))

  def _follows(self, name: str, table: str, shape: mapping.Shape) -> bool:
    """Whether the MTP tensor `name` duplicated the base model's `table`, or now lacks its shape."""
    if (stored := self._stored.get(name)) is None:
      return False
    tables = map(self._by_text_name.get, (table, mapping.EMBEDDING, mapping.HEAD))
    original, read = next(filter(None, tables), stored), self._reader.read
    return self._reader.shape(stored) != shape or np.array_equal(read(stored), read(original))


def _would_fit(source: ModelConfig, exported: ModelConfig) -> bool:
  """Whether the base model's MTP layers have the shapes that the exported model needs."""

  def shapes(values: Mapping[str, Any]) -> dict[str, mapping.Shape]:
    family: Any = knobs.with_values(source.format.family, {**values, 'MTP_DEPTH': 1}, 'the config')
    blueprint = Blueprint.of(templates.instantiate(family().model()), seq_len=8)
    weights = blueprint.weights.items()
    return {path: spec.shape for path, spec in weights if path.startswith(blueprint.mtp_prefixes)}

  return source.knobs == exported.knobs or shapes(source.knobs) == shapes(exported.knobs)
