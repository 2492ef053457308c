"""The mixture-of-experts feed-forward layer."""

import jax
from flax import linen as nn

from paxml_moe.base_layer import FACTS, Context, Layer, Template, template
from paxml_moe.errors import UserError
from paxml_moe.layers.moe.dispatch import RingDispatch


class MixtureOfExperts(Layer):
  """Maps x [B, T, D] to the sum of its routed experts' results and its shared expert's.

  Attributes:
    router_tpl: `router(x, ctx)` gives a `Routing`. It has a field `num_experts`.
    experts_tpl: Holds the weights.
    dispatch_tpl: Brings tokens and experts together. The choice does not change the result.
    shared_tpl: An expert that every token visits. With None there is no trace of one.
    expert_input_tpl: A step on x that the experts see and the router does not.
  """

  router_tpl: Template
  experts_tpl: Template
  dispatch_tpl: Template = template(RingDispatch)
  shared_tpl: Template | None = None
  expert_input_tpl: Template | None = None

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    router = self.child('router', self.router_tpl)
    routing = router(x, ctx)
    if self.is_mutable_collection(FACTS) and 'ids' not in self.get_variable(FACTS, 'router', {}):
      raise UserError(
        f'{type(router).__name__} must be a Layer that passes its ids through `self.replayable`, '
        'or padding would load experts and forced routes would be ignored.'
      )
    x = self.apply_child('expert_input', self.expert_input_tpl, x, ctx)
    experts = self.child('experts', self.experts_tpl)(x, router.num_experts, routing.ids.shape[-1])
    y = self.child('dispatch', self.dispatch_tpl)(x, routing, experts)
    if self.shared_tpl is not None:
      y += self.apply_child('shared', self.shared_tpl, x, ctx)
    return y
