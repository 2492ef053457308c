"""`paxml_moe.train`, and the run that it returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from paxml_moe.api import arguments, opening
from paxml_moe.api.calls import from_python
from paxml_moe.api.model import Model, Place
from paxml_moe.config import tree
from paxml_moe.config.job import Overrides
from paxml_moe.errors import UserError
from paxml_moe.hardware import heap, host
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import flags, main
from paxml_moe.launcher.launch import Launch, WeightsAtStep
from paxml_moe.sharding.mesh import MeshLayout
from paxml_moe.storage import Path
from paxml_moe.utils.formatting import finite_or_none

Callback = Callable[[dict[str, Any]], object]


def train(
  experiment: opening.Experiment | None = None,
  job_log_dir: Place | None = None,
  *,
  callbacks: Sequence[Callback] | Callback = (),
  verbose: bool = True,
  **settings: Any,
) -> 'Run':
  """Trains as the launcher does, and resumes if the job folder has a checkpoint.

  Args:
    experiment: A class, or its name. A job that resumes, or a branch, needs none.
    job_log_dir: The job folder. By default it is runs/<Class>.
    callbacks: Each is called with every step's line of metrics.jsonl, as a dict, up to two steps
      late. If one raises, the run saves and stops, and the error is raised again.
    verbose: Whether to show progress, or only warnings.
    **settings: Knobs, config paths, and the launcher's flags for training, such as `branch_from`
      and `mini`. TRAIN_DATA and EVAL_DATA may be lists of records or `datasets.Dataset`s.
  """
  own = {name: settings.pop(name) for name in list(settings) if flags.is_for_call('train', name)}
  with from_python(verbose, bool(own.get('trust_code'))):
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks)):
      raise UserError('Each of the callbacks must be a function, which takes a dict of metrics.')
    own = arguments.plain(own | {'exp': experiment, 'job_log_dir': job_log_dir})
    given = flags.of_call('train', Overrides(), callbacks=callbacks, **own)
    given.overrides = Overrides.of(arguments.knobs_of(settings, lambda: _job_folder(given)))
    with heap.reusing_freed_memory(not (host.has_tpu() or host.has_gpu())):
      result = main.run_mode(launch := main.launch_of(given))
    if changes := result.get('differences'):
      raise UserError(
        f'{launch.folder.path} holds a finished run with other settings:\n'
        f'{tree.abridged(changes)}\nTo train with these, give a new job_log_dir.'
      )
    if result['step'] > (asked := launch.job.task.train.num_train_steps):
      raise UserError(
        f'{launch.folder.path} holds a run of {result["step"]} steps, and this one has {asked}. '
        'Give a new job_log_dir.'
      )
    return Run(launch, result)


class Run(Model):
  """A finished run. As a `Model` it has the last step's weights, which it loads on first use.

  It stands for its job folder wherever a path is taken.

  Attributes:
    job_log_dir: The job folder.
    loss: The training loss of the last step.
    eval_loss: The held-out loss of the last step, or None.
    best_checkpoint: The path of the checkpoint with the best evaluation, or None.
  """

  def __init__(self, launch: Launch, result: dict[str, Any]) -> None:
    folder, best, self._last = launch.folder, result['best_step'], result['step']
    self.job_log_dir, self.loss, self.eval_loss = (
      str(folder.path),
      result['loss'],
      result['eval_loss'],
    )
    self.best_checkpoint = best and str(Checkpoint.at(folder.checkpoints, best).path)
    place = str(Checkpoint.at(folder.checkpoints, self._last).path) if self._last else None
    # Only plain values are kept of the launch, so that many runs hold no device memory.
    given = {'exp': launch.experiment_class, 'job_log_dir': place, 'mini': launch.flags.mini}
    overrides = Overrides().over(launch.flags.overrides)
    again = flags.of_call(opening.MODE, overrides, cpu_devices=len(launch.devices), **given)
    self._open = functools.partial(_open, again, launch.job.task.mesh, len(launch.devices))
    super().__init__(self._open_if_unchanged, launch.flags.trust_code)

  @property
  def step(self) -> int:
    return self._last

  @functools.cached_property
  def metrics(self) -> list[dict[str, Any]]:
    """A dict for each step, as in metrics.jsonl. A branch's begin with its trunk's."""
    rows = [row for row in JobFolder(self.job_log_dir).metrics.read() if row['step'] <= self._last]
    if self._last and [row['loss'] for row in rows[-1:]] != [finite_or_none(self.loss)]:
      raise UserError(f'{self.job_log_dir} no longer holds this run.')
    return rows

  @property
  def checkpoints(self) -> dict[int, str]:
    """The path of each checkpoint that the job folder holds now, by its step, oldest first."""
    found = Checkpoint.all_in(JobFolder(self.job_log_dir).checkpoints)
    return {checkpoint.step: str(checkpoint.path) for checkpoint in reversed(found)}

  def as_place(self) -> str:
    if '_opened' in vars(self) and self.weights.edited:
      raise UserError(
        f'The weights of {self.job_log_dir} were edited in memory. Give the path that save() '
        'returns, or job_log_dir for the run as it was trained.'
      )
    return self.job_log_dir

  def _open_if_unchanged(self) -> tuple[opening.LaunchOnMesh, WeightsAtStep]:
    _ = self.metrics  # Raises if another run has taken the folder.
    return self._open()

  def __fspath__(self) -> str:
    return self.job_log_dir

  def __repr__(self) -> str:
    losses = {name: getattr(self, name) for name in ('loss', 'eval_loss')}
    shown = ''.join(f', {name}={value:.4f}' for name, value in losses.items() if value is not None)
    return f'Run({self.job_log_dir!r}, step={self._last}{shown})'


def _open(given: Any, layout: MeshLayout, count: int) -> tuple[opening.LaunchOnMesh, WeightsAtStep]:
  launch = opening.LaunchOnMesh(given, layout, count)
  if launch.starts_afresh:
    return launch, launch.weights()
  if not launch.folder.path.exists():
    raise UserError(f'{launch.folder.path} is gone. For the newest checkpoint, call load().')
  return launch, launch.checkpoint_weights()


def _job_folder(given: Any) -> Path:
  """The job folder, which this settles if none was given."""
  if given.job_log_dir is None:
    launch = main.launch_of(given)
    given.job_log_dir = str(launch.folder_called(launch.experiment_class.__name__).path)
  return JobFolder(given.job_log_dir).path
