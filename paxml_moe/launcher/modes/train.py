"""`--mode=train`."""

import logging
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.inference.sampling import Sampler
from paxml_moe.launcher.launch import Launch
from paxml_moe.tables import printable
from paxml_moe.training import loop

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  program, prompt = launch.program, launch.job.task.decode.sample_prompt
  if prompt is not None and launch.tokenizer is None:
    raise UserError('SAMPLE_PROMPT needs a TOKENIZER. Set one, or set SAMPLE_PROMPT=None.')
  _log.info('Training on %s, in %s.', launch.job.train_input.data, launch.folder.path)
  trained = loop.train(launch.job, program, launch.folder, launch.flags.enable_summary_writer)
  if prompt is not None and launch.tokenizer is not None:
    ids = launch.tokenizer.encode_prompt(prompt)
    (rollout,) = Sampler(program, launch.tokenizer)(trained.weights, [ids])
    _log.info('A sample:\n%s', printable(launch.tokenizer.decode(rollout.input_ids)))
  return {'step': trained.step, 'loss': trained.loss, 'eval_loss': trained.eval_loss}
