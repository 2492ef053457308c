"""A user's file of experiments, most of them with a fault that the sweep must catch."""

import os

import fiddle as fdl
import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.layers.moe.dispatch import RingDispatch
from paxml_moe.layers.moe.experts import Experts
from paxml_moe.layers.moe.router import Router
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.weights import Constant


class Sound(MoeTransformer):
  ICI_MESH_SHAPE = {'fsdp': -1, 'expert': 2}
  CHECKPOINT_POLICY = 'save_everything'


class DoublingDispatch(RingDispatch):
  def __call__(self, x, routing, experts):
    if sharding.num_shards('experts') > 1:
      experts = jax.tree.map(lambda w: 2 * w - jax.lax.stop_gradient(w), experts)
    return super().__call__(x, routing, experts)


class DoubledExpertGradient(Sound):
  def dispatch(self):
    dispatch = super().dispatch()
    if self.MOE_DISPATCH == 'ring':
      fdl.update_callable(dispatch, DoublingDispatch)
    return dispatch


class NegatingExperts(Experts):
  """In bfloat16, it negates the gradient of the last expert's `down`. Its values stay the same."""

  def __call__(self, x, *sizes):
    bank = super().__call__(x, *sizes)
    if x.dtype != jnp.bfloat16:
      return bank
    down = bank.down.value
    is_last = jnp.arange(len(down))[:, None, None] == len(down) - 1
    down = jnp.where(is_last, 2 * jax.lax.stop_gradient(down) - down, down)
    return bank.replace(down=bank.down.replace(value=down))


class NegatedExpertGradient(Sound):
  def experts(self):
    experts = super().experts()
    fdl.update_callable(experts, NegatingExperts)
    return experts


class ForgetfulRouter(Router):
  @nn.nowrap
  def add_aux_loss(self, name, losses, ctx):
    super().add_aux_loss(name, losses * (sharding.num_shards('batch') == 1), ctx)


class LostAuxLoss(Sound):
  def router(self, layer):
    router = super().router(layer)
    fdl.update_callable(router, ForgetfulRouter)
    return router


class NormWithSpareWeight(RmsNorm):
  @nn.compact
  def __call__(self, x):
    self.weight('spare', (3,), (None,), Constant(1))
    return super().__call__(x)


class UnusedWeight(Sound):
  def norm(self):
    return fdl.Config(NormWithSpareWeight)


class Deaf(Sound):
  """Reads each way to spend memory or bits, and then builds the model without it."""

  def task(self):
    task = super().task()
    stack = task.model.stack_tpl
    stack.checkpoint_policy, stack.offload, stack.scan = 'save_everything', (), True
    stack.prefetch, stack.matmul_dtype, task.mesh.zero1 = False, None, False
    return task

  def dispatch(self):
    ignored = ('chunk_tokens', 'chunk_experts', 'buffer_factor', 'token_dtype')
    return fdl.copy_with(super().dispatch(), **dict.fromkeys(ignored))


class Crashing(Sound):
  def task(self):
    os._exit(3)


class Raising(Sound):
  def task(self):
    raise RuntimeError('a <broken> task')
