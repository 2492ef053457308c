"""A LoRA job's frozen base model. Checkpoints save only its checksums, and a resume reloads it.

If the base came from another job, that job may train on, prune or roll back. So the checkpoint
that holds the base is found by its checksums, and is marked so that it is never pruned.
"""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.jobs.checkpoint import Checkpoint, as_target, describe_base, from_newest
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.jobs.warm_start import CheckpointWeights
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import WeightSource
from paxml_moe.model.model import Weights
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
  entries, blueprint = checkpoint.record.arrays['base'], program.blueprint
  # If the layers are now stacked differently, compare each weight's checksums summed over all
  # layers. A checksum is a sum of bits, so the total does not depend on the stacking.
  stored = program.model.stored.as_held()
  is_alike = SavedArrays(checkpoint, 'weights', stored).folding == stored.folding
  group: Callable[[str], str] = str if is_alike else in_any_layer
  dtypes = {group(path): entry['dtype'] for path, entry in entries.items()}
  paths = [path for path in blueprint.weights if group(path) in dtypes]

  def checksums(entries: _Entries) -> dict[str, int]:
    totals = dict.fromkeys(dtypes, 0)
    for path, entry in entries.items():
      totals[group(path)] = (totals[group(path)] + entry['checksum']) % 2**32
    return totals

  plain = [path for path in paths if not blueprint.weights[path].quantized]
  as_trained = blueprint.held_in({path: dtypes[group(path)] for path in plain})
  named, theirs = program.task.train.initial_weights, checksums(entries)
  for source in _candidates(named, entries):
    weights = program.loaded(as_trained.without(blueprint.adapter_paths), source)
    ours = checksums(describe_base(weights, paths))
    if not (changed := [name for name in theirs if ours[name] != theirs[name]]):
      held = program.abstract_state.weights
      return {path: as_target(weights[path], held[path]) for path in paths}
    del weights  # The devices may not have room for two base models at once.
  raise UserError(
    f'{checkpoint.path} holds adapters for other weights than those of {named or "this SEED"}: '
    f'{first_few(changed)} differ. Name the model that the run started from. To put the '
    f'adapters on this one, give a new --job_log_dir and --fdl.LORA_FROM={checkpoint.path}'
  )


def in_float32(named: WeightSource, blueprint: Blueprint, weights: Weights) -> Weights:
  """Reloads in float32 those of the base's `weights` that training held in lower precision."""
  base = blueprint.without(blueprint.adapter_paths)
  rounded = [path for path, spec in base.weights.items() if spec.is_low_precision]
  shardings: Any = {path: weights[path].sharding for path in base.weights}
  entries = describe_base(weights, base.weights)
  for source in _candidates(named, entries):
    loaded = source.load(base.held_in(dict.fromkeys(rounded, 'float32')), shardings)
    again = ({path: loaded[path].astype(weights[path].dtype)} for path in rounded)
    if all(describe_base(single, single).items() <= entries.items() for single in again):
      return {path: loaded[path] for path in rounded}
    del loaded
  _log.warning('%s no longer holds the base, so its rounded values are used.', named)
  return {}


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
  return isinstance(source, CheckpointWeights) or is_wrapper
