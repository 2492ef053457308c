"""Initializes a larger model from a smaller one: by adding tokens, or by upcycling it to an MoE."""

import dataclasses
import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from paxml_moe.errors import UserError, check_range
from paxml_moe.kernels.block_formats import BlockFormat
from paxml_moe.model import frozen_weights, quantizing
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import (
  DrawnWeights,
  WeightSource,
  random_streams,
  random_weights,
  stream_key,
)
from paxml_moe.model.model import Weights
from paxml_moe.sharding import ops
from paxml_moe.weights import WeightSpec, scaled_normal

# For each expert weight: the dense MLP weight that it copies, and that weight's hidden-unit axis.
_FROM_MLP = {
  'gate': ('gate.kernel', 1),
  'up': ('up.kernel', 1),
  'down': ('down.kernel', 0),
  'gate_bias': ('gate.bias', 0),
  'up_bias': ('up.bias', 0),
  'down_bias': ('down.bias', None),
}


@dataclasses.dataclass(frozen=True)
class GrownVocabulary:
  """The source's weights, with new embedding rows that start as the mean of the old ones."""

  source: WeightSource
  added: int

  def __str__(self) -> str:
    return f'{self.source}, with {self.added} added tokens'

  def stored_formats(self, blueprint: Blueprint) -> dict[str, BlockFormat]:
    return frozen_weights.stored_formats(self.source, blueprint)

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    check_range('ADDED_TOKENS', self.added, at_most=blueprint.vocab_size - 1)
    tables = {path: spec for path, spec in blueprint.weights.items() if spec.axes[:1] == ('vocab',)}
    smaller = {
      path: dataclasses.replace(spec, shape=(spec.shape[0] - self.added, *spec.shape[1:]))
      for path, spec in tables.items()
    }
    unsharded_vocab = {path: respecified(shardings[path], 0, None) for path in tables}
    weights = self.source.load(
      dataclasses.replace(blueprint, weights=blueprint.weights | smaller),
      {**shardings, **unsharded_vocab},
    )

    def grow(table: jax.Array) -> jax.Array:
      mean = table.mean(0, jnp.float32).astype(table.dtype)
      return jnp.concatenate([table, jnp.broadcast_to(mean, (self.added, *mean.shape))])

    grown = {path: ops.compute_onto(grow, shardings[path], weights[path]) for path in tables}
    return weights | grown


@dataclasses.dataclass(frozen=True)
class UpcycledWeights:
  """Upcycles a dense model: each MLP is copied into the experts of the layer that replaces it.

  Expert e holds slice `e % shards` of the hidden units, and the slices of one copy get the same
  router weights. If the routing weights sum to 1, the model starts out equal to the dense one.

  Attributes:
    source: The source of the dense model's weights. None initializes them at random.
    shards: The number of fine-grained experts that each copy of the MLP is split into.
    redrawn: The fraction of each expert's hidden units that are reinitialized, with the mean and
      the std of the values that they replace.
    init_std: The dense model's INIT_STD, which is used if there is no source.
  """

  source: WeightSource | None
  shards: int = 1
  redrawn: float = 0.0
  seed: int = 0
  init_std: float | None = None

  def __str__(self) -> str:
    return f'{self.source or "random"}, upcycled'

  def stored_formats(self, blueprint: Blueprint) -> dict[str, BlockFormat]:
    """The source's, apart from the experts, which are computed from its values."""
    banks = tuple(_banks(blueprint))
    new = [path for path in blueprint.weights if path.startswith(banks)]
    return frozen_weights.stored_formats(self.source, blueprint.without(new))

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    check_range('UPCYCLE_REDRAW', self.redrawn, at_least=0, at_most=1)
    banks = _banks(blueprint)
    copies = {
      path: (bank + theirs, axis)
      for bank in banks
      for ours, (theirs, axis) in _FROM_MLP.items()
      if (path := f'{bank}experts.{ours}') in blueprint.weights
    }
    fresh = [
      path for path in blueprint.weights if path.startswith(tuple(banks)) and path not in copies
    ]
    kept = blueprint.without([*fresh, *copies])
    specs, layouts = dict(kept.weights), dict(shardings)
    for path, (theirs, axis) in copies.items():
      specs[theirs] = self._dense_spec(blueprint.weights[path], axis)
      layouts[theirs] = respecified(
        quantizing.plain_sharding(blueprint.weights[path], shardings[path]), 1
      )
    dense = dataclasses.replace(kept, weights=specs)
    weights = (self.source or DrawnWeights(self.seed)).load(dense, layouts)

    for path, (theirs, _) in copies.items():
      streams = random_streams(name.rpartition('.')[0] for name in blueprint.layer_names(path))
      copy_layers = functools.partial(self._copied_layers, path, blueprint.weights[path], streams)
      weights[path] = ops.compute_onto(copy_layers, shardings[path], weights.pop(theirs))
    initial = random_weights(blueprint, {path: shardings[path] for path in fresh}, self.seed)
    for path, weight in initial.items():
      if path.endswith('router.kernel'):
        weight = ops.compute_onto(self._tied, shardings[path], weight)
      elif '.shared.' in path and '.down.' in path:
        # Quantized, too, a weight whose bytes are all zero is zero.
        weight = ops.compute_onto(jnp.zeros_like, shardings[path], weight)
      weights[path] = weight
    return weights

  def _dense_spec(self, spec: WeightSpec, axis: int | None) -> WeightSpec:
    shape = tuple(size * self.shards ** (dim == axis) for dim, size in enumerate(spec.shape[1:]))
    spec = dataclasses.replace(spec, shape=shape, axes=spec.axes[1:], quantized=None)
    if spec.matrix is None:
      return spec
    init = scaled_normal(shape[0], self.init_std)
    return dataclasses.replace(spec, matrix=((0,), (1,)), init=init)

  def _copied_layers(
    self, path: str, spec: WeightSpec, streams: np.ndarray, mlps: jax.Array
  ) -> jax.Array:
    name = path.rpartition('.')[2]
    copy = functools.partial(self._copied, name, _FROM_MLP[name][1], spec.shape[0])
    if not spec.quantized:
      return jax.vmap(copy)(mlps, jnp.asarray(streams))
    # All the layers' experts may not fit unpacked.
    return jax.lax.map(lambda layer: quantizing.quantize_layer(copy(*layer), spec), (mlps, streams))

  def _copied(
    self, name: str, axis: int | None, experts: int, mlp: jax.Array, stream: jax.Array
  ) -> jax.Array:
    """One layer's MLP weight, copied for each expert: [E, ...]."""
    if axis is None:
      return jnp.broadcast_to(mlp, (experts, *mlp.shape))
    slices = jnp.stack(jnp.split(mlp, self.shards, axis)) * (self.shards if name == 'down' else 1)
    copies = jnp.tile(slices, (experts // self.shards, *[1] * mlp.ndim))
    if not self.redrawn or mlp.ndim == 1:
      return copies
    key = stream_key(np.uint32(self.seed), stream)
    units = copies.shape[1 + axis]
    # An expert's gate, up and down matrices share a random key, so the same units are redrawn.
    scores = jax.random.uniform(key, (experts, units))
    is_new = jnp.expand_dims(scores.argsort().argsort() < round(self.redrawn * units), 2 - axis)
    like: dict[str, Any] = {'axis': (1, 2), 'keepdims': True, 'where': is_new}
    upcast = copies.astype(jnp.float32)
    noise = jax.random.normal(jax.random.fold_in(key, zlib.crc32(name.encode())), copies.shape)
    return jnp.where(is_new, upcast.mean(**like) + upcast.std(**like) * noise, upcast).astype(
      mlp.dtype
    )

  def _tied(self, router: jax.Array) -> jax.Array:
    if router.shape[-1] % self.shards:
      raise UserError(f'UPCYCLE_SHARDS={self.shards} must divide the {router.shape[-1]} experts.')
    return router[..., :: self.shards].repeat(self.shards, -1)


def _banks(blueprint: Blueprint) -> list[str]:
  """The path prefix of each mixture of experts."""
  paths = (path for path in blueprint.weights if path.endswith('.experts.up'))
  return [path.removesuffix('experts.up') for path in paths]


def respecified(sharding: NamedSharding, dim: int, *entries: Any) -> NamedSharding:
  """Replaces the entry for dimension `dim` in the sharding's spec by zero or more `entries`."""
  spec = (*sharding.spec, *[None] * (dim + 1 - len(sharding.spec)))
  return sharding.update(spec=PartitionSpec(*spec[:dim], *entries, *spec[dim + 1 :]))
