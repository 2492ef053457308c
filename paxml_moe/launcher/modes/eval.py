"""`--mode=eval`."""

import logging
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.launcher.launch import Launch
from paxml_moe.training.evaluation import Evaluator

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  if launch.job.eval_input is None:
    raise UserError('There is nothing to evaluate on. Set EVAL_DATA.')
  evaluate = Evaluator(launch.program, launch.job.eval_input)
  pretrained = launch.job.task.train.initial_weights is not None
  if (loaded := launch.weights() if pretrained else launch.saved_weights()) is None:
    raise UserError(
      f'There is no checkpoint to evaluate in {launch.folder.path}. Train first, or give the '
      '--job_log_dir of a run.'
    )
  result = {'step': loaded.step or 0, 'eval_loss': evaluate(loaded.weights)}
  _log.info('step %(step)d: eval_loss %(eval_loss).4f', result)
  return result
