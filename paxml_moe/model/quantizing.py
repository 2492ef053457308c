"""Rounds frozen matrices to the formats that their specs name."""

import math

import jax
from jax.sharding import NamedSharding

from paxml_moe.sharding import axes, storage
from paxml_moe.weights import WeightSpec


def quantize_layer(values: jax.Array, spec: WeightSpec) -> jax.Array:
  """One layer's weight, of `spec.shape`, to its bytes, of `spec.held.shape`."""
  assert spec.matrix and spec.quantized
  outer = spec.shape[: spec.matrix[0][0]]
  matrices = values.reshape(math.prod(outer), spec.fan_in, -1)
  return spec.quantized.quantize(matrices).reshape(spec.held.shape)


def plain_sharding(spec: WeightSpec, of_held: NamedSharding) -> NamedSharding:
  """How the weight would be stored if it were not quantized."""
  if spec.quantized is None:
    return of_held
  with jax.sharding.use_abstract_mesh(of_held.mesh.abstract_mesh):
    split = storage.weight_split(spec.axes, spec.shape)
    if spec.layers is not None:
      split = storage.stack_split(spec.axes, spec.shape, spec.is_staged)
  return of_held.update(spec=axes.as_spec(split))
