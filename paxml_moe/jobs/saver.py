"""Writes checkpoints in the background, and prunes old ones."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import os
import pathlib
import socket
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from paxml_moe.base_task import Train
from paxml_moe.distributed import processes
from paxml_moe.errors import RunError, explaining_write_errors
from paxml_moe.hardware import host
from paxml_moe.jobs import array_chunks, read_back
from paxml_moe.jobs.checkpoint import (
  Checkpoint,
  Record,
  describe_arrays,
  describe_base,
  named_leaves,
)
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.orbax_library import orbax, orbax_path
from paxml_moe.jobs.ranking import Ranking
from paxml_moe.jobs.retention import Retention
from paxml_moe.model.model import Weights
from paxml_moe.training.step.state import TrainState
from paxml_moe.utils.formatting import format_bytes

_log = logging.getLogger(__name__)
_LONGEST_SAVE_SECONDS = 24 * 3600  # Orbax needs a timeout. The hang watchdog fires much sooner.


class Saver(contextlib.ExitStack):
  """Saves asynchronously. Older checkpoints are pruned only once a new one has been read back.

  The constructor removes what a killed run left unfinished. Exiting the context waits for the last
  write. Background writes run inside `watching()`, for the hang watchdog. `resumed` is the step of
  the checkpoint that the run resumed from, or 0. `ranking` tells the best checkpoints, and the
  caller keeps it current.
  """

  def __init__(
    self,
    folder: JobFolder,
    train: Train,
    watching: Callable[[], Any] = contextlib.nullcontext,
    resumed: int = 0,
    ranking: Ranking | None = None,
  ) -> None:
    super().__init__()
    self._folder, self._watching = folder, watching
    self._retention = Retention(folder.checkpoints, train, ranking or Ranking())
    self._writer, self._has_waited = array_chunks.Writer(folder.checkpoints), False
    self._checkpointer = _checkpointer(folder.checkpoints.is_in_bucket, self._writer)
    self._processes_here = processes.gather(name := socket.gethostname()).count(name)
    self._room()  # Reports a bad setting now, and not at the first save.
    processes.from_leader(self._remove_unfinished)
    processes.from_leader(self._retention.keep_earlier_choices)
    self._thread = self.enter_context(concurrent.futures.ThreadPoolExecutor(1, 'saver'))
    # The previous launch may have been killed between saving and pruning.
    self._background = self._thread.submit(self._prune, resumed)
    self.callback(self._wait)

  def save(
    self,
    state: TrainState,
    record: Record,
    base: Collection[str] = (),
    sampler: Weights | None = None,
  ) -> None:
    """Returns once the arrays are off the devices. Of a LoRA `base`, it saves only checksums.

    What the host has no room to keep is written before this returns.
    `sampler` holds the older weights that the next step's rollouts are sampled from, if any.
    """
    ocp = orbax()
    own = {path: weight for path, weight in state.weights.items() if path not in base}
    items = {'weights': own, 'optimizer': named_leaves(state.optimizer)}
    items |= {'sampler': sampler} if sampler else {}
    entries = {}
    for item, arrays in items.items():
      entries[item], is_finite = describe_arrays(arrays)
      if not is_finite:
        raise RunError(f'The state at step {record.step} is not finite, so it was not saved.')
    entries |= {'base': describe_base(state.weights, base)} if base else {}
    window = [] if state.recent is None else np.asarray(state.recent).tolist()
    recent = [row for row in window if np.isfinite(row).all()]
    record = dataclasses.replace(record, arrays=entries, recent=recent)
    request = ocp.args.Composite(
      record=ocp.args.JsonSave(record.to_json()),
      **{item: ocp.args.PyTreeSave(arrays) for item, arrays in items.items() if arrays},
    )
    self._wait()
    processes.from_leader(self._folder.confirm_lease)
    checkpoint = Checkpoint.at(self._folder.checkpoints, record.step)
    self._retention.note(record)
    self._writer.begin(room := self._room())
    with self._explaining_failure():
      self._checkpointer.save(orbax_path(checkpoint.path), args=request)
    if self._writer.waited and not self._has_waited:
      self._has_waited = True
      _log.info(
        'A save may use %s of host memory, so training waits while the other %s is written.',
        *map(format_bytes, (room, self._writer.waited)),
      )
    self._background = self._thread.submit(self._complete, checkpoint, record)

  def check(self) -> None:
    """Raises if a write in the background has failed."""
    if self._background.done():
      self._wait()

  def _room(self) -> int:
    """How many bytes of the state this process may keep on the host while they are written."""
    spare = max(host.available_memory_bytes() // 2 // self._processes_here, 1)
    return round(1e9 * host.number_in('PAXML_MOE_SAVE_GB', spare / 1e9, 'a number of gigabytes'))

  def _wait(self) -> None:
    with self._explaining_failure():
      self._background.result()

  def _complete(self, checkpoint: Checkpoint, record: Record) -> None:
    with self._watching():
      self._checkpointer.wait_until_finished()
      if not checkpoint.path.is_in_bucket and processes.is_leader():
        _flush_to_disk(pathlib.Path(checkpoint.path.key))
      read_back.verify(checkpoint, record)
      self._prune(record.step)

  @contextlib.contextmanager
  def _explaining_failure(self) -> Iterator[None]:
    try:
      # TensorStore reports a full disk as a ValueError.
      with explaining_write_errors(self._folder.checkpoints, ValueError):
        yield
    except RunError:
      if processes.is_leader() and not self._folder.checkpoints.is_in_bucket:
        self._remove_unfinished()  # The partial checkpoint may be what fills the disk.
      raise

  def _prune(self, verified: int) -> None:
    """Deletes old checkpoints. Only those up to step `verified`, which was read back, count."""
    for old in self._retention.outdated(verified) if processes.is_leader() else ():
      self._folder.confirm_lease()
      if not old.is_kept:
        old.remove()

  def _remove_unfinished(self) -> None:
    for path in self._folder.checkpoints.children():
      if Checkpoint(path).is_leftover:
        with contextlib.suppress(OSError):
          path.remove()


def _checkpointer(is_in_bucket: bool, writer: array_chunks.Writer) -> Any:
  ocp = orbax()
  modes = ocp.options.AtomicityMode
  atomicity = ocp.options.AtomicityOptions(modes.COMMIT_FILE if is_in_bucket else modes.AUTO)
  handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
  handlers.add('record', ocp.args.JsonSave, ocp.JsonCheckpointHandler())
  for item in ('weights', 'optimizer', 'sampler'):
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=writer.as_registry())
    handlers.add(item, ocp.args.PyTreeSave, handler)
  # The writer needs its folders at once. And if Orbax created them in the background and failed,
  # its writers would wait forever.
  options = ocp.AsyncOptions(_LONGEST_SAVE_SECONDS, create_directories_asynchronously=False)
  composite = ocp.CompositeCheckpointHandler(
    composite_options=ocp.CompositeOptions(atomicity_options=atomicity, async_options=options),
    handler_registry=handlers,
  )
  return ocp.AsyncCheckpointer(composite, async_options=options, atomicity_options=atomicity)


def _flush_to_disk(folder: pathlib.Path) -> None:
  """Fsyncs a checkpoint, so that a power cut cannot lose it after the old ones are pruned."""
  for path in [*folder.rglob('*'), folder, folder.parent]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
      with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        os.fsync(descriptor)  # Some file systems cannot fsync a folder.
    finally:
      os.close(descriptor)
