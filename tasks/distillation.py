"""Learning a teacher's distribution of the next token."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from paxml_moe.base_task import BaseTask, Batch, Prediction
from paxml_moe.errors import check_range
from paxml_moe.metrics import Mean, Statistic


@dataclasses.dataclass(frozen=True)
class DistillationTask(BaseTask):
  """weight * temperature² * divergence + (1 - weight) * cross-entropy, for each target.

  The teacher is the frozen model 'teacher'. Both models' logits are divided by the temperature.

  Attributes:
    beta: 0 is KL(teacher‖student), and 1 the reverse. In between it is the generalized
      Jensen-Shannon divergence, whose mixture gives the teacher this weight.
    vocab_size: Restricts the divergence to the ids below this, to leave out vocabulary padding.
      None uses all ids, so both models must then have the same vocabulary size.
  """

  weight: float = 0.5
  temperature: float = 1.0
  beta: float = 0.0
  _: dataclasses.KW_ONLY
  vocab_size: int | None = None

  def __post_init__(self) -> None:
    check_range('DISTILLATION_WEIGHT', self.weight, at_least=0, at_most=1)
    check_range('DISTILLATION_TEMPERATURE', self.temperature, above=0)
    check_range('DISTILLATION_BETA', self.beta, at_least=0, at_most=1)

  def target_losses(
    self, prediction: Prediction, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    temperatures = jnp.full_like(batch.weights, self.temperature)
    student, teacher = (
      model.readout.at_temperatures(temperatures)
      for model in (prediction, prediction.frozen['teacher'])
    )
    divergence = student.sum_over_vocabulary(self._term, teacher, size=self.vocab_size)
    entropy = -prediction.logprobs
    losses = self.weight * self.temperature**2 * divergence + (1 - self.weight) * entropy
    return losses, {
      'divergence': Mean.of(divergence, batch.weights),
      'cross_entropy': Mean.of(entropy, batch.weights),
    }

  def imitation_weights(self, batch: Batch) -> jax.Array | None:
    return batch.weights

  def _term(self, student: jax.Array, teacher: jax.Array) -> jax.Array:
    def kl(first: jax.Array, second: jax.Array) -> jax.Array:
      return jnp.exp(first) * (first - second)

    if self.beta in (0, 1):
      return kl(student, teacher) if self.beta else kl(teacher, student)
    mixture = jnp.logaddexp(teacher + math.log(self.beta), student + math.log1p(-self.beta))
    return self.beta * kl(teacher, mixture) + (1 - self.beta) * kl(student, mixture)
