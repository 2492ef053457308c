"""`--mode=train`."""

import logging
from typing import Any

import numpy as np

from paxml_moe.inference.sampling import Sampler
from paxml_moe.launcher.launch import Launch
from paxml_moe.tables import printable
from paxml_moe.training import loop

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  program, flags = launch.program, launch.flags
  prompt = _sample_prompt(launch)
  _log.info('Training on %s, in %s.', launch.job.train_input.data, launch.folder.path)
  trained = loop.train(
    launch.job, program, launch.folder, flags.enable_summary_writer, flags.profile_steps
  )
  if prompt is not None and launch.tokenizer is not None:
    (rollout,) = Sampler(program, launch.tokenizer)(trained.weights, [prompt])
    _log.info('A sample:\n%s', printable(launch.tokenizer.decode(rollout.input_ids)))
  return {'step': trained.step, 'loss': trained.loss, 'eval_loss': trained.eval_loss}


def _sample_prompt(launch: Launch) -> np.ndarray | None:
  """Its ids. That there can be no sample is no reason not to train."""
  if (text := launch.job.task.decode.sample_prompt) is None:
    return None
  ids = launch.tokenizer.encode_prompt(text) if launch.tokenizer else np.zeros(0)
  if len(ids) and ids.max() < launch.program.blueprint.vocab_size:
    return ids
  _log.warning('There will be no sample: TOKENIZER gives SAMPLE_PROMPT no ids that the model has.')
  return None
