"""Small layers that wire others together, so that an unusual block needs no class of its own."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen as nn

from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.layers.linear import Linear
from paxml_moe.weights import Constant


class Chain(Layer):
  """Applies named layers one after another."""

  step_tpls: Mapping[str, Template]

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    for name, tpl in self.step_tpls.items():
      x = self.apply_child(name, tpl, x, ctx)
    return x


class Parallel(Layer):
  """Gives the same input to named layers, and adds their results."""

  branch_tpls: Mapping[str, Template]

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    results = (self.apply_child(name, tpl, x, ctx) for name, tpl in self.branch_tpls.items())
    return functools.reduce(operator.add, results)


class Gated(Layer):
  """sigmoid(w · x) * body(x), with one gate for each token of x [B, T, D]."""

  body_tpl: Template
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    gate = self.child('gate', self.linear_tpl)(x, (1,), (None,))
    return jax.nn.sigmoid(gate) * self.apply_child('body', self.body_tpl, x, ctx)


class FixedScale(Layer):
  """Multiplies by a stored scalar that is not trained. It starts at 1."""

  @nn.compact
  def __call__(self, x: Any) -> Any:
    return x * self.weight('scale', (1,), (None,), Constant(1), cast=x.dtype, role='buffer')
