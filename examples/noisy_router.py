"""Noisy top-k routing, with a noise that fades over the first thousand steps."""

import fiddle as fdl
import jax
from flax import linen as nn

from paxml_moe import experiment_registry, sharding
from paxml_moe.base_layer import Context, Layer, run_setting
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.layers.moe.balance import add_balance_loss
from paxml_moe.layers.moe.experts import Routing
from paxml_moe.weights import Normal


class NoisyRouter(Layer):
  num_experts: int
  top_k: int
  balance_loss_weight: float = run_setting()  # It may change when a job resumes.

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> Routing:
    shape = (x.shape[-1], self.num_experts)
    kernel = self.weight('kernel', shape, ('embed', 'expert_scores'), Normal(0.1))
    logits = sharding.einsum('btd,de->bte', x, kernel, out=('batch', 'length'))
    if ctx.training:
      scale = (1 - ctx.step / 1000).clip(0)[..., None]
      logits += scale * self.token_noise(jax.random.normal, [self.num_experts], ctx)
    ids = self.replayable(jax.lax.top_k(logits, self.top_k)[1], self.num_experts, ctx)
    shares = jax.nn.softmax(logits)
    add_balance_loss(self, ids, shares, ctx, self.balance_loss_weight, scope='batch')
    return Routing(ids, (jax.nn.one_hot(ids, self.num_experts) * shares[:, :, None]).sum(-1))


@experiment_registry.register
class NoisyMoe(MoeTransformer):
  def router(self, layer: int) -> fdl.Config:
    sizes = self.NUM_EXPERTS, self.EXPERTS_PER_TOKEN
    return fdl.Config(NoisyRouter, *sizes, self.BALANCE_LOSS_WEIGHT)
