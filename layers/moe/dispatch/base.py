"""The base class of dispatches: their interface, settings and statistics."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.base_layer import Layer
from paxml_moe.context import TOKEN_AXES
from paxml_moe.errors import UserError
from paxml_moe.expert_parallel.overflow import Served
from paxml_moe.kernels import op_spec
from paxml_moe.layers.moe.experts import ExpertBank, Routing
from paxml_moe.metrics import Sum
from paxml_moe.templates import run_setting

FP8_SETTINGS = ('token_dtype', 'gradient_quantization')


class Dispatch(Layer):
  """Gives each token of x [B, T, D] the weighted sum of its experts' outputs.

  It reports `dropped_tokens`, the (token, expert) pairs that were left out, and
  `extra_dispatch_passes`. A setting that a dispatch cannot honour is an error.

  Attributes:
    token_dtype: An fp8 dtype for the all-gather of tokens, with one scale a token.
    gradient_quantization: 'rowwise' or 'fixed,<bound>' sends the result's gradient in fp8 too.
    buffer_factor: A device's buffer size, as a multiple of its balanced load. None is 2.
    drop_overflow: Drop what the first pass has no room for, instead of making further passes.
    chunk_tokens: How many of a device's tokens are dispatched at once. None is all.
    chunk_experts: How many of a device's experts are gathered and run at once. None is all.
  """

  token_dtype: str | None = None
  gradient_quantization: str | None = None
  buffer_factor: float | None = None
  drop_overflow: bool = False
  _: dataclasses.KW_ONLY
  chunk_tokens: int | None = run_setting(default=None)
  chunk_experts: int | None = run_setting(default=None)

  # Whether the dispatch sorts tokens by expert. The `chunk_*` fields and 8-bit matmuls need that.
  _sorts_rows: ClassVar[bool] = False
  _refuses: ClassVar[tuple[str, ...]] = ()  # Fields that this dispatch does not support.

  def __post_init__(self) -> None:
    if reasons := list(self._invalid_settings()):
      raise UserError(f'{type(self).__name__} cannot work: {" ".join(reasons)}')
    super().__post_init__()

  def __call__(self, x: jax.Array, routing: Routing, experts: ExpertBank) -> jax.Array:
    if (dtype := self._options().matmul_dtype) and not self._sorts_rows:
      reason = 'their dispatch does not sort tokens by expert'
      op_spec.select(op_spec.XlaOnlySpec('experts', f'not in {dtype}', reason))
    y, dropped, extra_passes = self._dispatch(x, routing, experts)
    self.add_summary('dropped_tokens', Sum(jnp.asarray(dropped, jnp.int32)))
    self.add_summary('extra_dispatch_passes', Sum(jnp.asarray(extra_passes, jnp.int32)))
    return sharding.constrain(y, TOKEN_AXES)

  @nn.nowrap
  def _dispatch(self, x: jax.Array, routing: Routing, experts: ExpertBank) -> Served:
    raise NotImplementedError

  @nn.nowrap
  def _invalid_settings(self) -> Iterator[str]:
    """A sentence for each setting that this dispatch cannot honour."""
    for name in self._refuses + (() if self._sorts_rows else ('chunk_tokens', 'chunk_experts')):
      if (value := getattr(self, name)) is not None and value is not False:
        is_fp8 = name in FP8_SETTINGS
        needed = 'the ring or ring_3d dispatch' if is_fp8 else 'a dispatch that sorts, such as ring'
        yield f'{name}={value!r} needs {needed}.'
