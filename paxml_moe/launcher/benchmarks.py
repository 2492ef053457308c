"""`--mode=eval --tasks=…`: lm-evaluation-harness's tasks, on the job's weights."""

import importlib.util
import logging
import os
from typing import Any

from paxml_moe.errors import UserError, suggest
from paxml_moe.launcher.launch import Launch

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  if importlib.util.find_spec('lm_eval') is None:
    raise UserError("--tasks needs lm-evaluation-harness: pip install '.[eval]'")
  os.environ['DISABLE_MULTIPROC'] = '1'  # It would fork this process, whose threads hold locks.
  import lm_eval.tasks

  from paxml_moe.inference.harness import HarnessModel

  flags, program = launch.flags, launch.program
  if launch.tokenizer is None or launch.tokenizer.vocab_size > program.blueprint.vocab_size:
    raise UserError("The tasks are text, so they need a TOKENIZER that has the model's vocabulary.")
  if flags.task_dir is not None and not os.path.isdir(flags.task_dir):
    raise UserError(f'--task_dir={flags.task_dir} is no folder.')
  # Listing the harness's own thousands takes a while, so that waits until one is named.
  tasks = lm_eval.tasks.TaskManager(include_path=flags.task_dir, include_defaults=False)
  if not set(flags.tasks) <= set(tasks.all_tasks):
    tasks = lm_eval.tasks.TaskManager(include_path=flags.task_dir)
  for name in set(flags.tasks) - set(tasks.all_tasks):
    raise UserError(f'The harness has no task {name!r}. {suggest(name, tasks.all_tasks)}')
  weights, step = launch.weights()
  try:
    found = lm_eval.simple_evaluate(
      HarnessModel(program, weights, launch.tokenizer),
      tasks=flags.tasks,
      task_manager=tasks,
      limit=flags.limit,
      num_fewshot=flags.num_fewshot,
      log_samples=False,
    )
  except OSError as error:
    raise UserError(f"Cannot read the tasks' data: {error}") from None
  _log.info('%s', lm_eval.utils.make_table(found))
  return {'step': step or 0, 'tasks': found['results']}
