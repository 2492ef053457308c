"""Where a run's metrics go, beside the job folder's own logs."""

import dataclasses
import importlib.util
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from paxml_moe.errors import RunError, UserError


class MetricWriter(Protocol):
  """The part of `clu.metric_writers.MetricWriter` that a run calls, on process 0 alone.

  After a kill, the steps since the last checkpoint are written again.
  """

  def write_hparams(self, hparams: Mapping[str, Any]) -> None: ...

  def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None: ...

  def flush(self) -> None: ...

  def close(self) -> None: ...


class Run(NamedTuple):
  """The run that a metric writer is made for.

  Attributes:
    id: A name that is the same in every launch of this job folder.
    job_log_dir: The job folder's path or URL.
    local_dir: The job folder, or a local folder whose files are uploaded to it.
  """

  id: str
  job_log_dir: str
  local_dir: pathlib.Path


MakeWriter = Callable[[Run], MetricWriter]


@dataclasses.dataclass(frozen=True)
class WeightsAndBiases:
  """Makes a writer for Weights & Biases. Its own variables, such as WANDB_MODE, set the rest."""

  project: str

  def __post_init__(self) -> None:
    if not importlib.util.find_spec('wandb'):
      raise UserError("WANDB_PROJECT needs the wandb extra: pip install '.[wandb]'.")

  def __call__(self, run: Run) -> MetricWriter:
    import wandb

    name = run.job_log_dir.rpartition('/')[2]
    try:
      return _WandbWriter(wandb.init(project=self.project, id=run.id, name=name, resume='allow'))
    except wandb.errors.Error as error:
      kind = UserError if isinstance(error, wandb.errors.UsageError) else RunError
      raise kind(
        f'Weights & Biases did not start: {error} WANDB_MODE=offline needs no login.'
      ) from None


class _WandbWriter:
  def __init__(self, run: Any) -> None:
    # wandb's own step cannot go back, as ours does after a kill or a rollback.
    run.define_metric('*', step_metric='step')
    self._run = run

  def write_hparams(self, hparams: Mapping[str, Any]) -> None:
    self._run.config.update(hparams, allow_val_change=True)

  def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
    self._run.log({**scalars, 'step': step})

  def flush(self) -> None:
    """Does nothing, since wandb sends from a process of its own."""

  def close(self) -> None:
    self._run.finish()
