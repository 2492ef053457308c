"""`--mode=tokenize`."""

import logging
from typing import Any

from paxml_moe.data.inputs import tokenize_corpus
from paxml_moe.errors import UserError
from paxml_moe.launcher.launch import Launch

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  if (task := launch.job.task).reads_pairs or task.rollouts:
    raise UserError('A tokenized folder has no place for pairs or prompts. Train on the files.')
  manifest = tokenize_corpus(launch.job.train_input, launch.flags.output)
  _log.info('Done. Train on it with --fdl.TRAIN_DATA=%s', launch.flags.output)
  return manifest
