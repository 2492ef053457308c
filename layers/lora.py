"""LoRA adapters. In a model that has any, the base weights are frozen."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from paxml_moe.base_layer import Context, Layer
from paxml_moe.base_layer.block_runner import block_context
from paxml_moe.base_layer.variables import Adapter
from paxml_moe.errors import UserError, check_range
from paxml_moe.kernels import dense
from paxml_moe.kernels.expert_mlp.params import AdaptedRows, Adapters, Bank, is_standard
from paxml_moe.kernels.vocabulary import RowDeltas
from paxml_moe.layers.dropout import Dropout
from paxml_moe.layers.moe.experts import ExpertBank, Rows
from paxml_moe.sharding import Stored
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant, Uniform


class _LowRank(Layer):
  """A weight W acts as W + alpha / rank * A · B. As in PEFT, A starts uniform and B at zero.

  Attributes:
    only: The weights to adapt, by their names in the block, such as 'mixer.query.kernel'. Several
      projections may share one template. None adapts all that it is given.
    dropout: In training, the share of an adapter's inputs that is zeroed.
  """

  rank: int
  alpha: float
  _: dataclasses.KW_ONLY
  only: Sequence[str] | None = None
  dropout: float = run_setting(default=0.0)

  @property
  def scale(self) -> float:
    check_range('LORA_ALPHA', self.alpha, above=0)
    return self.alpha / self.rank

  @nn.nowrap
  def _adapts(self, base: Stored | None) -> bool:
    return base is not None and (self.only is None or base.name in self.only)

  @nn.nowrap
  def _dropout_context(self) -> Context | None:
    """The block's context if inputs are to be dropped in this pass, and otherwise None."""
    if not 0 <= self.dropout < 1:
      raise UserError(f'LORA_DROPOUT must be at least 0 and below 1, not {self.dropout}.')
    if not self.dropout:
      return None
    if (ctx := block_context.get()) is None:
      raise UserError('LORA_DROPOUT works only in the layers of a Stack.')
    return ctx if ctx.training else None

  @nn.nowrap
  def _down(self, name: str, base: Stored, stacked: int, dims: int, **spec: Any) -> Stored:
    """Declares A, [*base.shape[:dims], rank]. The first `stacked` dimensions are over experts."""
    fan_in = math.prod(base.shape[stacked:dims])
    shape, axes = (*base.shape[:dims], self.rank), base.axes[:dims]
    init = Uniform(-(fan_in**-0.5), fan_in**-0.5)
    factor = tuple(range(stacked, dims)), (dims,)
    return self.stored_weight(name, shape, axes, init, base.value.dtype, factor=factor, **spec)

  @nn.nowrap
  def _up(self, name: str, base: Stored, a: Stored, stacked: int, **spec: Any) -> Stored:
    """Declares B, [*expert dimensions, rank, *the base's output dimensions]."""
    outputs = slice(len(a.shape) - 1, None)
    shape = (*base.shape[:stacked], self.rank, *base.shape[outputs])
    axes = (*base.axes[:stacked], None, *base.axes[outputs])
    factor = (stacked,), tuple(range(stacked + 1, len(shape)))
    b = self.stored_weight(name, shape, axes, Constant(0), base.value.dtype, factor=factor, **spec)
    self.record(f'_{name}', Adapter(base.name, a.name, b.name, self.scale))
    return b


class Lora(_LowRank):
  """The LoRA term that a `Linear` adds, for x [B, T, *inputs] and a kernel [*inputs, *outputs]."""

  @nn.compact
  def __call__(self, x: jax.Array, kernel: Stored) -> jax.Array | float:
    if not self._adapts(kernel):
      return 0.0
    if ctx := self._dropout_context():
      if x.shape[:2] != ctx.token_ids.shape:
        raise UserError(f'LORA_DROPOUT needs one input for each token, which {kernel.name} lacks.')
      x = Dropout(self.dropout, name='dropout')(x, ctx)
    inputs = x.ndim - 2
    a = self._down('a', kernel, stacked=0, dims=inputs)
    b = self._up('b', kernel, a, stacked=0)
    self.count_flops(2 * math.prod(x.shape[:2]) * (a.value.size + b.value.size))
    source, target = 'ijk'[:inputs], 'mno'[: len(b.shape) - 1]
    low = dense.project(f'bt{source},{source}r->btr', x, a, self._gathered('a', a), None)
    return dense.project(
      f'btr,r{target}->bt{target}', low * self.scale, b, self._gathered('b', b), None
    )

  @nn.compact
  def matrices(self, kernel: Stored, inputs: int) -> list[jax.Array]:
    """alpha / rank * A · B, if the kernel is adapted. Its first `inputs` dimensions are inputs."""
    if not self._adapts(kernel):
      return []
    a = self._down('a', kernel, stacked=0, dims=inputs)
    b = self._up('b', kernel, a, stacked=0)
    return [jnp.tensordot(self._gathered('a', a) * self.scale, self._gathered('b', b), 1)]


class ExpertLora(_LowRank):
  """Adds LoRA to each expert of any `ExpertBank`. `gate` and `up` share an A, as in PEFT."""

  @nn.compact
  def __call__(self, bank: ExpertBank, x: jax.Array, top_k: int) -> ExpertBank:
    share, factors = top_k / bank.shape[0], []
    for name, matrices in {'in': ('gate', 'up'), 'out': ('down',)}.items():
      bases = {key: base for key in matrices if self._adapts(base := getattr(bank, key))}
      if not bases:
        continue
      first, *_ = bases.values()
      a = self._down(f'{name}_a', first, stacked=1, dims=2, active_share=share)
      ups = {
        base.name: self._up(f'{key}_b', base, a, stacked=1, active_share=share)
        for key, base in bases.items()
      }
      factors.append((self._dropped(a), ups))
      size = sum(factor.value.size for factor in (a, *ups.values()))
      self.count_flops(2 * share * math.prod(x.shape[:2]) * size)
    if not factors:
      return bank
    nothing: Any = None
    adapters = Adapters(factors, self.scale)
    return _AdaptedBank(nothing, nothing, nothing, nothing, bank=bank, adapters=adapters)

  @nn.nowrap
  def _dropped(self, a: Stored) -> Stored:
    """Dropout on the rows of A [E, I, r]: each expert loses the same inputs for a whole step.

    The kernels feed the same gathered tokens to the base and the adapter, so they cannot be masked
    for the adapter alone. The expectation is that of dropout on each token.
    """
    if not self._dropout_context():
      return a
    is_kept = jax.random.bernoulli(self.step_key(), 1 - self.dropout, (*a.shape[:2], 1))
    return a.replace(value=a.value * is_kept / (1 - self.dropout))


class TrainedRows(Layer):
  """Trains the rows of a frozen table [V, D] that belong to these token ids."""

  ids: Sequence[int]

  @nn.compact
  def __call__(self, table: Stored) -> RowDeltas:
    ids, (size, width) = tuple(self.ids), table.shape
    for token in ids:
      check_range('Each id in LORA_TOKENS', token, at_least=0, at_most=size - 1)
    shape, dtype = (len(ids), width), table.value.dtype
    delta = self.stored_weight('delta', shape, (None, 'embed'), Constant(0), dtype)
    self.record('_delta', Adapter(table.name, None, delta.name, rows=ids))
    return RowDeltas(delta, ids)


@struct.dataclass
class _AdaptedBank(ExpertBank):
  bank: Any = None
  adapters: Any = None

  @property
  def shape(self) -> tuple[int, ...]:
    return self.bank.shape

  def __call__(self, rows: Rows, x: jax.Array) -> jax.Array:
    return self.bank(AdaptedRows(rows, self.adapters), x)

  def for_kernels(self) -> Bank:
    if is_standard(params := self.bank.for_kernels()):
      return dataclasses.replace(params, adapters=self.adapters)
    return self
