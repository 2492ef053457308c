"""Next-token prediction."""

import dataclasses

import jax

from paxml_moe.base_task import BaseTask
from paxml_moe.data.batch import Batch
from paxml_moe.metrics import Statistic


@dataclasses.dataclass(frozen=True)
class LanguageModelTask(BaseTask):
  """Cross-entropy on every target that the data does not mask."""

  @property
  def is_cross_entropy(self) -> bool:
    """False for a subclass that changes the loss, or adds one."""
    return not self.reads_temperatures and all(
      getattr(getattr(self, name), '__func__', None) is original
      for name, original in _OWN_LOSSES.items()
    )

  def token_losses(
    self, logprobs: jax.Array, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    return -logprobs, {}

  def imitation_weights(self, batch: Batch) -> jax.Array | None:
    return batch.weights


# LanguageModelTask's loss methods, saved at import so `is_cross_entropy` detects monkeypatching.
_OWN_LOSSES = {
  name: getattr(LanguageModelTask, name)
  for name in ('token_losses', 'target_losses', 'extra_losses')
}
