"""Random initial weights. They depend on the seed and each weight's name, and on nothing else."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.model import quantizing
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.model import Weights
from paxml_moe.model.weight_names import Shape
from paxml_moe.sharding import ops
from paxml_moe.weights import Initializer, WeightSpec


class WeightSource(Protocol):
  """Where a new run takes its initial weights from, such as a checkpoint."""

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    """Returns all the blueprint's weights, with these shardings. A mismatch is a `UserError`.

    A weight whose spec is `quantized` is returned as its bytes.
    """


@dataclasses.dataclass(frozen=True)
class DrawnWeights:
  """A `WeightSource` that initializes every weight at random."""

  seed: int

  def __str__(self) -> str:
    return f'random, from the seed {self.seed}'

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    return random_weights(
      blueprint, {path: shardings[path] for path in blueprint.weights}, self.seed
    )


def is_pretrained(source: WeightSource | None) -> bool:
  return not isinstance(innermost(source), DrawnWeights | None)


def innermost(source: WeightSource | None) -> WeightSource | None:
  """Unwraps sources such as `UpcycledWeights`, which hold another source in their `source`."""
  inner = getattr(source, 'source', source)
  return source if inner is source else innermost(inner)


def random_weights(
  blueprint: Blueprint, shardings: Mapping[str, NamedSharding], seed: int
) -> Weights:
  """Randomly initializes the weights whose paths are the keys of `shardings`."""
  weights: Weights = {}
  for path, target in shardings.items():
    spec, streams = blueprint.weights[path], random_streams(blueprint.layer_names(path))
    # Initializers are not written for explicit sharding, so they run under automatic sharding.
    init = _jitted_init(
      spec.init, spec.shape, spec.dtype, ops.automatic(target), spec if spec.quantized else None
    )
    value = init(np.uint32(seed), streams[0] if spec.layers is None else streams)
    weights[path] = ops.relabel(value, target)
  return weights


def random_streams(names: Iterable[str]) -> np.ndarray:
  """Hashes each name to an integer, which `stream_key` combines with the seed into a random key."""
  return np.array([zlib.crc32(name.encode()) for name in names], np.uint32)


def stream_key(seed: Any, stream: jax.Array) -> jax.Array:
  # The Threefry generator gives the same random bits however the result is sharded.
  return jax.random.wrap_key_data(jax.numpy.stack([seed, stream]), impl='threefry2x32')


@functools.lru_cache(maxsize=256)
def _jitted_init(
  init: Initializer, shape: Shape, dtype: Any, target: NamedSharding, quantized: WeightSpec | None
) -> Any:
  def initialize(seed: jax.Array, stream: jax.Array) -> jax.Array:
    if stream.ndim:
      one = functools.partial(initialize, seed)
      # All the layers of a quantized weight may not fit unpacked.
      return jax.lax.map(one, stream) if quantized else jax.vmap(one)(stream)
    values = init(stream_key(seed, stream), shape, dtype)
    return quantizing.quantize_layer(values, quantized) if quantized else values

  return ops.jit_onto(initialize, target)
