"""One checkpoint on disk: two Orbax trees of arrays, and a record in JSON."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from paxml_moe.config.job import CONVENTIONS_PATH
from paxml_moe.distributed import processes
from paxml_moe.errors import RunError, UserError, explaining_write_errors, one_line, root_cause
from paxml_moe.jobs import array_chunks
from paxml_moe.jobs.array_chunks import Route
from paxml_moe.jobs.orbax_library import orbax, orbax_path
from paxml_moe.model.assembling import Assembler
from paxml_moe.model.loading import Arrays
from paxml_moe.sharding import ops
from paxml_moe.storage import Path

_log = logging.getLogger(__name__)
T = TypeVar('T')

FORMAT_VERSION = 1
_NAME = re.compile(r'checkpoint_(\d{8,})')
_COMMIT_FILE = 'commit_success.txt'  # The file that Orbax writes last.
_KEEP_FILE = 'keep.txt'
_PRUNED, _COPYING, _ORBAX_DRAFT = '.pruned', '.copying', '.orbax-checkpoint-tmp'
# Orbax's exceptions and TensorStore's status codes that mean a corrupt or missing file, as opposed
# to a read that failed and may succeed later.
_DAMAGE_KINDS = (FileNotFoundError, json.JSONDecodeError, UnicodeError, KeyError)
_DAMAGE_STATUS = re.compile(
  r'(NOT_FOUND|DATA_LOSS|OUT_OF_RANGE|INVALID_ARGUMENT|FAILED_PRECONDITION):'
)


class DamagedCheckpointError(RunError):
  """A checkpoint's files were read, and are corrupt. A failure to read is another error."""


@dataclasses.dataclass(frozen=True)
class Record:
  """All that a checkpoint holds beside its arrays.

  Attributes:
    model: The model's identity: the settings that must match for these weights to be valid.
    data: The identity of the training data, which `input_position` belongs to.
    settings: Every knob and config field, as text.
    step: How many steps have been taken.
    skipped_steps: How many of them were skipped because the loss or gradient was not finite.
    skipped_in_a_row: How many such steps in a row came last.
    input_position: The cursor of the training input.
    arrays: By item and name, each array's `shape`, `dtype` and `checksum`. The item 'base' is
      the frozen model under LoRA. Its arrays are not saved, but reloaded from their source.
    skipped_spikes: How many steps SKIP_SPIKES has skipped.
    recent: The recent losses and gradient norms that SKIP_SPIKES compares with.
    tokens_seen: The tokens in the batches of all steps, with padding. 0 in a record of release
      0.1.0 or 0.2.0, and so is `flops_seen`, the model FLOPs of those steps.
    held_out: The identity of the evaluation data. Empty if there is none, or if it is not known.
    ranked_since: Only evaluations after this step are compared with each other.
    is_extra: Whether the checkpoint was saved only because its evaluation is among the best.
    is_base_edited: Whether the base under LoRA differs from its source, and so is always saved.
  """

  model: dict[str, str]
  data: dict[str, str]
  settings: dict[str, str]
  step: int = 0
  skipped_steps: int = 0
  skipped_in_a_row: int = 0
  input_position: Any = None
  arrays: dict[str, dict[str, dict[str, Any]]] = dataclasses.field(default_factory=dict)
  skipped_spikes: int = 0
  recent: list[list[float]] = dataclasses.field(default_factory=list)
  tokens_seen: int = 0
  flops_seen: float = 0.0
  held_out: dict[str, str] = dataclasses.field(default_factory=dict)
  ranked_since: int = 0
  is_extra: bool = False
  is_base_edited: bool = False

  def to_json(self) -> dict[str, Any]:
    fields = json.loads(json.dumps(dataclasses.asdict(self)))
    return {'format_version': FORMAT_VERSION, 'digest': _digest(fields), **fields}

  def shapes(self, item: str) -> dict[str, tuple[int, ...]]:
    return {name: tuple(facts['shape']) for name, facts in self.arrays.get(item, {}).items()}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
  """A folder named for its step. Its items are 'weights', 'optimizer' and perhaps 'sampler'."""

  path: Path

  @classmethod
  def at(cls, parent: Path, step: int) -> 'Checkpoint':
    return cls(parent / f'checkpoint_{step:08d}')

  @classmethod
  def all_in(cls, parent: Path, up_to: int | None = None) -> list['Checkpoint']:
    """The finished checkpoints in a folder, newest first, except those after the step `up_to`."""
    finished = (found for found in map(cls, parent.children()) if found.is_finished)
    newest_first = sorted(finished, key=lambda found: -found.step)
    return [found for found in newest_first if up_to is None or found.step <= up_to]

  @classmethod
  def list_at(cls, place: Path, up_to: int | None = None) -> list['Checkpoint']:
    """`all_in` of a job folder or a folder of checkpoints, or the one checkpoint that is named."""
    if (place / 'weights').is_dir() and (place / 'record').is_dir():
      return [cls(place)]
    return cls.all_in(place / 'checkpoints', up_to) or cls.all_in(place, up_to)

  @classmethod
  def all_at(cls, place: Path, up_to: int | None = None) -> list['Checkpoint']:
    """`list_at` as process 0 sees it. Every process must call this."""
    keys = processes.from_leader(
      lambda: [found.path.key.removeprefix(place.key) for found in cls.list_at(place, up_to)]
    )
    return [cls(place / key.lstrip('/')) for key in keys]

  @property
  def is_finished(self) -> bool:
    """Whether the save completed. On a disk that is a final rename, in a bucket a commit file."""
    if not _NAME.fullmatch(self.path.name):
      return False
    return not self.path.is_in_bucket or (self.path / _COMMIT_FILE).exists()

  @property
  def is_leftover(self) -> bool:
    """Whether this is what remains of a save, a copy or a pruning that was cut short."""
    name = self.path.name
    is_marked = any(mark in name for mark in (_PRUNED, _COPYING, _ORBAX_DRAFT))
    return is_marked or (bool(_NAME.fullmatch(name)) and not self.is_finished)

  @property
  def step(self) -> int:
    return int(self.path.name.removeprefix('checkpoint_'))

  @property
  def is_kept(self) -> bool:
    return (self.path / _KEEP_FILE).exists()

  def keep(self, reason: str) -> None:
    """Protects the checkpoint from pruning. Raises an `OSError` if it is already deleted."""
    if reason not in (reasons := (self.path / _KEEP_FILE).read_text()):
      with (self.path / _KEEP_FILE).open('wb') as file:  # Unlike `write`, this creates no folder.
        file.write(f'{reasons}{reason}\n'.encode(errors='backslashreplace'))
    if self.path.is_in_bucket and not (self.path / _COMMIT_FILE).exists():
      raise FileNotFoundError(f'{self.path} has been pruned')

  def set_aside(self) -> None:
    """Renames a damaged checkpoint, so that its step can be written again."""
    names = (self.path.parent / f'damaged_{n}_{self.path.name}' for n in itertools.count(1))
    self.move_to(target := next(name for name in names if not name.exists()))
    _log.warning('The damaged checkpoint was set aside as %s.', target)

  def remove(self) -> None:
    """Invalidates the checkpoint and then deletes it, so that half of one is never loaded."""
    doomed = self.path
    if self.path.is_in_bucket:
      (self.path / _COMMIT_FILE).remove()
    else:
      os.rename(self.path.key, (doomed := self.path.parent / (self.path.name + _PRUNED)).key)
    doomed.remove()

  def copy_to(self, target: Path) -> None:
    """Copies the checkpoint, without its mark to keep it. Half of a copy is never loaded."""
    draft = target if target.is_in_bucket else target.parent / (target.name + _COPYING)
    draft.remove()
    for part in self.path.children():
      if part.name not in (_KEEP_FILE, _COMMIT_FILE):
        part.copy_to(draft / part.name, may_link=True)
    if self.read_record() is None:
      raise FileNotFoundError(f'{self.path} was pruned while it was copied')
    (draft / _COMMIT_FILE).write('')
    if draft != target:
      os.rename(draft.key, target.key)

  def move_to(self, target: Path) -> None:
    if self.path.is_in_bucket:
      self.path.copy_to(target)
      self.remove()
    else:
      target.parent.make_dir()
      os.rename(self.path.key, target.key)

  @functools.cached_property
  def record(self) -> Record:
    """The record, as process 0 reads it. Every process must ask for it."""
    return _parsed(self.path, processes.from_leader(self._record_text))

  def read_record(self) -> Record | None:
    """The record, read by this process alone. None if it is damaged."""
    with contextlib.suppress(DamagedCheckpointError):
      return _parsed(self.path, self._record_text())
    return None

  def batches_read(self) -> int:
    """How many batches the run had read. With a damaged record, as many as it had steps."""
    record = self.read_record()
    return (record.input_position or {}).get('batches', 0) if record else self.step

  def read_arrays(self, item: str, targets: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Reads arrays of an item into the targets' shardings and dtypes, and verifies checksums."""
    assemblers = {name: Assembler(target) for name, target in targets.items()}
    self.read_along(item, {name: [Route(assemblers[name])] for name in targets})
    return {name: assembler.finish() for name, assembler in assemblers.items()}

  def read_along(self, item: str, routes: Mapping[str, Sequence[Route]]) -> None:
    """Sends arrays of an item along their routes, a chunk at a time, and verifies checksums."""
    with contextlib.suppress(DamagedCheckpointError):
      return self._read_once(item, routes) if routes else None
    # The checkpoint looked damaged. Retry once: the read may have been faulty, or the index of the
    # arrays may be missing, which can be repaired.
    processes.from_leader(lambda: self._add_missing_index(item))
    return self._read_once(item, routes)

  def _add_missing_index(self, item: str) -> None:
    """Under a path with brackets, releases up to 0.2.0 wrote the arrays but not their index."""
    folder = self.path / item
    has_arrays = (folder / 'ocdbt.process_0' / 'manifest.ocdbt').exists()
    if has_arrays and not (folder / 'manifest.ocdbt').exists():
      _log.info('Adding the missing index of the arrays in %s.', folder)
      try:
        with explaining_write_errors(folder):
          orbax().PyTreeCheckpointHandler().finalize(orbax_path(folder))
      except ValueError as error:
        if not _means_corruption(error):  # Damage is reported by the read that follows.
          raise RunError(
            f'{folder} lacks its index, which cannot be written ({one_line(error)}). '
            'Copy the job to a folder that you can write to.'
          ) from None

  def _read_once(self, item: str, routes: Mapping[str, Sequence[Route]]) -> None:
    sums = []

    def read() -> str | None:
      """Returns the error's text if the files are corrupt, and None on success."""
      try:
        sums.extend(array_chunks.read(self.path / item, routes))
      except (MemoryError, jax.errors.JaxRuntimeError):
        raise
      except Exception as error:
        # Report corrupt arrays only if the checkpoint's metadata file can still be read. If not,
        # the storage may just be unmounted.
        if _means_corruption(error) and self._record_text():
          return one_line(error)
        raise self._unreadable(error) from None
      return None

    # Each process reads only its own shards. All must succeed before the checksums add up.
    if cause := next(filter(None, processes.gather(processes.together(read))), None):
      raise DamagedCheckpointError(f'its {item} cannot be read ({cause})')
    totals, counted = collections.Counter[str](), dict[Any, int]()
    for name, readers, checksum in itertools.chain(*processes.gather(sums)):
      totals[name] += checksum * ((name, *readers) not in counted)
      if counted.setdefault((name, *readers), checksum) != checksum:
        raise DamagedCheckpointError(f'{name} is not the same for all processes')
    for name in routes:
      if totals[name] % 2**32 != self.record.arrays[item][name]['checksum']:
        raise DamagedCheckpointError(f'{name} does not match its checksum')

  def _record_text(self) -> str:
    try:
      return (self.path / 'record' / 'metadata').read_text()
    except PermissionError as error:
      raise UserError(f'Cannot read {self.path}: {error.strerror or error}') from None
    except OSError as error:
      raise self._unreadable(error) from None

  def _unreadable(self, error: Exception) -> RunError:
    return RunError(
      f'Cannot read {self.path} ({one_line(error)}). That does not show it to be damaged, '
      'so nothing was changed. Run the same command again.'
    )


def from_newest(place: Path, load: Callable[[Checkpoint], T], up_to: int | None = None) -> T | None:
  """`load` of the newest checkpoint that is not damaged. None if there are no checkpoints.

  Checkpoints after the step `up_to` are ignored. Every process must call this.
  """
  checkpoints = Checkpoint.all_at(place, up_to)
  for checkpoint in checkpoints:
    try:
      return load(checkpoint)
    except DamagedCheckpointError as damage:
      _log.warning('%s IS DAMAGED, and is passed over: %s.', checkpoint.path, damage)
  if checkpoints:
    raise RunError(
      f'Every checkpoint in {place}{f" up to step {up_to}" * bool(up_to)} is damaged. Nothing was '
      'changed. To start again from step 0, add --rollback=0 or choose another --job_log_dir.'
    )
  return None


def _parsed(path: Path, text: str) -> Record:
  try:
    fields = json.loads(text)
    version, digest = fields.pop('format_version'), fields.pop('digest', None)
    if version > FORMAT_VERSION:
      raise UserError(
        f'{path} has format version {version}, but this release reads versions up to '
        f'{FORMAT_VERSION}. Upgrade paxml_moe.'
      )
  except (ValueError, KeyError, TypeError, AttributeError) as error:
    raise DamagedCheckpointError(f'its record is {"not valid" if text else "missing"}') from error
  if digest != _digest(fields):
    raise DamagedCheckpointError('its record has been altered')
  # Releases up to 0.2.0 did not record `CONVENTIONS`, the version of the defaults and training
  # behaviour. Theirs was 2.
  fields['settings'].setdefault(CONVENTIONS_PATH, '2')
  return Record(**fields)


def _means_corruption(error: BaseException) -> bool:
  cause = root_cause(error)
  return isinstance(cause, _DAMAGE_KINDS) or bool(_DAMAGE_STATUS.match(str(cause)))


def as_target(array: jax.Array, target: jax.ShapeDtypeStruct) -> jax.Array:
  if array.dtype == target.dtype:
    return array
  return ops.jit_onto(lambda x: ops.fetch(x).astype(target.dtype), target.sharding)(array)


def describe_arrays(arrays: Arrays) -> tuple[dict[str, dict[str, Any]], bool]:
  """Each array's entry in a record, and whether all values are finite."""
  checksums, finite = _computed(_inspect, arrays)
  facts = {
    name: {'shape': list(array.shape), 'dtype': array.dtype.name, 'checksum': int(checksums[name])}
    for name, array in arrays.items()
  }
  return facts, all(finite)


def describe_base(weights: Arrays, paths: Iterable[str]) -> dict[str, dict[str, Any]]:
  """Record entries for a LoRA base."""
  return describe_arrays({path: weights[path] for path in paths})[0]


def checksums_in(dtypes: Mapping[str, str], arrays: Arrays) -> dict[str, int]:
  """The checksums that some of the arrays would have in these dtypes. No array is copied."""

  def inspect(arrays: Arrays) -> Arrays:
    return _inspect({name: array.astype(dtypes[name]) for name, array in arrays.items()})[0]

  return jax.tree.map(int, _computed(inspect, {name: arrays[name] for name in dtypes}))


def _computed(reduce: Callable[[Arrays], Any], arrays: Arrays) -> Any:
  devices: set[Any] = {device for array in arrays.values() for device in array.sharding.device_set}
  options = ops.safe_schedule(devices)
  if any(device.platform == 'cpu' for device in devices):
    # That pass keeps a sum from fusing with its input, so every array would be copied for it.
    options = options | {'xla_disable_hlo_passes': 'tree_reduction_rewriter'}
  return jax.device_get(jax.jit(reduce, compiler_options=options)(arrays))


def _inspect(arrays: Arrays) -> tuple[Arrays, list[jax.Array]]:
  def checksum(array: jax.Array) -> jax.Array:
    # A wrapping sum of the bits, which is the same for any sharding.
    return array.view(f'uint{8 * array.itemsize}').sum(dtype=jnp.uint32)

  arrays = ops.fetch(arrays)
  return jax.tree.map(checksum, arrays), [jnp.isfinite(array).all() for array in arrays.values()]


def named_leaves(tree: Any) -> dict[str, Any]:
  """A tree such as an optimizer's state, flat and with names that do not depend on its classes."""
  leaves = jax.tree.leaves_with_path(tree)
  return {jax.tree_util.keystr(path, simple=True, separator='.'): leaf for path, leaf in leaves}


def _digest(fields: dict[str, Any]) -> str:
  return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
