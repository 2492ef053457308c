"""`--mode=eval --tasks=…`: lm-evaluation-harness's tasks, on the job's weights."""

import functools
import importlib.util
import logging
import os
from typing import Any

from paxml_moe.errors import UserError, one_line, prefixed, suggest
from paxml_moe.launcher.launch import Launch

_log = logging.getLogger(__name__)
# Hugging Face's variable that, when set to 1, lets tasks run generated code.
_CONSENT = 'HF_ALLOW_CODE_EVAL'


def run(launch: Launch) -> dict[str, Any]:
  if importlib.util.find_spec('lm_eval') is None:
    raise UserError("--tasks needs lm-evaluation-harness: pip install '.[eval]'")
  os.environ['DISABLE_MULTIPROC'] = '1'  # A fork by lm-eval could deadlock with JAX's threads.
  import lm_eval.tasks

  from paxml_moe.inference.harness import HarnessModel

  flags, program = launch.flags, launch.program
  if launch.tokenizer is None or launch.tokenizer.vocab_size > program.blueprint.vocab_size:
    raise UserError("The tasks are text, so they need a TOKENIZER that has the model's vocabulary.")
  if flags.task_dir is not None and not os.path.isdir(flags.task_dir):
    raise UserError(f'--task_dir={flags.task_dir} is no folder.')
  if flags.apply_chat_template:
    launch.tokenizer.chat_template()  # Raises if the tokenizer has no chat template.
  load = functools.cache(launch.weights)
  model = HarnessModel(program, lambda: load().weights, launch.tokenizer)

  class CheckedTasks(lm_eval.tasks.TaskManager):
    def load(self, task_list: Any) -> Any:
      # Check that the user allows unsafe tasks before loading any, as loading already runs code.
      for name in task_list:
        _check_consent(name, (self.task_index[name].cfg or {}).get('unsafe_code'))
      try:
        loaded = super().load(task_list)
      except (ImportError, OSError, ValueError) as error:
        raise UserError(f'Cannot load the tasks or their data: {one_line(error)}') from None
      for name, task in loaded['tasks'].items():
        _check_task(name, task, model)
      return loaded

  # Indexing the harness's thousands of built-in tasks is slow, so --task_dir is tried alone first.
  tasks = CheckedTasks(include_path=flags.task_dir, include_defaults=False)
  if not set(flags.tasks) <= set(tasks.all_tasks):
    tasks = CheckedTasks(include_path=flags.task_dir)
  for name in set(flags.tasks) - set(tasks.all_tasks):
    raise UserError(f'The harness has no task {name!r}. {suggest(name, tasks.all_tasks)}')
  found = lm_eval.simple_evaluate(
    model,
    tasks=flags.tasks,
    task_manager=tasks,
    limit=flags.limit,
    num_fewshot=flags.num_fewshot,
    apply_chat_template=flags.apply_chat_template,
    log_samples=False,
    confirm_run_unsafe_code=_may_run_code(),
  )
  _log.info('%s', lm_eval.utils.make_table(found))
  return {'step': load().step or 0, 'tasks': found['results']}


def _check_task(name: str, task: Any, model: Any) -> None:
  _check_consent(name, getattr(task, 'UNSAFE_CODE', False))
  with prefixed(f'The task {name} cannot run.'):
    if getattr(task, 'MULTIMODAL', False):
      raise UserError('It has images or sound, and the model reads only text.')
    if task.get_config('output_type') == 'generate_until':
      model.generation_settings(task.get_config('generation_kwargs') or {})


def _may_run_code() -> bool:
  return os.environ.get(_CONSENT) == '1'


def _check_consent(name: str, runs_code: bool | None) -> None:
  if runs_code and not _may_run_code():
    raise UserError(
      f'The task {name} runs code that the model writes, with no sandbox. To allow that, set '
      f'{_CONSENT}=1.'
    )
