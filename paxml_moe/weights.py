"""Weight initializers, and `WeightSpec`, which describes a weight without allocating it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from paxml_moe.kernels.block_formats import BlockFormat
from paxml_moe.sharding import Axes

Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]
Role = Literal['trained', 'frozen', 'buffer']


@dataclasses.dataclass(frozen=True)
class Normal:
  std: float

  def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return self.std * jax.random.normal(key, shape, dtype)


@dataclasses.dataclass(frozen=True)
class ScaledNormal(Normal):
  """The initializer of a matmul's weight. muP needs to know whether `std` is 1 / sqrt(fan-in)."""

  follows_fan_in: bool


@dataclasses.dataclass(frozen=True)
class Uniform:
  low: float
  high: float

  def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.uniform(key, shape, dtype, self.low, self.high)


@dataclasses.dataclass(frozen=True)
class Constant:
  value: float

  def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.full(shape, self.value, dtype)


@dataclasses.dataclass(frozen=True)
class Float32Init:
  """Initializes in float32 and then casts, so a bfloat16 weight is the rounded float32 weight."""

  init: Initializer

  def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return self.init(key, shape, jnp.float32).astype(dtype)


def scaled_normal(fan_in: int, std: float | None = None) -> Normal:
  """A normal initializer whose std is 1 / sqrt(fan_in), unless `std` is given."""
  return ScaledNormal(fan_in**-0.5 if std is None else std, follows_fan_in=std is None)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class WeightSpec:
  """Describes one weight of a layer, or the same weight stacked over several identical layers.

  Attributes:
    shape: The shape of one layer's weight.
    axes: The logical axis of each dimension of `shape`.
    init: The initializer of one layer's weight.
    role: 'trained' gets a gradient. 'frozen' does not, but counts as a parameter. 'buffer' is
      state that does neither.
    dtype: The dtype that it is stored in.
    cast: The dtype that it is cast to for computation, if that differs from `dtype`.
    update: For a buffer, `update(value, signal)` returns its value after each step. `signal` is the
      sum of what the layer passed to `add_update_signal`.
    active_share: The fraction of it that one token uses, such as top-k / experts.
    matrix: For the weight of a hidden layer's matmul, its input and its output dimensions.
    layers: The index in the model of each stacked layer. None if the weight is not stacked.
    decay: Whether weight decay applies. None applies it to matrices only.
    is_staged: Whether each layer's weight is stored only on the pipeline stage that runs it.
    factor: For a LoRA factor, its input and its output dimensions.
    quantized: The format of a frozen matrix that is held in 4 or 8 bits. See `held`.
    width_ratios: Under muP, its fan-in and fan-out over those of the base model's weight. None
      for a weight that muP leaves alone.
  """

  shape: tuple[int, ...]
  axes: Axes
  init: Initializer = dataclasses.field(compare=False)
  role: Role = 'trained'
  dtype: Any = jnp.float32
  cast: Any = dataclasses.field(default=None, compare=False)
  update: Callable[[jax.Array, jax.Array], jax.Array] | None = dataclasses.field(
    default=None, compare=False
  )
  active_share: float = 1.0
  matrix: tuple[tuple[int, ...], tuple[int, ...]] | None = None
  layers: tuple[int, ...] | None = None
  decay: bool | None = None
  is_staged: bool = False
  factor: tuple[tuple[int, ...], tuple[int, ...]] | None = None
  quantized: BlockFormat | None = None
  width_ratios: tuple[float, float] | None = None

  @property
  def decays(self) -> bool:
    return len(self.shape) > 1 if self.decay is None else self.decay

  @property
  def is_table(self) -> bool:
    """Whether it is an embedding, of tokens or of n-grams, or the output head."""
    return 'vocab' in self.axes or 'table_rows' in self.axes

  @property
  def is_low_precision(self) -> bool:
    """Whether this frozen weight is stored in a narrower dtype than its layer declares."""
    return isinstance(self.init, Float32Init) or self.quantized is not None

  @property
  def fan_in(self) -> int:
    return math.prod(self.shape[dim] for dim in (self.matrix[0] if self.matrix else (0,)))

  @property
  def held(self) -> 'WeightSpec':
    """The array that holds this weight. Quantized, it has rows of bytes in place of the inputs."""
    if not (self.matrix and self.quantized):
      return self
    first, end = self.matrix[0][0], self.matrix[1][0]
    shape = (*self.shape[:first], self.quantized.rows(self.fan_in), *self.shape[end:])
    axes = (*self.axes[:first], None, *self.axes[end:])
    plain: dict[str, Any] = {'matrix': None, 'quantized': None, 'cast': None, 'init': Constant(0)}
    return dataclasses.replace(self, shape=shape, axes=axes, dtype=jnp.dtype('uint8'), **plain)

  def quantized_as(self, format: BlockFormat) -> 'WeightSpec':
    """This weight in that format, or as it is if it is no matrix [..., *inputs, *outputs]."""
    dims = sum(self.matrix or (), ())
    if not dims or dims != tuple(range(dims[0], len(self.shape))):
      return self
    return dataclasses.replace(self, quantized=format.fitted_to(self.fan_in))

  @property
  def stacked_shape(self) -> tuple[int, ...]:
    return self.shape if self.layers is None else (len(self.layers), *self.shape)

  @property
  def size(self) -> int:
    return math.prod(self.stacked_shape)
