"""The mixture-of-experts feed-forward layer."""

import dataclasses

import fiddle as fdl
import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.base_layer import Context, Layer, Template
from paxml_moe.base_layer.remat import ROUTED_OUTPUT
from paxml_moe.base_layer.variables import FACTS, ROUTES, SUMMARIES
from paxml_moe.errors import UserError, check_range
from paxml_moe.layers.moe.balance import EXPERT_LOAD, report_load, report_weights
from paxml_moe.layers.moe.dispatch import RingDispatch
from paxml_moe.layers.moe.experts import Routing
from paxml_moe.templates import run_setting


class MixtureOfExperts(Layer):
  """Maps x [B, T, D] to the sum of its routed experts' results and its shared expert's.

  Attributes:
    router_tpl: `router(x, ctx)` gives a `Routing`. It has a field `num_experts`.
    experts_tpl: Holds the routed experts' weights and maths.
    dispatch_tpl: Brings tokens and experts together. The choice does not change the result.
    shared_tpl: A shared expert, which every token visits, or None.
    expert_input_tpl: A layer that is applied to the experts' input, but not to the router's.
    router_jitter: In training, each element of the router's x is scaled by 1 ± up to this.
    lora_tpl: Adds LoRA adapters to the routed experts.
    latent_dims: Projects the routed experts' input down to this width, and their sum back up. The
      router and the shared expert still see all of x.
    latent_linear_tpl: Those two projections. It is set together with `latent_dims`.
  """

  router_tpl: Template
  experts_tpl: Template
  dispatch_tpl: Template = run_setting(default_factory=lambda: fdl.Config(RingDispatch))
  shared_tpl: Template | None = None
  expert_input_tpl: Template | None = None
  _: dataclasses.KW_ONLY
  router_jitter: float = run_setting(default=0.0)
  lora_tpl: Template | None = None
  latent_dims: int | None = None
  latent_linear_tpl: Template | None = None

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    router = self.child('router', self.router_tpl)
    routing = router(self._jittered(x, ctx), ctx)
    if self.is_mutable_collection(FACTS) and 'ids' not in self.get_variable(FACTS, 'router', {}):
      raise UserError(
        f'{type(router).__name__} must be a Layer that passes its ids through `self.replayable`, '
        'or padding would load experts and forced routes would be ignored.'
      )
    if EXPERT_LOAD not in self.get_variable(SUMMARIES, 'router', {}):
      report_load(router, routing.ids, router.num_experts)
    if self.is_mutable_collection(ROUTES):  # Only on request, so a training step pays nothing.
      report_weights(router, routing, router.num_experts)
    x = self.apply_child('expert_input', self.expert_input_tpl, x, ctx)
    if (self.latent_dims is None) != (self.latent_linear_tpl is None):
      raise UserError('MixtureOfExperts takes both latent_dims and latent_linear_tpl, or neither.')
    if self.latent_dims is None:
      y = self._routed(x, routing, router.num_experts)
    else:
      latent = self.child('to_latent', self.latent_linear_tpl)(x, (self.latent_dims,), (None,))
      # The next projection's weight gradient needs this sum, so a remat policy can save it.
      y = checkpoint_name(self._routed(latent, routing, router.num_experts), ROUTED_OUTPUT)
      y = self.child('from_latent', self.latent_linear_tpl)(y, x.shape[-1:], ('embed',), (None,))
    if self.shared_tpl is not None:
      y += self.apply_child('shared', self.shared_tpl, x, ctx)
    return y

  @nn.nowrap
  def _routed(self, x: jax.Array, routing: Routing, num_experts: int) -> jax.Array:
    experts = self.child('experts', self.experts_tpl)(x, num_experts, routing.ids.shape[-1])
    if self.lora_tpl is not None:
      experts = self.child('lora', self.lora_tpl)(experts, x, routing.ids.shape[-1])
    return self.child('dispatch', self.dispatch_tpl)(x, routing, experts)

  @nn.nowrap
  def _jittered(self, x: jax.Array, ctx: Context) -> jax.Array:
    check_range('ROUTER_JITTER', self.router_jitter, at_least=0, at_most=1)
    if not (self.router_jitter and ctx.training):
      return x
    # The noise is applied in float32, since bfloat16 has few values near 1.
    noise = self.token_noise(jax.random.uniform, x.shape[2:], ctx)
    return x.astype(jnp.float32) * (1 + self.router_jitter * (2 * noise - 1))
