"""Copies into an export the base model's multi-token-prediction (MTP) layers that the run lacks."""

import logging
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from paxml_moe import templates
from paxml_moe.config import knobs
from paxml_moe.errors import UserError
from paxml_moe.hf import mapping
from paxml_moe.hf.prediction_layout import depth_of
from paxml_moe.hf.published import ModelConfig, PublishedModel, is_copy
from paxml_moe.hf.tensor_files import Tensor, indexed_files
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
    self._layout, self._stored = exported.format.prediction, dict[str, Tensor]()
    if source is None or source.folder.config_only or not self._layout.fields:
      return
    try:
      # The index file, if there is one, gives the tensors' names without downloading them.
      index = indexed_files(source.folder)
      files = {ours: index[theirs] for theirs, ours in source.our_names(index).items()}
      if (depths := self._layout.depths_in(files or source.tensors)) <= first:
        return
      if not _would_fit(source.config, exported):
        raise UserError("The model's sizes have changed.")
      tables = (mapping.EMBEDDING, mapping.HEAD)
      needed = {files[name] for name in files if name in tables or depth_of(name) is not None}
      self._stored, self.depths = source.tensors_in(needed), depths
    except UserError as error:
      _log.warning('The export takes no prediction layers from %s. %s', source.folder.name, error)

  def tensors(self, own: Mapping[str, Tensor], dtype: str | None) -> dict[str, Tensor]:
    """The tensors to add to the run's `own`: the copied layers, and each MTP layer's two tables.

    They have our MTP names. Copied matrices are cast to `dtype`, if it is given.
    """
    stored, carried = self._stored, range(self._first, self.depths)
    tensors = {name: _cast(stored[name], dtype) for name in stored if depth_of(name) in carried}
    for depth in range(self.depths):
      for name, table in self._layout.copies_at(depth).items():
        tensor = own.get(table, own[mapping.EMBEDDING])
        # A multi-token-prediction layer copied from the base model keeps its own embedding or head
        # if that was untied and still has the right shape. Otherwise it gets the trained model's.
        if depth not in carried or (
          name in stored and (stored[name].shape != tensor.shape or is_copy(stored, name, table))
        ):
          tensors[name] = tensor
    return tensors


def _cast(tensor: Tensor, dtype: str | None) -> Tensor:
  if dtype is None or len(tensor.shape) < 2 or not jnp.issubdtype(tensor.dtype, jnp.floating):
    return tensor
  return Tensor(tensor.shape, jnp.dtype(dtype), lambda: tensor.fetch().astype(dtype, copy=False))


def _would_fit(source: ModelConfig, exported: ModelConfig) -> bool:
  """Whether the base model's MTP layers have the shapes that the exported model needs."""

  def shapes(values: Mapping[str, Any]) -> dict[str, mapping.Shape]:
    family: Any = knobs.with_values(source.format.family, {**values, 'MTP_DEPTH': 1}, 'the config')
    blueprint = Blueprint.of(templates.instantiate(family().model()), seq_len=8)
    weights = blueprint.weights.items()
    return {path: spec.shape for path, spec in weights if path.startswith(blueprint.mtp_prefixes)}

  return source.knobs == exported.knobs or shapes(source.knobs) == shapes(exported.knobs)
