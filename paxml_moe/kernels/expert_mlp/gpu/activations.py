"""Activations and their gradients, spelt out. Mosaic GPU cannot lower JAX's own gradients."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.activations import Glu, Ungated

_WithSlope = tuple[Array, Array]
_WithPullback = tuple[Array, Callable[[Array], tuple[Array, ...]]]
_CUBIC, _ROOT_2_OVER_PI = 0.044715, math.sqrt(2 / math.pi)  # The constants of tanh GELU.


def _logistic(x: Array) -> Array:
  # tanh takes one special-function instruction, where 1 / (1 + exp(-x)) takes two.
  return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def _swish(x: Array, scaled: Array) -> _WithSlope:
  share = _logistic(scaled)
  return x * share, share * (1 + scaled * (1 - share))


def _gelu(x: Array) -> _WithSlope:
  """Mosaic GPU has no erf. Formula 26.2.17 of Abramowitz and Stegun is good to 1e-7."""
  density, t = jnp.exp(-0.5 * x * x) * (0.5 * _ROOT_2_OVER_PI), 1 / (1 + 0.2316419 * jnp.abs(x))
  series = 0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (1.330274429 * t - 1.821255978)))
  tail = density * t * series
  share = jnp.where(x < 0, tail, 1 - tail)
  return x * share, share + x * density


def _gelu_tanh(x: Array) -> _WithSlope:
  share = 0.5 + 0.5 * jnp.tanh(_ROOT_2_OVER_PI * x * (1 + _CUBIC * x * x))
  inner_slope = 2 * _ROOT_2_OVER_PI * (1 + 3 * _CUBIC * x * x)
  return x * share, share * (1 + x * (1 - share) * inner_slope)


# Each activation returns its value and its derivative.
ACTIVATIONS: dict[str, Callable[[Array], _WithSlope]] = {
  'silu': lambda x: _swish(x, x),
  'gelu': _gelu,
  'gelu_tanh': _gelu_tanh,
  'quick_gelu': lambda x: _swish(x, 1.702 * x),
  'relu': lambda x: (jnp.maximum(x, 0), jnp.where(x > 0, 1.0, 0.0)),
  'relu2': lambda x: ((positive := jnp.maximum(x, 0)) * positive, 2 * positive),
  'sigmoid': lambda x: (share := _logistic(x), share * (1 - share)),
  'tanh': lambda x: (value := jnp.tanh(x), 1 - value * value),
}


def value_and_pullback(activation: Glu | Ungated, *inputs: Array) -> _WithPullback:
  """`activation(*inputs)`, and the function from its gradient to those of the inputs."""
  if isinstance(activation, Glu):
    return _gated(activation, *inputs)
  value, slope = ACTIVATIONS[activation.activation](*inputs)
  return value, lambda grad: (grad * slope,)


def _gated(glu: Glu, gate: Array, up: Array) -> _WithPullback:
  limit, bounded_gate, bounded_up = glu.limit, gate, up
  if limit is not None:
    bounded_gate, bounded_up = jnp.minimum(gate, limit), jnp.minimum(jnp.maximum(up, -limit), limit)
  activated, slope = ACTIVATIONS[glu.activation](bounded_gate)
  factor = bounded_up + glu.up_offset if glu.up_offset else bounded_up

  def pullback(grad: Array) -> tuple[Array, Array]:
    d_gate, d_up = grad * factor * slope, grad * activated
    if limit is None:
      return d_gate, d_up
    return _if_below(gate, limit, d_gate), _if_below(jnp.abs(up), limit, d_up)

  return activated * factor, pullback


def _if_below(x: Array, limit: float, grad: Array) -> Array:
  """`grad` where x is below the limit, 0 above it, and half at it, as `jnp.minimum` gives."""
  return jnp.where(x < limit, grad, jnp.where(x > limit, 0.0, 0.5 * grad))
