"""One checkpoint on disk: two Orbax trees of arrays, and a record in JSON."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from paxml_moe.errors import UserError
from paxml_moe.jobs.orbax_library import orbax
from paxml_moe.system import processes

FORMAT_VERSION = 1
Arrays = dict[str, jax.Array]
_NAME = re.compile(r'checkpoint_(\d{8,})')


class DamagedCheckpointError(Exception):
  pass


@dataclasses.dataclass(frozen=True)
class Record:
  """All that a checkpoint holds beside its arrays.

  Attributes:
    model: The settings that the weights belong to.
    data: What the cursor belongs to.
    settings: The whole config.
    step: How many steps have been taken.
    skipped_steps: How many of them were not finite.
    skipped_in_a_row: How many of those came last.
    input_position: The cursor of the training input.
    arrays: By item and name, each array's `shape`, `dtype` and `checksum`.
  """

  model: dict[str, str]
  data: dict[str, str]
  settings: dict[str, str]
  step: int = 0
  skipped_steps: int = 0
  skipped_in_a_row: int = 0
  input_position: Any = None
  arrays: dict[str, dict[str, dict[str, Any]]] = dataclasses.field(default_factory=dict)

  def to_json(self) -> dict[str, Any]:
    fields = json.loads(json.dumps(dataclasses.asdict(self)))
    return {'format_version': FORMAT_VERSION, 'digest': _digest(fields), **fields}

  @property
  def is_milestone(self) -> bool:
    """As the run that wrote it was set, whatever a later one says."""
    interval = self.settings.get('task.train.save_keep_interval_steps', '')
    return interval.isdecimal() and self.step % int(interval) == 0

  def shapes(self, item: str) -> dict[str, tuple[int, ...]]:
    return {name: tuple(facts['shape']) for name, facts in self.arrays[item].items()}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
  """A folder named for its step. Its items are 'weights' and 'optimizer'."""

  path: epath.Path

  @classmethod
  def at(cls, parent: epath.Path, step: int) -> 'Checkpoint':
    return cls(parent / f'checkpoint_{step:08d}')

  @classmethod
  def all_in(cls, parent: epath.Path) -> list['Checkpoint']:
    """The finished ones, newest first."""
    found = [cls(path) for path in parent.iterdir()] if parent.is_dir() else []
    return sorted((one for one in found if one.is_finished), key=lambda one: -one.step)

  @classmethod
  def all_at(cls, place: epath.Path) -> list['Checkpoint']:
    """Newest first: those of a job folder or a folder of checkpoints, or the one named."""
    if (place / 'weights').is_dir() and (place / 'record').is_dir():
      return [cls(place)]
    return cls.all_in(place / 'checkpoints') or cls.all_in(place)

  @property
  def is_finished(self) -> bool:
    """A file system gives a checkpoint its name last. In a bucket, Orbax adds a mark instead."""
    mark = self.path / 'commit_success.txt' if '://' in str(self.path) else self.path
    return bool(_NAME.fullmatch(self.path.name)) and mark.exists()

  @property
  def step(self) -> int:
    return int(self.path.name.removeprefix('checkpoint_'))

  def read_record(self) -> Record:
    try:
      fields = json.loads((self.path / 'record' / 'metadata').read_text())
      version, digest = fields.pop('format_version'), fields.pop('digest', None)
      if version > FORMAT_VERSION:
        raise UserError(
          f'{self.path} has format version {version}, but this release reads versions up to '
          f'{FORMAT_VERSION}. Upgrade paxml_moe.'
        )
    except PermissionError as error:
      raise UserError(f'Cannot read {self.path}: {error.strerror}.') from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
      raise DamagedCheckpointError(f'its record cannot be read ({error})') from error
    if digest != _digest(fields):
      raise DamagedCheckpointError('its record has been altered')
    return Record(**fields)

  def read_arrays(self, item: str, targets: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Some arrays of an item, in the targets' shardings and dtypes, after a check of each."""
    if not targets:
      return {}
    ocp, saved = orbax(), self.read_record().arrays[item]
    as_saved = {name: target.update(dtype=saved[name]['dtype']) for name, target in targets.items()}
    request = ocp.args.PyTreeRestore(
      as_saved,
      restore_args=ocp.checkpoint_utils.construct_restore_args(as_saved),
      partial_restore=len(as_saved) < len(saved),
    )
    cause = None
    try:
      arrays = ocp.PyTreeCheckpointHandler().restore(self.path / item, args=request)
    except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
      raise  # Trouble with this machine, not with the files.
    except Exception as error:
      cause = repr(error.__cause__ or error)[:200]
    # A process reads only its own pieces, and the checksums need every process.
    if cause := next(filter(None, processes.gather(cause)), None):
      raise DamagedCheckpointError(f'its {item} cannot be read ({cause})')
    for name, facts in describe_arrays(arrays)[0].items():
      if facts != saved[name]:
        raise DamagedCheckpointError(f'{name} does not match its checksum')
    return {name: array.astype(targets[name].dtype) for name, array in arrays.items()}


def describe_arrays(arrays: Arrays) -> tuple[dict[str, dict[str, Any]], bool]:
  """Each array's entry in a record, and whether all values are finite."""
  checksums, finite = jax.device_get(_inspect(arrays))
  facts = {
    name: {'shape': list(array.shape), 'dtype': array.dtype.name, 'checksum': int(checksums[name])}
    for name, array in arrays.items()
  }
  return facts, all(finite)


@jax.jit
def _inspect(arrays: Arrays) -> tuple[Arrays, list[jax.Array]]:
  def checksum(array: jax.Array) -> jax.Array:
    # A wrapping sum of the bits, which is the same for any sharding.
    return array.view(f'uint{8 * array.itemsize}').sum(dtype=jnp.uint32)

  return jax.tree.map(checksum, arrays), [jnp.isfinite(array).all() for array in arrays.values()]


def named_leaves(tree: Any) -> dict[str, Any]:
  """A tree such as an optimizer's state, flat and with names that do not depend on its classes."""
  leaves = jax.tree.leaves_with_path(tree)
  return {jax.tree_util.keystr(path, simple=True, separator='.'): leaf for path, leaf in leaves}


def _digest(fields: dict[str, Any]) -> str:
  return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
