"""Loads what an export needs on the devices, which for a published base is only what was trained.

Whatever is left out here, `Export.write` reads from the published files, a tensor at a time.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.hf import published, scattering
from paxml_moe.hf.export import Export
from paxml_moe.hf.mapping import EMBEDDING, HEAD, TensorLayout
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.jobs import lora_base
from paxml_moe.jobs.array_chunks import host_checksum
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.model.assembling import Assembler
from paxml_moe.model.model import Weights
from paxml_moe.program import Program, initial_weights
from paxml_moe.program.host_memory import check_host_memory
from paxml_moe.sharding.boxes import Box
from paxml_moe.weights import WeightSpec

_BASE_SETTINGS = ('HF_MODEL', 'INIT_FROM')


class ExportWeights:
  """The weights for `export`, or for its adapters alone. Every host must make the same calls."""

  def __init__(self, export: Export, program: Program, adapters_only: bool) -> None:
    self._export, self._program, self._adapters_only = export, program, adapters_only
    self._blueprint = blueprint = program.blueprint.unrounded()
    # The tables, norms and the like. They are loaded if they grew, or if an adapter replaces one.
    own = blueprint.without([*blueprint.adapter_paths, *blueprint.mtp_prefixes]).weights
    self._non_matrices = [path for path, spec in own.items() if not spec.matrix]
    self._replaces = any(adapter.a is None for adapter in blueprint.adapters.values())
    self._grown = self._non_matrices if export.is_grown else []

  def initial(self) -> Weights:
    """The weights of a job that has no checkpoint."""
    program, blueprint = self._program, self._blueprint
    source = program.task.train.initial_weights
    if self._adapters_only or self._is_all_in_files():
      paths = self._non_matrices if self._replaces else self._grown
      base = lora_base.load_unrounded(program, source, paths) if paths else {}
      return initial_weights.load(program, base)
    check_host_memory(program, training=False)
    if blueprint.weights == program.blueprint.weights:
      return program.initial_weights()
    return initial_weights.load(program, lora_base.load_unrounded(program, source))

  def saved(self, checkpoint: Checkpoint) -> Weights:
    """A checkpoint's weights. Under LoRA, raises unless the base is the one that was trained on."""
    if not self._blueprint.adapters:
      check_host_memory(self._program, training=False)
      return self._read(checkpoint, self._blueprint.weights)
    base = lora_base.TrainedBase(checkpoint, self._program)
    trained = self._read(checkpoint, self._blueprint.without(base.paths).weights)
    if self._adapters_only:
      if checkpoint.record.is_base_edited:
        raise UserError(f'The base of {checkpoint.path} was edited. Leave out --adapter.')
      # The base's matrices are not written, so they matter only if it has been given another name.
      then, now = checkpoint.record.settings, self._export.settings
      if any(then.get(name) != now.get(name) for name in _BASE_SETTINGS):
        self._checked_base(checkpoint, base)
      return trained | self._some_of(checkpoint, base, self._non_matrices if self._replaces else [])
    return trained | self._checked_base(checkpoint, base)

  def _some_of(
    self, checkpoint: Checkpoint, base: lora_base.TrainedBase, paths: Collection[str]
  ) -> Weights:
    if not (paths := [path for path in paths if path in base.paths]):
      return {}
    return self._read(checkpoint, paths) if base.is_in_checkpoint else base.some_in_float32(paths)

  def _checked_base(self, checkpoint: Checkpoint, base: lora_base.TrainedBase) -> Weights:
    """The base before any rounding, without what the published files are found to hold."""
    stored = self._export.published.tensors if self._export.published else {}
    placements = self._export.placements(self._blueprint, stored) if stored else []
    paths = {*base.paths} - {*self._grown}
    needed = [one for one in placements if any(part.path in paths for part in one.parts)]
    if base.is_in_checkpoint or not (stored and _have(stored, needed)):
      check_host_memory(self._program, training=False)
      return base.in_float32() or self._read(checkpoint, base.paths)
    base.check(self._checksums(needed, stored, base, paths))
    return self._some_of(checkpoint, base, self._grown)

  def _checksums(
    self,
    placements: Sequence[TensorLayout],
    stored: Mapping[str, Tensor],
    base: lora_base.TrainedBase,
    paths: Collection[str],
  ) -> dict[str, int]:
    """The checksums that the base's `paths` would have if they were loaded from these tensors."""
    specs = self._program.blueprint.held_in(base.dtypes).weights
    sums = {path: _Checksum(specs[path]) for path in paths}
    scattering.scatter(placements, stored, sums)
    return {path: summed.total for path, summed in sums.items()}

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
    if not _have(model.tensors, [at for at in placements if at.parts[0].path not in self._grown]):
      return False
    stored = published._tensors_to_load(model, self._export.depths)
    unused = stored.keys() - {placement.name for placement in placements}
    return not unused or (unused == {HEAD} and published.is_copy(stored, HEAD, EMBEDDING))


def _have(stored: Mapping[str, Tensor], placements: Iterable[TensorLayout]) -> bool:
  def fits(placement: TensorLayout) -> bool:
    tensor, dtype = stored[placement.name], np.dtype(placement.parts[0].spec.dtype)
    return tensor.shape == placement.shape and (tensor.dtype.kind in 'iu') == (dtype.kind in 'iu')

  return all(placement.name in stored and fits(placement) for placement in placements)


class _Checksum(Assembler):
  """Adds up the blocks that loading would store, and keeps none. Each host sees the whole."""

  def __init__(self, spec: WeightSpec) -> None:
    here, held = jax.sharding.SingleDeviceSharding(jax.local_devices()[0]), spec.held
    super().__init__(jax.ShapeDtypeStruct(held.stacked_shape, held.dtype, sharding=here), spec)
    self.total = 0

  def _write(self, devices: list[Any], box: Box, block: Any) -> None:
    self.total += host_checksum(np.asarray(block))
