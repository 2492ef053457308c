"""The decoder-only language model. Every family is this class with other templates."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.base_layer.variables import PARAMS, RANDOM, FullRank
from paxml_moe.errors import check_choice
from paxml_moe.kernels.vocabulary import Readout
from paxml_moe.layers.embedding import Head
from paxml_moe.layers.multi_token import context_ahead
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.templates import run_setting


class TransformerLm(Layer):
  """Embeds `ctx.token_ids`, runs the stack, and reads out the next token's distribution.

  Weights are stored in float32. Activations are in `fprop_dtype`, and each layer casts its weights
  to the dtype of its input.
  """

  embedding_tpl: Template
  stack_tpl: Template
  final_norm_tpl: Template | None = template(RmsNorm)
  head_tpl: Template = template(Head)
  # For hyper-connections: expands [B, T, D] to several residual streams, and reduces them again.
  expand_tpl: Template | None = None
  reduce_tpl: Template | None = None
  fprop_dtype: str = run_setting(default='bfloat16')
  _: dataclasses.KW_ONLY
  mtp_tpls: Sequence[Template] = ()  # Multi-token prediction: a layer for each extra token.
  # Under LoRA: globs over the names of weights, such as the embedding, that are trained in full.
  full_rank: Sequence[str] = run_setting(default=())
  mup: Any = run_setting(default=None)  # A `MuP`, which scales initializers and learning rates.

  @nn.compact
  def __call__(self, ctx: Context) -> Readout:
    check_choice('fprop_dtype', self.fprop_dtype, ('bfloat16', 'float32'))
    if self.full_rank:
      self.record('_full_rank', FullRank(tuple(self.full_rank)))
    if self.mup is not None:
      self.record('_mup', self.mup)
    embed, dtype = self.child('embedding', self.embedding_tpl), jnp.dtype(self.fprop_dtype)
    x, table = embed(ctx.token_ids, dtype)
    x = self.apply_child('expand', self.expand_tpl, x, ctx)
    x = self.apply_child('stack', self.stack_tpl, x, ctx)
    x = self.apply_child('reduce', self.reduce_tpl, x, ctx)
    x = self.apply_child('final_norm', self.final_norm_tpl, x, ctx)
    head = self.child('head', self.head_tpl)
    readout, further = head(x, table), []
    if ctx.detaches_mtp and self.mtp_tpls:
      x, embed, head = jax.lax.stop_gradient(x), _detached(embed), _detached(head)
      table = jax.lax.stop_gradient(table)
    for index, tpl in enumerate(self.mtp_tpls if ctx.training or ctx.runs_mtp else ()):
      ahead = context_ahead(ctx, index + 1)
      x = self.child(f'mtp_{index}', tpl)(x, embed(ahead.token_ids, dtype)[0], ahead)
      further.append(head(x, table))
    return readout.replace(further=tuple(further)) if further else readout


def _detached(child: nn.Module) -> Callable[..., Any]:
  """A bound child as a function that gives its weights no gradient."""
  weights = jax.lax.stop_gradient(child.variables.get(PARAMS, {}))
  rngs = {RANDOM: child.make_rng(RANDOM)}
  return functools.partial(child.clone(parent=None).apply, {PARAMS: weights}, rngs=rngs)
