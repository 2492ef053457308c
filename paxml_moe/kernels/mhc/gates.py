"""From a token's sums over its streams to the coefficients of a hyper-connection."""

import dataclasses
import operator
from collections.abc import Sequence

import jax
from jax import Array

from paxml_moe.kernels.mhc.tokens import total

Arrays = Sequence[Array]
# The projection [M, k·D] in the streams' dtype, a scale for each group of logits, and the bias [M].
Weights = tuple[Array, Array, Array]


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

  def __call__(self, projected: Arrays, squares: Array, affine: Arrays) -> list[Array]:
    """Maps M projections to k weights for reading, k for writing, and the matrix's logits.

    `affine` holds a scale for each of those three groups, and then the M biases.
    """
    pre, post, others = self._logits(projected, self._inverse_rms(squares), affine)
    pre = [jax.nn.sigmoid(logit) + self.epsilon for logit in pre]
    return pre + [2 * jax.nn.sigmoid(logit) for logit in post] + others

  def gradients(
    self, projected: Arrays, squares: Array, affine: Arrays, grads: Arrays
  ) -> tuple[list[Array], Array, list[Array]]:
    """The gradients of the three arguments, for each token, from the M gradients of the results."""
    factor, scale = self._inverse_rms(squares), affine[:3]
    pre, post, _ = self._logits(projected, factor, affine)
    d_bias = list(grads)
    for at, sigmoid in enumerate(map(jax.nn.sigmoid, pre + post)):
      d_bias[at] *= sigmoid * (1 - sigmoid) * (1 if at < self.rate else 2)
    groups = list(zip(scale, self._split(d_bias), self._split(projected), strict=True))
    d_projected = [grad * factor * alpha for alpha, grads, _ in groups for grad in grads]
    d_scale = [total(map(operator.mul, grads, values)) * factor for _, grads, values in groups]
    d_squares = total(map(operator.mul, d_scale, scale)) * factor * factor
    return d_projected, d_squares * (-0.5 / (self.rate * self.width)), d_scale + d_bias

  def _inverse_rms(self, squares: Array) -> Array:
    return jax.lax.rsqrt(squares * (1 / (self.rate * self.width)) + self.norm_epsilon)

  def _logits(self, projected: Arrays, factor: Array, affine: Arrays) -> list[list[Array]]:
    groups = zip(affine[:3], self._split(projected), self._split(affine[3:]), strict=True)
    return [
      [value * factor * alpha + offset for value, offset in zip(values, offsets, strict=True)]
      for alpha, values, offsets in groups
    ]

  def _split(self, rows: Arrays) -> list[Arrays]:
    return [rows[: self.rate], rows[self.rate : 2 * self.rate], rows[2 * self.rate :]]
