"""The transformer block, and the plain residual connection."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.context import HIDDEN_AXES
from paxml_moe.layers.dropout import Dropout
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.templates import run_setting

Branch = Callable[[jax.Array], jax.Array]


class Residual(Layer):
  """x + branch(x)."""

  def __call__(self, x: jax.Array, branch: Branch, ctx: Context) -> jax.Array:
    return x + branch(x)


class Block(Layer):
  """A mixer (such as attention) and a feed-forward layer, each as x + post_norm(layer(norm(x))).

  Any template but the residual may be None. The residual layer decides what passes
  between blocks, and calls each branch on an array [B, T, D]. If it passes something other than an
  array, that needs a method `as_hidden()` for tasks that read the layers' outputs.
  """

  mixer_tpl: Template | None
  ffn_tpl: Template | None
  mixer_norm_tpl: Template | None = template(RmsNorm)
  ffn_norm_tpl: Template | None = template(RmsNorm)
  mixer_post_norm_tpl: Template | None = None
  ffn_post_norm_tpl: Template | None = None
  residual_tpl: Template = template(Residual)
  output_tpl: Template | None = None
  _: dataclasses.KW_ONLY
  branch_dropout: float = run_setting(default=0.0)  # The dropout rate on each branch's output.
  branch_scale: float = 1.0  # Multiplies each branch's output before it joins the residual.
  input_tpl: Template | None = None  # Applied to the block's input, as `output_tpl` to its output.

  @nn.compact
  def __call__(self, x: Any, ctx: Context) -> Any:
    halves = {
      'mixer': (self.mixer_norm_tpl, self.mixer_tpl, self.mixer_post_norm_tpl),
      'ffn': (self.ffn_norm_tpl, self.ffn_tpl, self.ffn_post_norm_tpl),
    }

    def branch(name: str, x: jax.Array) -> jax.Array:
      norm_tpl, tpl, post_norm_tpl = halves[name]
      y = self.apply_child(f'{name}_norm', norm_tpl, x, ctx)
      y = checkpoint_name(self.apply_child(name, tpl, y, ctx), f'{name}_output')
      y = self.apply_child(f'{name}_post_norm', post_norm_tpl, y, ctx)
      if self.branch_scale != 1:
        y *= self.branch_scale
      if self.branch_dropout:
        y = self.child(f'{name}_dropout', Dropout(self.branch_dropout, parent=None))(y, ctx)
      return sharding.constrain(y.astype(x.dtype), HIDDEN_AXES)

    x = self.apply_child('input', self.input_tpl, x, ctx)
    for name, (_, tpl, _) in halves.items():
      if tpl is not None:
        residual = self.child(f'{name}_residual', self.residual_tpl)
        x = residual(x, functools.partial(branch, name), ctx)
    return self.apply_child('output', self.output_tpl, x, ctx)
