"""fp8 payloads for the token all-gathers."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import errors
from paxml_moe.kernels.expert_mlp import layout

_TOKEN_DTYPES = ('float8_e4m3fn', 'float8_e5m2')
# Gradients span more orders of magnitude than tokens do.
_GRADIENT_DTYPE = 'float8_e5m2'


@dataclasses.dataclass(frozen=True)
class Quantizer:
  """Quantizes tokens to `dtype`. Each is scaled to fill its range, or to put `bound` at its end."""

  dtype: str
  bound: float | None = None

  @classmethod
  def for_tokens(cls, dtype: str | None) -> 'Quantizer | None':
    errors.check_choice('token dtype', dtype, (None, *_TOKEN_DTYPES))
    return None if dtype is None else cls(dtype)

  @classmethod
  def for_gradients(cls, setting: str | None) -> 'Quantizer | None':
    """Reads None, 'rowwise' or 'fixed,<bound>'."""
    if setting is None:
      return None
    if setting == 'rowwise':
      return cls(_GRADIENT_DTYPE)
    kind, _, number = str(setting).partition(',')
    try:
      bound = float(number)
    except ValueError:
      bound = math.nan
    if kind != 'fixed' or not 0 < bound < math.inf:
      raise errors.UserError(
        f'Unknown gradient quantization {setting!r}. Choose from: None, rowwise, or '
        'fixed,<bound> with a positive bound, such as fixed,0.01.'
      )
    return cls(_GRADIENT_DTYPE, bound)

  def __call__(self, tokens: Array) -> tuple[Array, Array]:
    """Splits `tokens` [N, ...] into fp8 values and the float32 scales [N] that restore them."""
    tokens = tokens.astype(jnp.float32)
    if self.bound is None:
      bounds = jnp.abs(tokens).max(axis=range(1, tokens.ndim))
    else:
      bounds = jnp.full(len(tokens), self.bound, jnp.float32)
    largest = float(jnp.finfo(self.dtype).max)
    # The barrier keeps XLA from merging this division into the next, differently in each layout.
    scales = jax.lax.optimization_barrier(
      jnp.maximum(bounds / largest, jnp.finfo(jnp.float32).tiny)
    )
    values = jnp.clip(tokens / layout.per_row(scales, tokens), -largest, largest)
    return values.astype(self.dtype), scales
