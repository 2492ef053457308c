"""The knobs for OBJECTIVE=dpo."""

from typing import Any

import fiddle as fdl

from paxml_moe.config.values import Amount
from paxml_moe.experiments.post_training.reference import WithReference
from paxml_moe.tasks.preferences import PreferenceTask


class PreferenceTraining(WithReference):
  """TRAIN_DATA has `chosen` and `rejected`. Both are packed into one sequence, with the prompt."""

  DPO_BETA: Amount = 0.1  # A higher beta keeps the model nearer to the reference model.

  def task(self) -> fdl.Config[Any]:
    task = super().task()
    fdl.update_callable(task, PreferenceTask)
    task.beta = self.DPO_BETA
    return self.with_reference(task)
