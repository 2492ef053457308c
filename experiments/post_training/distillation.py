"""The knobs for OBJECTIVE=distillation, and the loading of its teacher."""

import functools
import itertools
import logging
from typing import Any

import fiddle as fdl

from paxml_moe.base_task import FrozenModel
from paxml_moe.config import knobs, tree
from paxml_moe.config.job import Job, Overrides
from paxml_moe.config.values import Amount
from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError, prefixed
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.experiments.training import LanguageModelExperiment
from paxml_moe.jobs import restore
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.warm_start import CheckpointWeights
from paxml_moe.model.initialization import DrawnWeights
from paxml_moe.tasks.distillation import DistillationTask
from paxml_moe.templates import instantiate

_log = logging.getLogger(__name__)
# The TEACHER for --mini: the student's architecture, initialized from another seed.
_RANDOM_TEACHER = '(drawn)'


class Distillation(LanguageModelExperiment):
  """Learns a teacher's distribution at every target."""

  TEACHER: str | None = None  # A hub name, a model's folder, a job folder or a checkpoint.
  DISTILLATION_WEIGHT: Amount = 0.5  # The divergence's share of the loss, against cross-entropy.
  DISTILLATION_TEMPERATURE: Amount = 1.0  # Divides the teacher's and the student's logits.
  DISTILLATION_BETA: Amount = 0.0  # 0 is KL(teacher‖student), 1 the reverse, and 0.5 the JSD.

  def task(self) -> fdl.Config[Any]:
    task = super().task()
    fdl.update_callable(task, DistillationTask)
    task.weight, task.beta = self.DISTILLATION_WEIGHT, self.DISTILLATION_BETA
    task.temperature = self.DISTILLATION_TEMPERATURE
    task.frozen_dtype = self.FROZEN_DTYPE
    if not (self.TEACHER and self.model_only):
      task.frozen_models, task.vocab_size = {'teacher': self.teacher()}, self._shared_vocab_size()
    return task

  def teacher(self) -> fdl.Config[FrozenModel]:
    """The teacher's model and weights. It computes in the student's dtype."""
    if not self.TEACHER:
      raise UserError('OBJECTIVE=distillation needs a TEACHER, named as HF_MODEL or INIT_FROM is.')
    if self.TEACHER == _RANDOM_TEACHER:
      return fdl.Config(FrozenModel, self.model(), fdl.Config(DrawnWeights, self.SEED ^ 1))
    job, weights = self._teacher
    model = tree.unshared(job.config.task.model)
    if 'FPROP_DTYPE' in knobs.names(type(self)) and 'fprop_dtype' in fdl.ordered_arguments(model):
      model.fprop_dtype = self.FPROP_DTYPE
    return fdl.Config(FrozenModel, model, weights)

  @functools.cached_property
  def _teacher(self) -> tuple[Job, fdl.Config[Any]]:
    """The job that defines the teacher's model, and the source of its weights."""
    with prefixed(f'TEACHER={self.TEACHER}:'):
      if (folder := JobFolder(self.TEACHER or '')).owner.has_job:
        recipe = folder.read_recipe()
        count = recipe.cpu_devices or 1
        job = Job.create(recipe.experiment, recipe.overrides, recipe.mini, count, model_only=True)
        return job, fdl.Config(CheckpointWeights, path=self.TEACHER)
      job = Job.create(HuggingFace, Overrides({'HF_MODEL': self.TEACHER}), num_devices=1)
      if (weights := job.config.task.train.initial_weights) is None:
        raise UserError('It has no weights.')
      return job, weights

  def _shared_vocab_size(self) -> int | None:
    """How many ids the divergence compares. None if the two vocabularies are the same."""
    if self.TEACHER in (None, _RANDOM_TEACHER):
      return None
    job, _ = self._teacher
    ours, theirs = self.TOKENIZER, job.config.datasets[0].tokenizer
    added = self._shared_template_tokens() if ours and theirs else 0
    sizes = {size for model in (self, job.experiment) if (size := getattr(model, 'VOCAB_SIZE', 0))}
    if not (ours and theirs) or (ours == theirs and len(sizes) < 2):
      return None
    student, teacher = map(tokenizers.load, (ours, theirs))
    problem = f"The teacher's tokenizer, {theirs}, gives ids other meanings than TOKENIZER."
    if 'bytes' in (ours, theirs):
      # Only warn: the default tokenizer, `bytes`, goes unused if the data is already token ids.
      if list(teacher.encode(problem)) != list(student.encode(problem)):
        _log.warning('%s That is right only if the data is token ids.', problem)
      return min(sizes) if len(sizes) > 1 and ours == theirs else None
    if not teacher.has_tokens_of(student):
      raise UserError(f'{problem} It needs every token of TOKENIZER, with the same id.')
    if len(sizes) < 2 and teacher.vocab_size == student.vocab_size:
      return None
    _log.info('The divergence is over the %d tokens of TOKENIZER.', student.vocab_size + added)
    return student.vocab_size + added

  def _shared_template_tokens(self) -> int:
    """How many of the tokens that CHAT_TEMPLATE adds are the teacher's too, with the same ids."""
    if not (self.CHAT_TEMPLATE or self.earlier_job()):
      return 0
    job, _ = self._teacher
    record = restore.peek_record(JobFolder(self.TEACHER or '').path)
    cursor = record.input_position if record else None
    teacher = job.train_input.continuing(cursor).load_tokenizer()
    assert teacher
    try:
      student = instantiate(self.input(self.TRAIN_DATA, 1, is_training=False)).load_tokenizer()
    except UserError:  # The input reports that, unless the job has kept a template that is gone.
      return len(teacher.new_tokens)
    new = enumerate(student.new_tokens, student.vocab_size - len(student.new_tokens))
    shared = [*itertools.takewhile(teacher.added_tokens.items().__contains__, new)]
    if unknown := student.new_tokens[len(shared) :]:
      _log.warning(
        'The teacher does not know %s by the id that CHAT_TEMPLATE gives it, and will misread '
        "chats. Use the teacher's TOKENIZER and CHAT_TEMPLATE.",
        unknown[0],
      )
    return len(shared)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {'TEACHER': _RANDOM_TEACHER}
