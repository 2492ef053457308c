"""Writes checkpoints in the background, and prunes old ones."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Iterator

from etils import epath

from paxml_moe import processes
from paxml_moe.base_task import Train
from paxml_moe.errors import RunError
from paxml_moe.jobs.checkpoint import Checkpoint, Record, describe_arrays, named_leaves
from paxml_moe.training.state import TrainState

_UNFINISHED = ('.orbax-checkpoint-tmp', '.pruned')


class Saver:
  """A checkpoint gets its name only once it is whole, and older ones go only after that."""

  def __init__(self, folder: epath.Path, train: Train) -> None:
    import orbax.checkpoint as ocp

    self._folder, self._train = folder, train
    options = ocp.AsyncOptions(timeout_secs=3600)
    self._checkpointer = ocp.AsyncCheckpointer(
      ocp.CompositeCheckpointHandler(), async_options=options
    )
    self._pruner = concurrent.futures.ThreadPoolExecutor(1, 'pruner')
    self._being_written: Checkpoint | None = None
    self._remove_unfinished()

  def save(self, state: TrainState, record: Record) -> None:
    """Returns once the arrays are off the devices."""
    import orbax.checkpoint as ocp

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
    self.finish()
    self._being_written = Checkpoint.at(self._folder, record.step)
    with self._explaining_failure():
      self._checkpointer.save(self._being_written.path, args=request)

  def check(self) -> None:
    """Raises if a write in the background has failed, and prunes if it has finished."""
    with self._explaining_failure():
      self._checkpointer.check_for_errors()
    if self._being_written is not None and self._being_written.path.exists():
      self._being_written = None
      self._pruner.submit(self._prune)

  def finish(self) -> None:
    with self._explaining_failure():
      self._checkpointer.wait_until_finished()
      self._pruner.submit(self._prune).result()

  @contextlib.contextmanager
  def _explaining_failure(self) -> Iterator[None]:
    try:
      yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
      self._remove_unfinished()
      good = Checkpoint.all_in(self._folder)
      full = any(sign in str(error) for sign in ('No space left', 'quota', 'File too large'))
      cause = 'the disk is full (no space left)' if full else str(error).partition('\n')[0][:300]
      raise RunError(
        f'Cannot write a checkpoint in {self._folder}: {cause}. '
        + (f'{good[0].path.name} is intact; the same command resumes from it.' if good else '')
      ) from error

  def _prune(self) -> None:
    keep, milestone = self._train.save_max_to_keep, self._train.save_keep_interval_steps
    if keep is None or not processes.is_leader():
      return
    for old in Checkpoint.all_in(self._folder)[keep:]:
      if milestone is None or old.step % milestone:
        # Renamed first, so that half of a checkpoint is never taken for one.
        doomed = old.path.with_name(f'{old.path.name}.pruned')
        old.path.rename(doomed)
        doomed.rmtree()

  def _remove_unfinished(self) -> None:
    if processes.is_leader() and self._folder.is_dir():
      for path in self._folder.iterdir():
        if any(mark in path.name for mark in _UNFINISHED):
          with contextlib.suppress(OSError):
            path.rmtree()
