"""The dense MLPs, with a gate and without."""

import jax
from flax import linen as nn

from paxml_moe.base_layer import Layer, Template, template
from paxml_moe.kernels.activations import Glu, Ungated
from paxml_moe.layers.linear import Linear


class GatedMlp(Layer):
  """down(activation(gate(x)) * up(x)) for x [B, T, D]. By default, SwiGLU."""

  hidden_dims: int
  activation: str = 'silu'
  activation_limit: float | None = None
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    gate, up = (
      self.child(name, self.linear_tpl)(x, (self.hidden_dims,), ('mlp',)) for name in ('gate', 'up')
    )
    hidden = Glu(self.activation, self.activation_limit)(gate, up)
    return self.child('down', self.linear_tpl)(hidden, x.shape[-1:], ('embed',), ('mlp',))


class UngatedMlp(Layer):
  """down(activation(up(x))) for x [B, T, D]. By default, with the squared ReLU."""

  hidden_dims: int
  activation: str = 'relu2'
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    up = self.child('up', self.linear_tpl)(x, (self.hidden_dims,), ('mlp',))
    hidden = Ungated(self.activation)(up)
    return self.child('down', self.linear_tpl)(hidden, x.shape[-1:], ('embed',), ('mlp',))
