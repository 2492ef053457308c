"""The router: which experts a token visits, and with what weights."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.errors import check_choice
from paxml_moe.layers.moe.balance import add_balance_loss, report_load
from paxml_moe.layers.moe.choice import TopK
from paxml_moe.layers.moe.experts import Routing
from paxml_moe.metrics import Mean
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant, scaled_normal


def _log_sqrt_softplus(logits: jax.Array) -> jax.Array:
  # Below -20, softplus(x) is exp(x) to float32's precision, and would soon underflow.
  return 0.5 * jnp.where(logits < -20, logits, jnp.log(jax.nn.softplus(jnp.maximum(logits, -20))))


# Router scores are kept as logs, so that renormalizing the chosen experts' weights works even if
# their scores are tiny, as they can be when routing is replayed or fixed by token id.
_LOG_SCORES: dict[str, Callable[[jax.Array], jax.Array]] = {
  'softmax': jax.nn.log_softmax,
  'sigmoid': jax.nn.log_sigmoid,
  'sqrt_softplus': _log_sqrt_softplus,
}
_ABSENT = -1e30
_EACH = ('expert_scores',)


@dataclasses.dataclass(frozen=True)
class _NudgeTowardsBalance:
  """The bias update of auxiliary-loss-free balancing: overloaded experts go down, others up."""

  rate: float

  def __call__(self, bias: jax.Array, load: jax.Array) -> jax.Array:
    # sign(mean - load), computed exactly in integers from the mean's quotient and remainder.
    mean, rest = jnp.divmod(load.sum(-1, keepdims=True), load.shape[-1])
    return bias + self.rate * jnp.where(load == mean, jnp.sign(rest), jnp.sign(mean - load))


class Router(Layer):
  """Sends each token of x [B, T, D] to K of E experts. It computes in float32.

  The balance loss, the bias update and the load count the ids that were used, forced ones too, and
  never padding or a slot of -1.

  Attributes:
    num_experts: E, the number of routed experts.
    top_k: K, the number of experts that each token visits.
    scoring: 'softmax', 'sigmoid' or 'sqrt_softplus' of the logits. Scores become weights.
    renormalize: Makes a token's weights sum to 1, before `weight_scale`.
    weight_scale: Multiplies every weight.
    per_expert_scale: Learns a further factor for each expert.
    bias_update_rate: For auxiliary-loss-free balancing: a bias is added to the scores for the
      choice alone, and moves by this much each step towards an even load. None is no bias.
    balance_loss_weight: The weight of the load-balancing loss, E * sum(share of load * mean
      probability), which is 1 when even.
    z_loss_weight: The weight of the router z-loss, the squared log-sum-exp of the logits.
    input_tpl: A layer that is applied to x first, such as a norm.
    choice_tpl: Picks ids from ranks: the biased scores, or the scores' logs if there is no bias.
    balance_scope: The balance loss counts loads in each sequence ('row'), or in the 'batch'.
    use_logit_bias: Learns a bias on the logits.
    lora_tpl: Adds a LoRA adapter to the kernel.
  """

  num_experts: int
  top_k: int
  scoring: str = 'softmax'
  renormalize: bool = True
  weight_scale: float = 1.0
  per_expert_scale: bool = False
  bias_update_rate: float | None = run_setting(default=None)
  balance_loss_weight: float = run_setting(default=0.0)
  z_loss_weight: float = run_setting(default=0.0)
  init_std: float | None = run_setting(default=None)
  input_tpl: Template | None = None
  choice_tpl: Template = template(TopK)
  _: dataclasses.KW_ONLY
  balance_scope: str = run_setting(default='row')
  use_logit_bias: bool = False
  lora_tpl: Template | None = None

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> Routing:
    check_choice('router scoring', self.scoring, _LOG_SCORES)
    logits = self._logits(x, ctx)
    log_scores = _LOG_SCORES[self.scoring](logits)
    ids = self.child('choice', self.choice_tpl)(self._ranks(log_scores), self.top_k, ctx)
    ids = self.replayable(ids, self.num_experts, ctx)
    chosen = ids[..., None] == jnp.arange(self.num_experts)  # [B, T, K, E]
    self._watch_balance(logits, log_scores, ids, ctx)
    return Routing(ids, self._weights(log_scores, ids >= 0, chosen))

  def _logits(self, x: jax.Array, ctx: Context) -> jax.Array:
    dtype = x.dtype
    if self.input_tpl is not None:
      x = self.apply_child('input', self.input_tpl, x.astype(jnp.float32), ctx)
    # A lone renormalized weight is always 1, so only an auxiliary loss can then train the router.
    learns = (
      self.top_k > 1 or not self.renormalize or self.balance_loss_weight or self.z_loss_weight
    )
    role, init = 'trained' if learns else 'frozen', scaled_normal(x.shape[-1], self.init_std)
    shape = (x.shape[-1], self.num_experts)
    kernel = self.stored_weight('kernel', shape, ('embed', *_EACH), init, role=role)
    self.count_flops(2 * x.size * self.num_experts)
    logits = self._times_weight('btd,de->bte', x, 'kernel', kernel, exact_in=dtype)
    if self.lora_tpl is not None:
      logits += self.child('lora', self.lora_tpl)(x.astype(jnp.float32), kernel)
    if self.use_logit_bias:
      logits += self.weight('logit_bias', shape[1:], _EACH, Constant(0), role=role)
    return logits

  def _ranks(self, log_scores: jax.Array) -> jax.Array:
    log_scores = jax.lax.stop_gradient(log_scores)
    if self.bias_update_rate is None:
      return log_scores  # Ranking by log scores avoids the ties of a saturated sigmoid.
    update = _NudgeTowardsBalance(self.bias_update_rate) if self.bias_update_rate else None
    shape = (self.num_experts,)
    bias = self.weight('bias', shape, _EACH, Constant(0), role='buffer', update=update)
    return jnp.exp(log_scores) + bias

  def _weights(self, log_scores: jax.Array, used: jax.Array, chosen: jax.Array) -> jax.Array:
    log_weights = jnp.where(used, jnp.where(chosen, log_scores[:, :, None], 0).sum(-1), _ABSENT)
    weights = jax.nn.softmax(log_weights) if self.renormalize else jnp.exp(log_weights)
    if self.per_expert_scale:
      scales = self.weight('expert_scale', (self.num_experts,), _EACH, Constant(1))
      weights *= jnp.where(chosen, scales, 0).sum(-1)
    return jnp.where(used, weights * self.weight_scale, 0)

  def _watch_balance(
    self, logits: jax.Array, log_scores: jax.Array, ids: jax.Array, ctx: Context
  ) -> None:
    """Reports the router's entropy and load, and adds its auxiliary losses and bias signal."""
    log_probabilities = jax.nn.log_softmax(log_scores)
    probabilities = jnp.exp(log_probabilities)
    entropy = -(probabilities * log_probabilities).sum(-1)
    self.add_summary('router_entropy', Mean.of(entropy, ctx.token_mask))
    loads = report_load(self, ids, self.num_experts)
    if self.bias_update_rate:
      self.add_update_signal('bias', loads)
    add_balance_loss(self, ids, probabilities, ctx, self.balance_loss_weight, self.balance_scope)
    if self.z_loss_weight:
      size = jnp.square(jax.nn.logsumexp(logits, -1))
      self.add_aux_loss('router_z_loss', self.z_loss_weight * size, ctx)
