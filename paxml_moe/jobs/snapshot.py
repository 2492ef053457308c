"""Saves weights that are in memory as a job folder, outside any training loop."""

import dataclasses
from typing import Any

import numpy as np

from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job
from paxml_moe.data import reader
from paxml_moe.data.inputs import PackedInput
from paxml_moe.errors import UserError
from paxml_moe.jobs import lora_base
from paxml_moe.jobs.checkpoint import Checkpoint, Record
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saver import Saver
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.training.step.state import TrainState


def save(
  job: Job,
  program: Program,
  weights: Weights,
  folder: JobFolder,
  data: PackedInput,
  step: int,
  optimizer: Any = (),
  skipped_steps: int = 0,
  is_base_edited: bool = False,
) -> None:
  """Writes the job's config and one checkpoint, which has read no data.

  `data` gives the tokenizer and the chat template. An edited LoRA base is saved too.
  """
  identity = {'corpus': 'none, as it was saved from Python'}
  if (tokenizer := data.load_tokenizer()) is not None:
    identity['tokenizer'] = tokenizer.fingerprint
  unread = reader.new_cursor([{'shuffle': 0, 'lanes': {}}], 0, data.batch_size, [])
  model = model_identity(job.config.task.model)
  record = Record(
    model, identity, job.settings(), step, skipped_steps, 0, unread | data.conventions
  )
  record = dataclasses.replace(record, is_base_edited=is_base_edited)
  with folder.locked():
    if any(saved.step == step for saved in Checkpoint.all_at(folder.checkpoints)):
      raise UserError(f'{folder.path} has a checkpoint of step {step}. Name another folder.')
    base = () if is_base_edited else lora_base.secure(program, weights, folder)
    folder.write_config(job)
    with Saver(folder, job.task.train) as saver:
      saver.save(TrainState(np.int32(step), weights, optimizer, None), record, base)
