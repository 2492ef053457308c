"""Next-token prediction."""

import dataclasses

import jax

from paxml_moe.base_task import BaseTask
from paxml_moe.data.batch import Batch
from paxml_moe.metrics import Statistic


@dataclasses.dataclass(frozen=True)
class LanguageModelTask(BaseTask):
  """Cross-entropy on every target that the data does not mask."""

  def token_losses(
    self, logprobs: jax.Array, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    return -logprobs, {}
