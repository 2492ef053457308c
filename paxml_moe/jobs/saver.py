"""Writes checkpoints in the background, and prunes old ones."""

import concurrent.futures
import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Iterator

from paxml_moe.base_task import Train
from paxml_moe.errors import RunError
from paxml_moe.execution.state import TrainState
from paxml_moe.jobs.checkpoint import (
  Checkpoint,
  DamagedCheckpointError,
  Record,
  describe_arrays,
  named_leaves,
)
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.orbax_library import orbax
from paxml_moe.jobs.write_errors import explaining_write_errors
from paxml_moe.system import processes

_UNFINISHED = ('.orbax-checkpoint-tmp', '.pruned')


class Saver(contextlib.ExitStack):
  """A checkpoint gets its name only once it is whole, and older ones go only after that.

  Making one clears up after a run that was killed. Leaving it waits for the last write.
  """

  def __init__(self, folder: JobFolder, train: Train) -> None:
    super().__init__()
    ocp = orbax()
    self._folder, self._train = folder, train
    self._milestones: set[int] = set()
    # Were the folders made in the background, a failure there would leave the writers waiting.
    options = ocp.AsyncOptions(timeout_secs=3600, create_directories_asynchronously=False)
    self._checkpointer = ocp.AsyncCheckpointer(
      ocp.CompositeCheckpointHandler(), async_options=options
    )
    self._remove_unfinished()
    self._thread = self.enter_context(concurrent.futures.ThreadPoolExecutor(1, 'saver'))
    self._background = self._thread.submit(self._prune)
    self.callback(self._wait)

  def save(self, state: TrainState, record: Record) -> None:
    """Returns once the arrays are off the devices."""
    ocp = orbax()
    items = {'weights': state.weights, 'optimizer': named_leaves(state.optimizer)}
    described = {item: describe_arrays(arrays) for item, arrays in items.items()}
    if not all(finite for _, finite in described.values()):
      raise RunError(f'The state at step {record.step} is not finite, so it was not saved.')
    record = dataclasses.replace(
      record, arrays={item: facts for item, (facts, _) in described.items()}
    )
    request = ocp.args.Composite(
      record=ocp.args.JsonSave(record.to_json()),
      **{item: ocp.args.PyTreeSave(arrays) for item, arrays in items.items() if arrays},
    )
    self._wait()
    checkpoint = Checkpoint.at(self._folder.checkpoints, record.step)
    with self._explaining_failure():
      # `force` is for a bucket, where an unfinished checkpoint already has its name.
      self._checkpointer.save(checkpoint.path, args=request, force=not self._folder.is_local)
    self._background = self._thread.submit(self._complete, checkpoint)

  def check(self) -> None:
    """Raises if a write in the background has failed."""
    if self._background.done():
      self._wait()

  def _wait(self) -> None:
    with self._explaining_failure():
      self._background.result()

  def _complete(self, checkpoint: Checkpoint) -> None:
    self._checkpointer.wait_until_finished()
    if self._folder.is_local and processes.is_leader():
      _flush_to_disk(pathlib.Path(checkpoint.path))
    self._prune()

  @contextlib.contextmanager
  def _explaining_failure(self) -> Iterator[None]:
    try:
      # TensorStore reports a full disk as a ValueError.
      with explaining_write_errors(self._folder.checkpoints, ValueError):
        yield
    except RunError:
      self._remove_unfinished()
      raise

  def _prune(self) -> None:
    if (keep := self._train.save_max_to_keep) is None or not processes.is_leader():
      return
    for old in Checkpoint.all_in(self._folder.checkpoints)[keep:]:
      if not self._is_milestone(old):
        # Renamed first, so that half of a checkpoint is never taken for one.
        doomed = old.path.with_name(f'{old.path.name}.pruned')
        old.path.rename(doomed)
        doomed.rmtree()

  def _is_milestone(self, checkpoint: Checkpoint) -> bool:
    if checkpoint.step not in self._milestones:
      with contextlib.suppress(DamagedCheckpointError):
        if self._train.is_milestone(checkpoint.step) or checkpoint.read_record().is_milestone:
          self._milestones.add(checkpoint.step)
    return checkpoint.step in self._milestones

  def _remove_unfinished(self) -> None:
    if processes.is_leader() and self._folder.checkpoints.is_dir():
      for path in self._folder.checkpoints.iterdir():
        if any(mark in path.name for mark in _UNFINISHED):
          with contextlib.suppress(OSError):
            path.rmtree()


def _flush_to_disk(folder: pathlib.Path) -> None:
  """So that a power cut cannot take the new checkpoint after the old ones have gone."""
  for path in [*folder.rglob('*'), folder, folder.parent]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
      with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        os.fsync(descriptor)  # Some file systems cannot do this for a folder.
    finally:
      os.close(descriptor)
