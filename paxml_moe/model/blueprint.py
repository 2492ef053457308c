"""All that can be known about a model without allocating it, from one abstract pass."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util

from paxml_moe import base_layer
from paxml_moe.context import Context
from paxml_moe.data.batch import ModelLimits, RouteShape
from paxml_moe.errors import UserError
from paxml_moe.kernels import backend, paths
from paxml_moe.sharding import axes, storage
from paxml_moe.sharding.mesh import Division
from paxml_moe.weights import WeightSpec

_AXIS_MEANINGS = {
  'length': 'the sequence length',
  'heads': 'the number of heads',
  'mlp': 'the width of an MLP or expert',
  'vocab': 'the vocabulary',
  'experts': 'the number of experts',
}


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
  """A Linen collection by path, such as 'stack.stage_0.block_1.mixer.query.kernel'."""
  return traverse_util.flatten_dict(dict(tree), sep='.')


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
  return traverse_util.unflatten_dict(dict(flat), sep='.')


@contextlib.contextmanager
def on_no_devices() -> Iterator[None]:
  """For traces that only look at shapes: no mesh, and kernels that need no library."""
  no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
  with no_mesh, backend.use(backend.Backend('cpu')):
    yield


@dataclasses.dataclass(frozen=True)
class Blueprint:
  """A model's static facts.

  Attributes:
    weights: Every weight, by path.
    stacks: The layers that are stacked in the variables under each path prefix.
    routers: What each path that takes forced routes expects.
    flops_per_row: Of the forward pass on a row that holds one document.
    split_sizes: Each (logical axis, size) that the mesh has to divide.
    vocab_size: Ids must be below this.
    kernel_uses: Each different way in which it calls a kernel.
  """

  weights: dict[str, WeightSpec]
  stacks: dict[str, tuple[int, ...]]
  routers: dict[str, base_layer.RouteSpec]
  flops_per_row: float
  split_sizes: frozenset[tuple[str, int]]
  vocab_size: int
  kernel_uses: tuple[paths.Use, ...]

  @classmethod
  def of(cls, model: nn.Module, seq_len: int) -> 'Blueprint':
    def initialize(ids: jax.Array) -> Any:
      return model.init_with_output(jax.random.key(0), Context(ids, ids, ids, training=True))

    with on_no_devices(), axes.observe_sizes() as sizes, paths.observe_uses() as uses:
      readout, variables = jax.eval_shape(initialize, jax.ShapeDtypeStruct((1, seq_len), jnp.int32))
    facts = flatten(variables[base_layer.FACTS])

    def of_kind(kind: type) -> dict[str, Any]:
      return {path: fact for path, fact in facts.items() if isinstance(fact, kind)}

    stacks = {
      f'{path.rpartition(".")[0]}.{fact.child}.': fact.layers
      for path, fact in of_kind(base_layer.Stacked).items()
    }
    weights = {
      path: dataclasses.replace(spec, layers=_layers_of(path, stacks))
      for path, spec in of_kind(WeightSpec).items()
    }
    if strays := sorted(flatten(variables[base_layer.PARAMS]).keys() - weights.keys()):
      raise UserError(
        f'The weight {strays[0]} has no logical axes. In a Layer, declare weights with '
        '`self.weight` and other Linen modules with `self.child`.'
      )
    flops = sum(
      fact.count * len(_layers_of(path, stacks) or [None])
      for path, fact in of_kind(base_layer.Flops).items()
    )
    routers = of_kind(base_layer.RouteSpec)
    vocab_size = readout.table.shape[0]
    return cls(weights, stacks, routers, flops, frozenset(sizes), vocab_size, tuple(uses))

  def layers_of(self, path: str) -> tuple[int, ...] | None:
    """The layers along the leading axis of the variable at `path`. None outside the stack."""
    return _layers_of(path, self.stacks)

  def layer_names(self, path: str) -> list[str]:
    """Names that do not depend on the stacking, such as 'layers.5.mixer.query.kernel'."""
    for prefix, layers in self.stacks.items():
      if path.startswith(prefix):
        return [f'layers.{layer}.{path.removeprefix(prefix)}' for layer in layers]
    return [path]

  @property
  def parameters(self) -> int:
    return sum(spec.size for spec in self.weights.values() if spec.role != 'buffer')

  @property
  def active_parameters(self) -> int:
    counted = (spec for spec in self.weights.values() if spec.role != 'buffer')
    return sum(round(spec.size * spec.active_share) for spec in counted)

  @property
  def route_slots(self) -> list[tuple[int, str, int]]:
    """(layer, router's path, index in its stack) for each place along the M axis of routes."""
    return sorted(
      (layer, path, index)
      for path in self.routers
      for index, layer in enumerate(self.layers_of(path) or ())
    )

  @property
  def limits(self) -> ModelLimits:
    if not self.routers:
      return ModelLimits(self.vocab_size)
    routes = RouteShape(
      num_layers=sum(map(len, self.stacks.values())),
      moe_layers=tuple(layer for layer, _, _ in self.route_slots),
      top_k=max(router.top_k for router in self.routers.values()),
      num_experts=min(router.num_experts for router in self.routers.values()),
    )
    return ModelLimits(self.vocab_size, routes)

  @property
  def divisions(self) -> list[Division]:
    """What a mesh has to divide, the batch apart."""
    found = {
      Division(_AXIS_MEANINGS[axis], size, axes.TABLE[axis])
      for axis, size in self.split_sizes
      if axis in _AXIS_MEANINGS
    }
    for spec in self.weights.values():
      if (dim := storage.storage_dim(spec.axes, spec.shape)) is not None:
        what = 'the model width, along which weights are stored'
        found.add(Division(what, spec.shape[dim], storage.storage_axes(spec.axes)))
    return sorted(found, key=lambda item: (len(item.axes), item.size, item.what))


def _layers_of(path: str, stacks: Mapping[str, tuple[int, ...]]) -> tuple[int, ...] | None:
  return next((layers for prefix, layers in stacks.items() if path.startswith(prefix)), None)
