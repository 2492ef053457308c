"""The number of steps of a run whose length is in epochs or tokens, or of fine-tuning with none."""

import itertools
import logging
import math

from paxml_moe.config.job import Job
from paxml_moe.data.batch import ModelLimits
from paxml_moe.errors import UserError
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Record
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.model.initialization import is_pretrained
from paxml_moe.training.loop import phases, rollback
from paxml_moe.training.loop.resumption import TrainOptions

_log = logging.getLogger(__name__)
_DEFAULT_EPOCHS = 3
_STEPS, _EPOCHS = 'task.train.num_train_steps', 'datasets[0].num_epochs'
# The size of a corpus is estimated from its first batches, since all of it may take days to read.
_SAMPLE_BATCHES, _MOST_SAMPLE_TOKENS = 64, 2**25


def depends_on_data(job: Job) -> bool:
  """Whether the number of steps depends on the data, or on the batches that were trained so far."""
  return job.train_input.num_epochs is not None or bool(_budget(job)) or needs_default(job)


def with_length_from_data(
  job: Job, limits: ModelLimits, folder: JobFolder, options: TrainOptions
) -> Job:
  """The job with its NUM_TRAIN_STEPS set, if it `depends_on_data`."""
  rollbacks = rollback.Rollbacks(job, folder, options.rollback, options.skip_batches)
  saved = restore.newest_record(folder.checkpoints, rollbacks.step)
  if budget := _budget(job):
    return _with_rest_of(budget, job, saved) if saved else job
  if needs_default(job):
    begun = phases.start(job.train_input, limits, folder, saved, options.new_phase)
    job = _with_default(job, limits, saved, begun)
  if job.train_input.num_epochs is None:
    return job
  if 'NUM_TRAIN_STEPS' in job.overrides.given:
    raise UserError(
      'NUM_EPOCHS sets the length of this run, so NUM_TRAIN_STEPS has no effect. Leave it out, or '
      'set NUM_EPOCHS=None.'
    )
  begun = phases.start(job.train_input, limits, folder, saved, options.new_phase)
  if saved and not begun.is_new_phase and restore.data_changes(saved.data, begun.identity):
    return job  # The data has changed, so the trainer will refuse to resume.
  reader = begun.data.open(limits, [], begun.cursor)
  to_come = range(reader.batches + 1, reader.batches + reader.count_batches() + 1)
  skipped = sum(batch in to_come for batch in rollbacks.skipped)
  steps = len(to_come) - skipped + (saved.step if saved else 0)
  if not steps:
    raise UserError('The corpus has nothing to learn: LONG_EXAMPLES drops all of it.')
  _log.info('With NUM_EPOCHS=%g, NUM_TRAIN_STEPS is %d.', job.train_input.num_epochs, steps)
  return job.with_steps(steps)


def needs_default(job: Job) -> bool:
  """Whether this is a fine-tuning run with no length given. Jobs of old releases never are."""
  data, train = job.train_input, job.task.train
  return (
    job.conventions >= 3
    and is_pretrained(train.initial_weights)
    and not data.is_synthetic
    and data.num_epochs is None
    and job.has_default('NUM_TRAIN_STEPS', _STEPS)
    and train.num_train_steps == getattr(job.experiment, 'NUM_TRAIN_STEPS', None)
  )


def _budget(job: Job) -> int | None:
  return getattr(job.experiment, 'NUM_TOKENS', None) if 'NUM_TOKENS' in job.knobs_in_use else None


def _with_rest_of(budget: int, job: Job, saved: Record) -> Job:
  """Sets the steps anew if the batches so far were of another size than today's."""
  size = job.train_input.batch_size * job.train_input.seq_len
  if saved.tokens_seen in (0, saved.step * size):
    return job
  return job.with_steps(saved.step + max(-((saved.tokens_seen - budget) // size), 0))


def _with_default(job: Job, limits: ModelLimits, saved: Record | None, begun: phases.Start) -> Job:
  """Sets the length to three epochs, capped at the default steps. A resumed job keeps its own."""
  if saved and saved.step and not begun.is_new_phase:
    _log.info('No length is given, so the run keeps the one that it had.')
    if _EPOCHS in saved.settings:
      return job.with_derived({'NUM_EPOCHS': float(saved.settings[_EPOCHS])})
    return job.with_steps(int(saved.settings[_STEPS]))

  most, done = job.task.train.num_train_steps, saved.step if saved else 0
  steps, epochs = _estimate_steps(begun, limits, most), f'{_DEFAULT_EPOCHS} epochs'
  in_epochs = job.with_derived({'NUM_EPOCHS': _DEFAULT_EPOCHS}) if begun.data.has_epochs else job
  if steps > most:
    job, length = job.with_steps(done + most), f'{most} steps, as {epochs} would take more'
  elif in_epochs.train_input.num_epochs:  # A user's own datasets() may not read NUM_EPOCHS.
    job, length = in_epochs, epochs
  else:
    job = job.with_steps(done + steps)
    length = f'{steps} steps, which is about {epochs} of the data that repeats soonest'
  others = 'NUM_EPOCHS or NUM_TRAIN_STEPS' if begun.data.has_epochs else 'NUM_TRAIN_STEPS'
  _log.info('No length is given, so this fine-tuning takes %s. %s sets another.', length, others)
  return job


def _estimate_steps(begun: phases.Start, limits: ModelLimits, most: int) -> int:
  """Steps until any dataset of the mixture has had three epochs. It may give up past `most`."""
  data = begun.data
  # Every host reads the global batch, so that all compute the same length.
  reader = data.open(limits, None, begun.cursor)
  before = reader.most_epochs
  for steps in itertools.count(1):
    next(reader)
    # A streamed dataset's size is unknown, so its epoch count stays 0 until its first epoch ends.
    progress = reader.most_epochs - before
    is_enough = steps * data.batch_size * data.seq_len >= _MOST_SAMPLE_TOKENS
    if reader.most_epochs >= _DEFAULT_EPOCHS:
      break
    if progress and (is_enough or (steps >= _SAMPLE_BATCHES and not reader.has_stream)):
      return math.ceil(steps * (_DEFAULT_EPOCHS - before) / progress)
    if steps > most or (reader.most_epochs < 1 and steps * _DEFAULT_EPOCHS > most):
      return most + 1
    if is_enough:
      raise UserError(
        f'This fine-tuning run needs a length: its data has no end in the first {steps:,} steps. '
        'Set NUM_TRAIN_STEPS, or NUM_EPOCHS.'
      )
  return steps
