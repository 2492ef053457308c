"""Loads what an export needs on the devices, which for a published base is only what was trained.

Whatever is left out here, `Export.write` reads from the published files, a tensor at a time.
"""

import collections
import math
from collections.abc import Collection, Iterable, Mapping

import jax
import numpy as np

from paxml_moe import block_formats
from paxml_moe.hf import published, transfer
from paxml_moe.hf.export import Export
from paxml_moe.hf.mapping import EMBEDDING, HEAD, TensorLayout
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.jobs import lora_base
from paxml_moe.jobs.array_chunks import host_checksum
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.model.model import Weights
from paxml_moe.program import Program, initial_weights
from paxml_moe.program.host_memory import check_host_memory
from paxml_moe.weights import WeightSpec

_BASE_SETTINGS = ('HF_MODEL', 'INIT_FROM')
_quantize = jax.jit(block_formats.BlockFormat.quantize, static_argnums=0)


class ExportWeights:
  """The weights for `export`, or for its adapters alone. Every host must make the same calls."""

  def __init__(self, export: Export, program: Program, adapters_only: bool) -> None:
    self._export, self._program, self._adapters_only = export, program, adapters_only
    self._blueprint = lora_base.unrounded(program.blueprint)

  def initial(self) -> Weights:
    """The weights of a job that has no checkpoint."""
    program, blueprint = self._program, self._blueprint
    if self._adapters_only or self._is_all_in_files():
      return initial_weights.load(program, with_base=False)
    check_host_memory(program, training=False)
    if blueprint.weights == program.blueprint.weights:
      return program.initial_weights()
    base = lora_base.load_unrounded(program, program.task.train.initial_weights)
    return base | initial_weights.load(program, with_base=False)

  def saved(self, checkpoint: Checkpoint) -> Weights:
    """A checkpoint's weights. Under LoRA, raises unless the base is the one that was trained on."""
    if not self._blueprint.adapters:
      check_host_memory(self._program, training=False)
      return self._read(checkpoint, self._blueprint.weights)
    base = lora_base.TrainedBase(checkpoint, self._program)
    trained = self._read(checkpoint, self._blueprint.without(base.paths).weights)
    if self._adapters_only:
      # Only the base's name is written, so its values matter only if it has been given another.
      then, now = checkpoint.record.settings, self._export.settings
      if any(then.get(name) != now.get(name) for name in _BASE_SETTINGS):
        self._checked_base(checkpoint, base)
      return trained
    return trained | self._checked_base(checkpoint, base)

  def _checked_base(self, checkpoint: Checkpoint, base: lora_base.TrainedBase) -> Weights:
    """The base before any rounding, or nothing if the published files are found to hold it."""
    stored = self._export.published.tensors if self._export.published else {}
    placements = self._export.placements(self._blueprint, stored) if stored else []
    needed = [one for one in placements if any(part.path in base.paths for part in one.parts)]
    if base.is_in_checkpoint or not (stored and _have(stored, needed)):
      check_host_memory(self._program, training=False)
      return base.in_float32() or self._read(checkpoint, base.paths)
    if base.packed and self._program.task.frozen_dtype not in block_formats.BY_NAME:
      base.read()  # Only the importer knows how such weights are packed, so it has to check them.
    else:
      base.check(self._checksums(needed, stored, base))
    return {}

  def _checksums(
    self,
    placements: Iterable[TensorLayout],
    stored: Mapping[str, Tensor],
    base: lora_base.TrainedBase,
  ) -> dict[str, int]:
    """The checksums that the base's weights would have if they were loaded from these tensors."""
    sums = collections.Counter[str]()

    def add(placement: TensorLayout) -> None:
      for piece, views in transfer.pieces(placement, stored[placement.name].fetch()):
        for part, values in zip(piece.parts, views, strict=True):
          if part.path in base.packed:
            spec = self._program.blueprint.weights[part.path]
            sums[part.path] += host_checksum(_quantized(values.reshape(part.shape), spec))
          elif part.path in base.dtypes:
            sums[part.path] += host_checksum(values.astype(base.dtypes[part.path], copy=False))

    for placement in placements:
      add(placement)
    return sums

  def _read(self, checkpoint: Checkpoint, paths: Collection[str]) -> Weights:
    saved = SavedArrays(checkpoint, 'weights', self._program.blueprint.as_held())
    specs, shardings = self._blueprint.weights, lora_base.unrounded_shardings(self._program)
    targets = {
      path: jax.ShapeDtypeStruct(spec.stacked_shape, spec.dtype, sharding=shardings[path])
      for path, spec in specs.items()
      if path in paths
    }
    return saved.read(targets, saved.shapes)

  def _is_all_in_files(self) -> bool:
    """Whether the published tensors are the model's, no more and no less.

    If they are not, the importer has the say: it knows what may be missing or unused.
    """
    if (model := self._export.published) is None:
      return False
    placements = self._export.placements(self._blueprint, model.tensors)
    if not _have(model.tensors, placements):
      return False
    stored = published._tensors_to_load(model, self._export.depths)
    unused = stored.keys() - {placement.name for placement in placements}
    return not unused or (unused == {HEAD} and published.is_copy(stored, HEAD, EMBEDDING))


def _have(stored: Mapping[str, Tensor], placements: Iterable[TensorLayout]) -> bool:
  def fits(placement: TensorLayout) -> bool:
    tensor, dtype = stored[placement.name], np.dtype(placement.parts[0].spec.dtype)
    return tensor.shape == placement.shape and (tensor.dtype.kind in 'iu') == (dtype.kind in 'iu')

  return all(placement.name in stored and fits(placement) for placement in placements)


def _quantized(values: np.ndarray, spec: WeightSpec) -> np.ndarray:
  """The bytes that hold one layer or one expert of a quantized weight."""
  assert spec.matrix and spec.quantized
  outputs = math.prod(spec.shape[dim] for dim in spec.matrix[1])
  return np.asarray(_quantize(spec.quantized, values.reshape(-1, spec.fan_in, outputs)))
