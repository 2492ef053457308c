"""The ring dispatch's collectives: an all-gather of tokens, and a reduce-scatter of results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.derivatives import with_transpose
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.params import Tokens
from paxml_moe.kernels.expert_mlp.unfused.mlp import Sorter
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.kernels.quantization import Quantizer


@dataclasses.dataclass(frozen=True)
class Ring:
  """The devices of the expert axis, each of which sees the tokens of all.

  `gather_tokens` and `scatter_results` are each other's transpose, apart from quantization.

  Attributes:
    kernels: The back end of each device's experts.
    width: The model width D.
    three_d: Whether tokens are [n, D / 128, 128] in place of [n, D].
    axes: The mesh axes of the ring. With none, tokens stay on their device.
    token_quantizer: Quantizes the tokens that `gather_tokens` sends.
    gradient_quantizer: Quantizes what the gradient of `scatter_results` sends.
  """

  kernels: Kernels
  width: int
  three_d: bool
  axes: tuple[str, ...] = ()
  token_quantizer: Quantizer | None = None
  gradient_quantizer: Quantizer | None = None

  def sorter(self, capacity: int) -> Sorter:
    gradient_dtype = self.gradient_quantizer.dtype if self.gradient_quantizer else None
    return Sorter(self.kernels, capacity, self.width, self.three_d, gradient_dtype)

  def gather_tokens(self, tokens: Array) -> Tokens:
    """From this device's tokens [n, ...] to those of all devices, [N, ...]."""
    if self.token_quantizer is None:
      return self._gather(tokens, None)
    # The gradient ignores the quantization: the straight-through estimator.
    gather = functools.partial(Ring._gather, quantizer=self.token_quantizer)
    return with_transpose(gather, Ring._scatter)(self, tokens)

  def scatter_results(self, results: Tokens) -> Array:
    """From each device's results [N, ...] to their sum for this device's tokens, [n, ...]."""
    if self.gradient_quantizer is None:
      return self._scatter(results)
    gather = functools.partial(Ring._gather, quantizer=self.gradient_quantizer)
    return with_transpose(Ring._scatter, gather)(self, results)

  def all_gather(self, x: Array) -> Array:
    return jax.lax.all_gather(x, self.axes, tiled=True) if self.axes else x

  def _gather(self, tokens: Array, quantizer: Quantizer | None) -> Tokens:
    if quantizer is None:
      return Tokens(self.all_gather(tokens))
    payload, scales = map(self.all_gather, quantizer(tokens))
    restored = payload.astype(jnp.float32) * layout.per_row(scales, payload)
    return Tokens(restored.astype(tokens.dtype), (payload, scales))

  def _scatter(self, results: Tokens) -> Array:
    values = results.values
    return jax.lax.psum_scatter(values, self.axes, tiled=True) if self.axes else values
