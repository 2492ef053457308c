"""Takes tokens to a sorted buffer and back, through a ring of devices that all see all tokens."""

import dataclasses
import functools

import jax
from jax import Array

from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.plain import Kernels
from paxml_moe.kernels.experts.plan import Plan
from paxml_moe.kernels.experts.quantization import Quantizer


@dataclasses.dataclass(frozen=True)
class Ring:
  """`spread` and `collect` are each other's transpose, so gradients keep the tokens' layout.

  Attributes:
    kernels: What sorts and combines the rows.
    width: The model width D.
    three_d: Whether tokens come, go and travel in the 3D layout.
    axes: The mesh axes of the ring. With none, tokens stay on their device.
    token_quantizer: Quantizes the tokens that `spread` sends.
    gradient_quantizer: Quantizes what the gradient of `collect` sends.
  """

  kernels: Kernels
  width: int
  three_d: bool
  axes: tuple[str, ...] = ()
  token_quantizer: Quantizer | None = None
  gradient_quantizer: Quantizer | None = None

  def spread(self, tokens: Array, plan: Plan) -> Array:
    """From this device's tokens [n, ...] to its sorted rows [R, ...] of all devices' tokens."""
    return _spread(self, tokens, plan)

  def collect(self, rows: Array, plan: Plan) -> Array:
    """From sorted rows [R, ...] to this device's tokens [n, ...], summed over all devices."""
    return _collect(self, rows, plan)

  def all_gather(self, x: Array) -> Array:
    return jax.lax.all_gather(x, self.axes, tiled=True) if self.axes else x


def _gather(ring: Ring, quantizer: Quantizer | None, tokens: Array, plan: Plan) -> Array:
  dtype, scales = tokens.dtype, None
  if quantizer:
    tokens, scales = quantizer(tokens)
    scales = ring.all_gather(scales)
  three_d = ring.three_d or ring.kernels.needs_3d
  tokens = layout.convert(ring.all_gather(tokens), ring.width, three_d)
  return ring.kernels.gather(tokens, scales, plan, dtype)


def _combine(ring: Ring, rows: Array, plan: Plan) -> Array:
  tokens = layout.convert(ring.kernels.combine(rows, plan), ring.width, ring.three_d)
  return jax.lax.psum_scatter(tokens, ring.axes, tiled=True) if ring.axes else tokens


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _spread(ring: Ring, tokens: Array, plan: Plan) -> Array:
  return _gather(ring, ring.token_quantizer, tokens, plan)


_spread.defvjp(
  lambda ring, tokens, plan: (_gather(ring, ring.token_quantizer, tokens, plan), plan),
  lambda ring, plan, grad: (_combine(ring, grad, plan), None),
)

_collect = jax.custom_vjp(_combine, nondiff_argnums=(0,))
_collect.defvjp(
  lambda ring, rows, plan: (_combine(ring, rows, plan), plan),
  lambda ring, plan, grad: (_gather(ring, ring.gradient_quantizer, grad, plan), None),
)
