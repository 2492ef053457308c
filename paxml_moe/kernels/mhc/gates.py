"""From a token's sums over its streams to the coefficients of a hyper-connection."""

import dataclasses
import operator
from collections.abc import Sequence

import jax
from jax import Array

from paxml_moe.kernels.mhc.tokens import total

Arrays = Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Gates:
  """Elementwise, on lists of arrays, so that a kernel can run it in its registers.

  Attributes:
    rate: k, the number of streams.
    width: D, the width of one.
    norm_epsilon: The epsilon of the norm over all k·D values.
    epsilon: Added to the weight with which each stream is read.
  """

  rate: int
  width: int
  norm_epsilon: float
  epsilon: float

  def __call__(self, projected: Arrays, squares: Array, scale: Arrays, bias: Arrays) -> list[Array]:
    """Maps M projections to k weights for reading, k for writing, and the matrix's logits."""
    pre, post, others = self._logits(projected, self._inverse_rms(squares), scale, bias)
    pre = [jax.nn.sigmoid(logit) + self.epsilon for logit in pre]
    return pre + [2 * jax.nn.sigmoid(logit) for logit in post] + others

  def gradients(
    self, projected: Arrays, squares: Array, scale: Arrays, bias: Arrays, grads: Arrays
  ) -> tuple[list[Array], Array, list[Array], list[Array]]:
    """The gradients of the four arguments, for each token, from the M gradients of the results."""
    factor = self._inverse_rms(squares)
    pre, post, _ = self._logits(projected, factor, scale, bias)
    d_bias = list(grads)
    for at, sigmoid in enumerate(map(jax.nn.sigmoid, pre + post)):
      d_bias[at] *= sigmoid * (1 - sigmoid) * (1 if at < self.rate else 2)
    groups = list(zip(scale, self._split(d_bias), self._split(projected), strict=True))
    d_projected = [grad * factor * alpha for alpha, grads, _ in groups for grad in grads]
    d_scale = [total(map(operator.mul, grads, values)) * factor for _, grads, values in groups]
    along = total(map(operator.mul, d_scale, scale))
    return d_projected, along * factor * factor * (-0.5 / (self.rate * self.width)), d_scale, d_bias

  def _inverse_rms(self, squares: Array) -> Array:
    return jax.lax.rsqrt(squares * (1 / (self.rate * self.width)) + self.norm_epsilon)

  def _logits(
    self, projected: Arrays, factor: Array, scale: Arrays, bias: Arrays
  ) -> list[list[Array]]:
    groups = zip(scale, self._split(projected), self._split(bias), strict=True)
    return [
      [value * factor * alpha + offset for value, offset in zip(values, offsets, strict=True)]
      for alpha, values, offsets in groups
    ]

  def _split(self, rows: Arrays) -> list[Arrays]:
    return [rows[: self.rate], rows[self.rate : 2 * self.rate], rows[2 * self.rate :]]
