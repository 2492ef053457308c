"""A language model's token embedding and output head."""

import dataclasses

import jax
from flax import linen as nn
from jax.typing import DTypeLike

from paxml_moe.base_layer import Layer, Template
from paxml_moe.errors import check_range
from paxml_moe.kernels import vocabulary
from paxml_moe.kernels.vocabulary import Readout, RowDeltas
from paxml_moe.sharding import Stored
from paxml_moe.templates import run_setting
from paxml_moe.weights import Normal, scaled_normal

_TABLE_AXES = ('vocab', 'embed')


class _AdaptedTable(Stored):
  """A table, with the trained rows that a tied head must add to it."""

  deltas: RowDeltas | None = None


class Embedding(Layer):
  """Looks up ids [B, T]. Returns [B, T, D], and the table [V, D] for a tied head."""

  vocab_size: int
  model_dims: int
  scale: float = 1.0
  init_std: float = run_setting(default=0.02)
  _: dataclasses.KW_ONLY
  lora_tpl: Template | None = None  # Trains some rows of a table that LoRA keeps frozen.

  @nn.compact
  def __call__(self, ids: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, Stored]:
    shape = (self.vocab_size, self.model_dims)
    table = self.stored_weight('table', shape, _TABLE_AXES, Normal(self.init_std), cast=dtype)
    x = vocabulary.look_up(table, ids)
    if self.lora_tpl is not None:
      deltas = self.child('lora', self.lora_tpl)(table)
      x += deltas.look_up(ids)
      fields = {field.name: getattr(table, field.name) for field in dataclasses.fields(table)}
      table = _AdaptedTable(**fields, deltas=deltas)
    return x * self.scale, table


class Head(Layer):
  """Turns x [B, T, D] into a `Readout`, which computes only the logits that it is asked for."""

  tied: bool = False
  logit_scale: float = 1.0
  logit_cap: float | None = None  # Logits become cap * tanh(logits / cap).
  init_std: float | None = run_setting(default=None)
  # The most logits that a device holds at once for the loss. None picks a size for the device.
  max_logits: int | None = run_setting(default=None)
  _: dataclasses.KW_ONLY
  lora_tpl: Template | None = None  # As in `Embedding`. A tied head has the embedding's instead.

  @nn.compact
  def __call__(self, x: jax.Array, embedding: Stored) -> Readout:
    check_range('max_logits', self.max_logits, at_least=1)
    table, deltas = embedding, None
    if self.tied and isinstance(embedding, _AdaptedTable):
      table, deltas = Stored.of(embedding.value, embedding.axes), embedding.deltas
    elif not self.tied:
      init = scaled_normal(x.shape[-1], self.init_std)
      table = self.stored_weight('table', embedding.shape, _TABLE_AXES, init, cast=x.dtype)
      deltas = None if self.lora_tpl is None else self.child('lora', self.lora_tpl)(table)
    self.count_flops(2 * x.size * table.shape[0])
    return Readout(x, table, self.logit_scale, self.logit_cap, self.max_logits, deltas=deltas)
