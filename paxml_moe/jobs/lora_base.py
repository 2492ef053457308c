"""A LoRA job's frozen base model. Checkpoints save only its checksums, and a resume reloads it.

If the base came from another job, that job may train on, prune or roll back. So the checkpoint
that holds the base is found by its checksums, and is marked so that it is never pruned.
"""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from jax.sharding import NamedSharding

from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.jobs.checkpoint import (
  Checkpoint,
  as_target,
  checksums_in,
  describe_base,
  from_newest,
)
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.jobs.warm_start import AveragedWeights, CheckpointWeights
from paxml_moe.model import quantizing
from paxml_moe.model.growing import GrownVocabulary
from paxml_moe.model.initialization import DrawnWeights, WeightSource
from paxml_moe.model.model import Weights
from paxml_moe.model.partial_loading import load_only
from paxml_moe.model.weight_names import in_any_layer
from paxml_moe.program import Program
from paxml_moe.storage import Path
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger(__name__)
_Entries = dict[str, dict[str, Any]]  # Each array's shape, dtype and checksum, by its path.


def secure(
  program: Program, weights: Weights, folder: JobFolder, is_new_job: bool = False
) -> Collection[str]:
  """Keeps the base's source from being pruned. Returns the paths that checkpoints may leave out.

  If the source cannot be protected, it returns none, so that each checkpoint saves the base too.
  For a new job it first checks that the adapters of LORA_FROM were trained on this base.
  """
  base, train = program.blueprint.base_paths, program.task.train
  source, adapters = train.initial_weights, train.initial_adapters if is_new_job else None
  if not (base and any(map(_reads_a_job, (source, adapters)))):
    return base
  entries = describe_base(weights, base)
  if isinstance(adapters, CheckpointWeights):
    _check_adapters(JobFolder(adapters.path).path, source, entries)
  if not _reads_a_job(source):
    return base

  def mark() -> bool:
    found = _holding(source, entries)
    try:
      for checkpoint in found:
        checkpoint.keep(f'It is the base of the LoRA job {folder.path}.')
        _log.info('The base, %s, is marked so that its job does not prune it.', checkpoint.path)
    except OSError as error:
      _log.warning('Cannot mark the base as needed: %s', error)
      return all(checkpoint.is_kept for checkpoint in found)
    return bool(found)

  if processes.from_leader(mark):
    return base
  _log.warning('The job that the base comes from may prune it, so each checkpoint holds it too.')
  return ()


def _check_adapters(path: Path, source: WeightSource | None, ours: _Entries) -> None:
  """Adapters may be put on another model on purpose, which only gets a warning.

  If INIT_FROM names the job that their base came from, and that job has trained on since, that is
  a mistake.
  """
  theirs = from_newest(path, lambda checkpoint: checkpoint.record.arrays.get('base', {})) or {}
  if _agree(ours, theirs):
    return
  problem = f'The adapters of {path} were trained on other weights than {source or "these"}.'
  found = _paths_holding(source, theirs)
  if found and isinstance(source, CheckpointWeights) and JobFolder(source.path).has_job:
    raise UserError(f'{problem} For their own base, set INIT_FROM={found[0]}.')
  _log.warning('%s', problem)


def read(checkpoint: Checkpoint, program: Program) -> Weights:
  """Loads the base under a LoRA checkpoint from its source, and checks its checksums."""
  held, base = program.abstract_state.weights, TrainedBase(checkpoint, program)
  weights = base.read()
  return {path: as_target(weights.pop(path), held[path]) for path in base.paths}


class TrainedBase:
  """The base that a checkpoint's adapters were trained on, as its checksums describe it.

  Attributes:
    is_in_checkpoint: Whether the checkpoint holds the base too, as training held it.
    paths: The paths of the base's weights in this program.
    packed: The paths of those that training held quantized, as this program would.
    dtypes: The dtype that training held each of the others in.
  """

  def __init__(self, checkpoint: Checkpoint, program: Program) -> None:
    self._checkpoint, self._program = checkpoint, program
    arrays, blueprint = checkpoint.record.arrays, program.blueprint
    stored = program.model.stored.as_held()
    # If the layers are now stacked differently, compare each weight's checksums summed over all
    # layers. A checksum is a sum of bits, so the total does not depend on the stacking.
    is_alike = SavedArrays(checkpoint, 'weights', stored).folding == stored.folding
    self._group: Callable[[str], str] = str if is_alike else in_any_layer
    self.is_in_checkpoint, groups = (
      not arrays.get('base'),
      {*map(self._group, blueprint.base_paths)},
    )
    self._entries = arrays.get('base') or {
      path: entry for path, entry in arrays['weights'].items() if self._group(path) in groups
    }
    dtypes = {self._group(path): entry['dtype'] for path, entry in self._entries.items()}
    self.paths = [path for path in blueprint.weights if self._group(path) in dtypes]
    self.packed = [path for path in self.paths if blueprint.weights[path].quantized]
    self.dtypes = {
      path: dtypes[self._group(path)] for path in self.paths if path not in self.packed
    }
    self._named = program.task.train.initial_weights
    if isinstance(self._named, GrownVocabulary):
      # New rows are means, whose last bits vary with the devices, so the tables are not compared.
      tables = {path for path, spec in blueprint.weights.items() if spec.axes[:1] == ('vocab',)}
      self._entries = {path: one for path, one in self._entries.items() if path not in tables}

  def read(self) -> Weights:
    """Loads the base from its source, as training held it."""
    for source in _candidates(self._named, self._entries):
      weights = self._as_trained(source)
      if not (changed := self._changed(self._checksums(weights))):
        return weights
      del weights  # The devices may not have room for two base models at once.
    raise self._refusal(changed)

  def in_float32(self) -> Weights:
    """Loads the base from its source, unrounded. Empty if the checkpoint's copy has to serve."""
    if self.packed or not self.is_in_checkpoint:
      return self._unrounded()
    specs = self._program.blueprint.unrounded().weights
    if any(jnp.dtype(dtype) != specs[path].dtype for path, dtype in self.dtypes.items()):
      with contextlib.suppress(UserError):
        return self._unrounded()
      _log.warning('%s no longer holds the base, so its rounded values are used.', self._named)
    return {}

  def some_in_float32(self, paths: Collection[str]) -> Weights:
    """Loads these weights, none of them `packed`, from the base's source, unrounded."""
    dtypes = {path: self.dtypes[path] for path in paths}
    for source in _candidates(self._named, self._entries):
      weights = load_unrounded(self._program, source, paths)
      if not (changed := self._changed(checksums_in(dtypes, weights))):
        return weights
    raise self._refusal(changed)

  def check(self, checksums: Mapping[str, int]) -> None:
    """Raises unless these checksums of some of `paths` are the base's."""
    if changed := self._changed(checksums):
      raise self._refusal(changed)

  def _unrounded(self) -> Weights:
    for source in _candidates(self._named, self._entries):
      # Only loading can pack the weights again. That copy is dropped before the next is loaded.
      if self.packed and (changed := self._changed(self._checksums(self._as_trained(source)))):
        continue
      weights = load_unrounded(self._program, source)
      if not (changed := self._changed(checksums_in(self.dtypes, weights))):
        return {path: weights[path] for path in self.paths}
      del weights
    raise self._refusal(changed)

  def _as_trained(self, source: WeightSource | None) -> Weights:
    blueprint = self._program.blueprint.held_in(self.dtypes)
    return self._program.loaded(blueprint.without(blueprint.adapter_paths), source)

  def _checksums(self, weights: Weights) -> dict[str, int]:
    return {path: entry['checksum'] for path, entry in describe_base(weights, self.paths).items()}

  def _changed(self, checksums: Mapping[str, int]) -> list[str]:
    """Which of the weights that have these checksums differ from the base's."""
    differences = collections.Counter[str]()
    for path, checksum in checksums.items():
      differences[self._group(path)] += checksum
    known = set()
    for path, entry in self._entries.items():
      if self._group(path) in differences:
        differences[self._group(path)] -= entry['checksum']
        known.add(self._group(path))
    return [name for name, change in differences.items() if name in known and change % 2**32]

  def _refusal(self, changed: list[str]) -> UserError:
    path = self._checkpoint.path
    return UserError(
      f'{path} holds adapters for other weights than those of {self._named or "this SEED"}: '
      f'{first_few(changed)} differ. Name the model that the run started from. To put the '
      f'adapters on this one, give a new --job_log_dir and --fdl.LORA_FROM={path}'
    )


def unrounded_shardings(program: Program) -> dict[str, NamedSharding]:
  specs, held = program.blueprint.weights.items(), program.shardings.weights
  return {path: quantizing.plain_sharding(spec, held[path]) for path, spec in specs}


def load_unrounded(
  program: Program, source: WeightSource | None, only: Collection[str] = ()
) -> Weights:
  """Loads the base, or `only` some of it, from `source`, whatever FROZEN_DTYPE says. No check."""
  base = program.blueprint.unrounded().without(program.blueprint.adapter_paths)
  shardings = unrounded_shardings(program)
  if only and (weights := load_only(only, source, base, shardings)):
    return weights
  source = source or DrawnWeights(program.task.train.seed)
  weights = source.load(base, {path: shardings[path] for path in base.weights})
  return {path: weights[path] for path in only or weights}


def _candidates(named: Any, entries: _Entries) -> Iterator[Any]:
  """The sources that may hold the base, with the likeliest first."""
  yield from (dataclasses.replace(named, path=path) for path in _paths_holding(named, entries))
  yield named


def _paths_holding(source: WeightSource | None, entries: _Entries) -> list[str]:
  return processes.from_leader(lambda: [str(found.path) for found in _holding(source, entries)])


def _holding(source: WeightSource | None, entries: _Entries) -> list[Checkpoint]:
  """The checkpoints of the source's job, rolled back or not, whose records agree with the base.

  Only arrays of the same shape and dtype compare: the base's matrices may have been rounded.
  """
  if not isinstance(source, CheckpointWeights):
    return []

  def agrees(checkpoint: Checkpoint) -> bool:
    arrays = record.arrays if (record := checkpoint.read_record()) else None
    return bool(arrays and not arrays.get('base') and _agree(entries, arrays['weights']))

  job = (named := JobFolder(source.path)).owner
  for places in [named.path], [job.checkpoints, *job.rolled_back.children()]:
    if found := [c for place in places for c in Checkpoint.list_at(place) if agrees(c)]:
      return found
  return []


def _agree(first: _Entries, second: _Entries) -> bool:
  """Whether the arrays that both have, in the same shape and dtype, have the same checksums."""
  return all(
    entry == second[path]
    for path, entry in first.items()
    if path in second and all(entry[key] == second[path][key] for key in ('shape', 'dtype'))
  )


def _reads_a_job(source: Any) -> bool:
  """Whether the source is a checkpoint, or wraps one, as upcycling does."""
  fields = dataclasses.fields(source) if dataclasses.is_dataclass(source) else ()
  is_wrapper = any(_reads_a_job(getattr(source, field.name)) for field in fields)
  return isinstance(source, CheckpointWeights | AveragedWeights) or is_wrapper
