"""Direct preference optimization."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from paxml_moe.base_task import BaseTask, Batch, Prediction
from paxml_moe.errors import check_choice, check_range
from paxml_moe.metrics import Mean, Statistic
from paxml_moe.tasks.documents import share_of_one, total_within

_STORED = ('ref_chosen_logps', 'ref_rejected_logps')


@dataclasses.dataclass(frozen=True)
class PreferenceTask(BaseTask):
  """The mean over pairs of -log σ(margin).

  The margin is beta * (chosen - rejected), where each term is that answer's log-probability under
  the model minus its log-probability under the reference.

  Attributes:
    reference: A frozen copy of the 'initial' model, the LoRA 'base', or log-probabilities that are
      'stored' in each record's `ref_chosen_logps` and `ref_rejected_logps`.
  """

  beta: float = 0.1
  reference: str = 'initial'

  reads_pairs: ClassVar[bool] = True

  def __post_init__(self) -> None:
    check_range('DPO_BETA', self.beta, above=0)
    check_choice('REFERENCE', self.reference, ('initial', 'base', 'stored'))

  @property
  def extra_fields(self) -> tuple[str, ...]:  # type: ignore[override]
    return _STORED if self.reference == 'stored' else ()

  @property
  def reads_base(self) -> bool:  # type: ignore[override]
    return self.reference == 'base'

  def target_losses(
    self, prediction: Prediction, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    pairs, signs = _pairs(batch), jnp.where(batch.segment_ids % 2, 1, -1)
    if self.reference == 'stored':
      gains, before = prediction.logprobs, batch.extras[_STORED[0]] - batch.extras[_STORED[1]]
    else:
      gains, before = prediction.logprobs - prediction.frozen[self.reference].logprobs, 0
    margins = self.beta * (total_within(signs * gains * batch.weights, pairs) - before)
    share = share_of_one(batch.weights, pairs)
    return -jax.nn.log_sigmoid(margins) * share, {
      'margin': Mean.of(margins, batch.weights * share),
      'preference_accuracy': Mean.of(margins > 0, batch.weights * share),
    }

  def imitation_weights(self, batch: Batch) -> jax.Array | None:
    """Those of the chosen answers."""
    return jnp.where(batch.segment_ids % 2, batch.weights, 0)

  def loss_normalizer(self, batch: Batch) -> jax.Array:
    return jnp.round((batch.weights * share_of_one(batch.weights, _pairs(batch))).sum())


def _pairs(batch: Batch) -> jax.Array:
  return (batch.segment_ids + 1) // 2
