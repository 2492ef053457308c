"""GRPO and GSPO: the clipped policy gradient, with options for its ratio and averaging."""

import dataclasses

import jax
import jax.numpy as jnp

from paxml_moe.base_task import Batch, Prediction
from paxml_moe.errors import UserError, check_choice, check_range
from paxml_moe.metrics import Mean, Statistic
from paxml_moe.tasks.documents import share_of_one, total_within
from paxml_moe.tasks.policy_gradient import PolicyGradientTask

CORRECTIONS = ('token_truncate', 'token_mask', 'sequence_truncate', 'sequence_mask')
_STORED = 'old_logprobs'


@dataclasses.dataclass(frozen=True)
class GroupPolicyTask(PolicyGradientTask):
  """GRPO's and GSPO's loss. The ratio r is the policy's probability over the old policy's.

  Attributes:
    ratio_of: Whether r is that of each 'token', or of its 'sequence', which is the exponential of
      the mean log-ratio.
    averaging: 'token' averages the loss over all tokens. 'sequence' averages within each sequence
      first. 'constant' divides each sequence's sum by the maximum number of sampled tokens.
    old_policy: Where the old log-probabilities come from: the 'current' policy, the 'sampler', or
      each record's `old_logprobs` ('stored').
    correction: Importance sampling: multiplies a loss by the old policy's probability over the
      sampler's, per token or per sequence. Above `correction_cap` it is truncated, or masked to 0.
    kl_weight: The weight of the KL penalty exp(d) - d - 1, where d is the reference's
      log-probability minus the policy's.
    reference: The reference policy: a frozen copy of the 'initial' model, or the LoRA 'base'.
  """

  ratio_of: str = 'token'
  averaging: str = 'token'
  old_policy: str = 'sampler'
  correction: str | None = None
  correction_cap: float = 3.0
  kl_weight: float = 0.0
  reference: str | None = None

  def __post_init__(self) -> None:
    super().__post_init__()
    check_choice('ratio_of', self.ratio_of, ('token', 'sequence'))
    check_choice('LOSS_AVERAGING', self.averaging, ('token', 'sequence', 'constant'))
    check_choice('OLD_POLICY', self.old_policy, ('current', 'sampler', 'stored'))
    check_choice('SAMPLER_CORRECTION', self.correction, (None, *CORRECTIONS))
    check_choice('REFERENCE', self.reference, ('initial', 'base') if self.kl_weight else (None,))
    check_range('SAMPLER_CORRECTION_CAP', self.correction_cap, above=0)
    check_range('KL_WEIGHT', self.kl_weight, at_least=0)
    if self.correction and self.old_policy == 'sampler':
      raise UserError('SAMPLER_CORRECTION has nothing to correct while OLD_POLICY is the sampler.')

  @property
  def extra_fields(self) -> tuple[str, ...]:  # type: ignore[override]
    return (_STORED,) if self.old_policy == 'stored' else ()

  @property
  def reads_base(self) -> bool:  # type: ignore[override]
    return self.reference == 'base'

  def target_losses(
    self, prediction: Prediction, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    self.check_rollouts(batch)
    logprobs, share = prediction.logprobs, share_of_one(batch.weights, batch.segment_ids)
    old = (
      batch.sampler_logprobs if self.old_policy == 'sampler' else jax.lax.stop_gradient(logprobs)
    )
    old = batch.extras[_STORED] if self.old_policy == 'stored' else old
    log_ratios = _on_targets(logprobs - old, batch)
    if self.ratio_of == 'sequence':
      log_ratios = total_within(log_ratios * batch.weights, batch.segment_ids) * share
    losses, statistics = self.clipped_losses(log_ratios, batch)
    if self.correction:
      factors = self._correction(_on_targets(old - batch.sampler_logprobs, batch), batch)
      losses, statistics['sampler_correction'] = losses * factors, Mean.of(factors, batch.weights)
    if self.reference:
      gaps = _on_targets(prediction.frozen[self.reference].logprobs - logprobs, batch)
      divergence = jnp.expm1(gaps) - gaps
      losses = losses + self.kl_weight * divergence
      statistics['kl'] = Mean.of(divergence, batch.weights)
    return losses * share if self.averaging == 'sequence' else losses, statistics

  def loss_normalizer(self, batch: Batch) -> jax.Array:
    if self.averaging == 'token':
      return batch.weights.sum()
    sequences = jnp.round((batch.weights * share_of_one(batch.weights, batch.segment_ids)).sum())
    return sequences * (self.decode.max_steps if self.averaging == 'constant' else 1)

  def _correction(self, log_ratios: jax.Array, batch: Batch) -> jax.Array:
    unit, _, treatment = (self.correction or '').partition('_')
    if unit == 'sequence':
      log_ratios = total_within(log_ratios * batch.weights, batch.segment_ids)
    ratios, cap = jnp.exp(log_ratios), self.correction_cap
    return jnp.where(ratios > cap, cap if treatment == 'truncate' else 0, ratios)


def _on_targets(values: jax.Array, batch: Batch) -> jax.Array:
  return jnp.where(batch.weights > 0, values, 0)
