"""A loss that keeps what the last block gives close to what the first one gave."""

import dataclasses

import fiddle as fdl
import jax.numpy as jnp

from paxml_moe import experiment_registry
from paxml_moe.base_task import Batch, Prediction
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.tasks.language_model import LanguageModelTask


@dataclasses.dataclass(frozen=True)
class SteadyTask(LanguageModelTask):
  drift_weight: float = 0.0
  reads_layer_outputs = True

  def extra_losses(self, prediction: Prediction, batch: Batch) -> dict[str, jnp.ndarray]:
    first, *_, last = prediction.layer_outputs.values()
    drift = jnp.square((last - first).astype(jnp.float32)).mean(-1)
    return {'drift_loss': self.drift_weight * drift}


@experiment_registry.register
class SteadyMoe(MoeTransformer):
  DRIFT_WEIGHT: float = 0.1  # Of the mean squared change across the stack.

  def task(self) -> fdl.Config:
    task = super().task()
    fdl.update_callable(task, SteadyTask)
    task.drift_weight = self.DRIFT_WEIGHT
    return task
