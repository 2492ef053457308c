"""A model's weight shapes, FLOPs and other structure, found by tracing it without allocating it."""

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import errors as flax_errors
from flax import linen as nn
from flax import traverse_util

from paxml_moe.base_layer import remat
from paxml_moe.base_layer import variables as records
from paxml_moe.base_layer.variables import Mark
from paxml_moe.context import Context
from paxml_moe.data.batch import ModelLimits, RouteShape
from paxml_moe.errors import UserError
from paxml_moe.kernels import backend, op_spec
from paxml_moe.kernels.block_formats import BlockFormat
from paxml_moe.model.mup import MuP
from paxml_moe.model.weight_names import Folding, Location, Shape
from paxml_moe.pipeline import placement
from paxml_moe.pipeline.placement import Placement
from paxml_moe.sharding import axes, storage
from paxml_moe.sharding.mesh import Division, Pipeline
from paxml_moe.templates import instantiate
from paxml_moe.weights import Constant, Float32Init, WeightSpec

_AXIS_MEANINGS = {
  'length': 'the sequence length',
  'heads': 'the number of heads',
  'mlp': 'the width of an MLP or expert',
  'vocab': 'the vocabulary',
  'experts': 'the number of experts',
  'table_rows': "the n-gram table's number of rows",
}


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
  """Flattens a Linen collection to dotted paths, such as 'stack.stage_0.block_1.ffn.up.kernel'."""
  return traverse_util.flatten_dict(dict(tree), sep='.')


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
  return traverse_util.unflatten_dict(dict(flat), sep='.')


@contextlib.contextmanager
def on_no_devices() -> Iterator[None]:
  """A context for shape-only traces. It has no mesh, and selects the CPU implementations."""
  no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
  with no_mesh, backend.use(backend.Backend('cpu')):
    yield


@dataclasses.dataclass(frozen=True)
class Blueprint:
  """A model's structure, as recorded by its layers during one abstract forward pass.

  Attributes:
    weights: The spec of every weight, by path.
    stacks: For each block's path prefix, the indices of the layers that are stacked in its arrays.
      The indices continue from one `Stack` of the model to the next.
    routers: The top-k and the number of experts of each router that can replay routes, by path.
    mtp_routers: The same for the routers of the multi-token-prediction layers, which cannot.
    expert_groups: The number of groups of each group-limited choice of experts, by path.
    flops_per_row: The forward FLOPs for one sequence that holds a single document.
    mixing: What attention and recurrences compute for that sequence, and in how many layers.
    split_sizes: Each (logical axis, size) that is sharded, which the mesh must divide.
    vocab_size: The number of rows of the output table.
    op_specs: The distinct kernel calls that the model makes.
    folding: Converts between the paths of stacked arrays and per-layer weight names.
    width: The model width D, measured at the input of the output head.
    pools_rows: Whether an auxiliary loss needs statistics of the global batch.
    remat: The remat policy of the first stack, if there is one. `auto` appears as full remat.
    auto: The remat and scan settings of the first stack whose policy is `auto`, if any.
    prefetches: Whether any stack prefetches weights.
    activations: For each activation that remat can save, its bytes per sequence over all layers.
    mtp_prefixes: The path prefixes of the multi-token-prediction (MTP) layers.
    adapters: The adapters, by the path of the weight that each adapts.
    pipeline: The pipeline that the layers are stacked for.
    placements: How each stack is assigned to pipeline stages, by path prefix. MTP is left out.
  """

  weights: dict[str, WeightSpec]
  stacks: dict[str, tuple[int, ...]]
  routers: dict[str, records.RouteSpec]
  mtp_routers: dict[str, records.RouteSpec]
  expert_groups: dict[str, int]
  flops_per_row: float
  mixing: dict[records.Mixing, int]
  split_sizes: frozenset[tuple[str, int]]
  vocab_size: int
  op_specs: tuple[op_spec.OpSpec, ...]
  folding: Folding
  width: int
  pools_rows: bool
  auto: remat.Choice | None
  remat: remat.Remat | None
  prefetches: bool
  activations: dict[str, int]
  mtp_prefixes: tuple[str, ...]
  adapters: dict[str, records.Adapter]
  pipeline: Pipeline
  placements: dict[str, Placement]

  @classmethod
  def of(cls, model: nn.Module, seq_len: int, pipeline: Pipeline | None = None) -> 'Blueprint':
    pipeline = pipeline or Pipeline()
    initialize = functools.partial(_initialize, model, pipeline)
    sizes: set[tuple[str, int]] = set()
    with on_no_devices(), axes.observed_sizes.set_to(sizes), op_spec.record_specs() as uses:
      row = jax.ShapeDtypeStruct((1, seq_len), jnp.int32)
      trace, (readout, variables) = jax.make_jaxpr(initialize, return_shape=True)(row)
    facts = flatten(variables[records.FACTS])

    def of_kind(kind: type) -> dict[str, Any]:
      return {path: fact for path, fact in facts.items() if isinstance(fact, kind)}

    blocks = {
      f'{path.rpartition(".")[0]}.{fact.child}.': fact.layers
      for path, fact in of_kind(records.Stacked).items()
    }
    if nested := [path for path in blocks if path.startswith(tuple(blocks.keys() - {path}))]:
      raise UserError(f'{nested[0][:-1]} is in a stack inside a stack, which is not supported.')
    folding = Folding(blocks)
    stacks = folding.numbered_through()
    placements = {
      path.removesuffix('_placement'): placed for path, placed in of_kind(Placement).items()
    }
    staged = tuple(
      block
      for stack, placed in placements.items()
      for block, layers in blocks.items()
      if block.startswith(stack) and layers[0] in placed.staged
    )
    weights = {
      path: dataclasses.replace(
        spec, layers=_layers_of(path, stacks), is_staged=path.startswith(staged)
      )
      for path, spec in of_kind(WeightSpec).items()
    }
    if strays := sorted(flatten(variables[records.PARAMS]).keys() - weights.keys()):
      raise UserError(
        f'The weight {strays[0]} has no logical axes. In a Layer, declare weights with '
        '`self.weight` and other Linen modules with `self.child`.'
      )
    for mup in of_kind(MuP).values():
      base = mup.base_tpl and cls.of(instantiate(mup.base_tpl), seq_len, pipeline).weights
      weights = mup.applied(weights, readout.hidden.shape[-1], base)
    flops = sum(
      fact.count * len(_layers_of(path, stacks) or [None])
      for path, fact in of_kind(records.Flops).items()
    )
    mixing = collections.Counter(
      fact
      for path, fact in of_kind(records.Mixing).items()
      for _ in _layers_of(path, stacks) or [None]
    )
    policies, activations = of_kind(remat.Remat).values(), remat.named_bytes(trace.jaxpr)
    for policy in policies:
      policy.check(list(activations))
    marks = of_kind(Mark)
    mtp_prefixes = tuple(path.removesuffix('_mtp') for path in marks if marks[path] is Mark.IS_MTP)
    routers = of_kind(records.RouteSpec)
    found = itertools.starmap(_by_path, of_kind(records.Adapter).items())
    adapters = {adapter.base: adapter for adapter in found}
    patterns = [glob for fact in of_kind(records.FullRank).values() for glob in fact.patterns]
    for path, spec in list(weights.items()) if patterns else ():
      names = folding.names(path, spec.stacked_shape)
      if any(fnmatch.filter(names, pattern) for pattern in patterns):
        adapters[path] = adapter = records.Adapter(path, None, f'{path}_delta')
        weights[adapter.b] = dataclasses.replace(spec, init=Constant(0), cast=None, update=None)
    factors = {path for adapter in adapters.values() for path in (adapter.a, adapter.b)}
    for path, spec in weights.items():  # LoRA trains only adapters and multi-token prediction.
      if factors and path not in factors and not path.startswith(mtp_prefixes):
        role = 'buffer' if spec.role == 'buffer' else 'frozen'
        weights[path] = dataclasses.replace(spec, role=role, update=None)
    choices = of_kind(remat.Choice).values()
    return cls(
      weights=weights,
      stacks=stacks,
      routers={path: spec for path, spec in routers.items() if not path.startswith(mtp_prefixes)},
      mtp_routers={path: spec for path, spec in routers.items() if path.startswith(mtp_prefixes)},
      expert_groups={path: fact.count for path, fact in of_kind(records.ExpertGroups).items()},
      flops_per_row=flops,
      mixing=dict(mixing),
      split_sizes=frozenset(sizes),
      vocab_size=readout.table.shape[0],
      op_specs=tuple(uses),
      folding=folding,
      width=readout.hidden.shape[-1],
      pools_rows=Mark.POOLS_LOSS in marks.values(),
      auto=next((choice for choice in choices if choice.policy == remat.AUTO), None),
      remat=next(iter(policies), None),
      prefetches=Mark.PREFETCHES in marks.values(),
      activations=activations,
      mtp_prefixes=mtp_prefixes,
      adapters=adapters,
      pipeline=pipeline,
      placements={
        path: placed for path, placed in placements.items() if not path.startswith(mtp_prefixes)
      },
    )

  def with_frozen(self, prefix: str, other: 'Blueprint') -> 'Blueprint':
    """Adds the weights, sizes and kernels of a frozen model, such as a teacher, under a prefix."""
    weights = {
      prefix + path: dataclasses.replace(spec, role='buffer', update=None)
      for path, spec in other.weights.items()
    }
    blocks = {prefix + path: layers for path, layers in other.folding.blocks.items()}
    return dataclasses.replace(
      self,
      weights=self.weights | weights,
      split_sizes=self.split_sizes | other.split_sizes,
      op_specs=tuple(dict.fromkeys(self.op_specs + other.op_specs)),
      folding=Folding({**self.folding.blocks, **blocks}),
    )

  def without(self, paths: Collection[str]) -> 'Blueprint':
    """A copy without these weights. A path that ends in a dot removes every weight under it."""
    prefixes = tuple(path for path in paths if path.endswith('.'))
    kept = (path for path in self.weights if path not in paths and not path.startswith(prefixes))
    return dataclasses.replace(self, weights={path: self.weights[path] for path in kept})

  def unrounded(self) -> 'Blueprint':
    """A copy that holds in float32 the weights that this one holds in lower precision."""
    rounded = {path: spec for path, spec in self.weights.items() if spec.is_low_precision}
    plain = {path: dataclasses.replace(spec, quantized=None) for path, spec in rounded.items()}
    unpacked = dataclasses.replace(self, weights=self.weights | plain)
    return unpacked.held_in(dict.fromkeys(rounded, 'float32'))

  def held_in(self, dtypes: Mapping[str, Any]) -> 'Blueprint':
    """A copy that stores these weights in other dtypes. They are initialized as before."""
    changed = {
      path: dataclasses.replace(spec, dtype=jnp.dtype(dtype), init=Float32Init(spec.init))
      for path, dtype in dtypes.items()
      if (spec := self.weights[path]).dtype != jnp.dtype(dtype)
    }
    return dataclasses.replace(self, weights=self.weights | changed)

  def with_matrices_in(self, dtype: str, among: Collection[str]) -> 'Blueprint':
    """A copy with these matrices and embeddings in `dtype`, unless they are quantized."""
    specs = ((path, self.weights[path]) for path in among)
    return self.held_in(
      {path: dtype for path, spec in specs if (spec.matrix or spec.is_table) and not spec.quantized}
    )

  def quantized_as(self, formats: Mapping[str, BlockFormat]) -> 'Blueprint':
    """A copy with those of these weights that are hidden layers' matrices in these formats."""
    changed = {path: self.weights[path].quantized_as(format) for path, format in formats.items()}
    return dataclasses.replace(self, weights=self.weights | changed)

  def as_held(self) -> 'Blueprint':
    """A blueprint of the arrays that hold the weights: a quantized matrix appears as its bytes."""
    held = {path: spec.held for path, spec in self.weights.items()}
    return dataclasses.replace(self, weights=held)

  @property
  def adapter_paths(self) -> list[str]:
    paths = (path for lora in self.adapters.values() for path in (lora.a, lora.b))
    return list(dict.fromkeys(filter(None, paths)))

  @property
  def deltas(self) -> dict[str, str]:
    """The path of each adapter that is added to a whole weight, by that weight's path."""
    return {path: one.b for path, one in self.adapters.items() if not (one.a or one.rows)}

  @property
  def base_paths(self) -> list[str]:
    """The paths of the base weights that LoRA keeps frozen. Empty if there are no adapters."""
    return list(
      self.without([*self.adapter_paths, *self.mtp_prefixes]).weights if self.adapters else ()
    )

  def layers_of(self, path: str) -> tuple[int, ...] | None:
    """The indices of the layers stacked in the variable at `path`. None if it is not stacked."""
    return _layers_of(path, self.stacks)

  def layer_names(self, path: str) -> list[str]:
    """The name of each layer's weight in the array at `path`, such as 'layers.5.ffn.up.kernel'."""
    return self.folding.names(path, self.weights[path].stacked_shape)

  @property
  def shapes(self) -> dict[str, Shape]:
    """The shape of each stored array, by path."""
    return {path: spec.stacked_shape for path, spec in self.weights.items()}

  @property
  def locations(self) -> dict[str, Location]:
    """For each weight's name, the path of its array and its index there."""
    return self.folding.locations(self.shapes)

  @property
  def names(self) -> list[str]:
    return list(self.locations)

  def names_matching(self, pattern: str) -> list[str]:
    """The weight names that a glob matches. Matching an array's path selects all its layers."""
    if self.pipeline.stages > 1 and re.search(r'(stage|block)_[\d?[]', pattern):
      raise UserError(
        f'{pattern!r} names arrays, and a pipeline stores other layers in them. Name the layers '
        "instead, as in 'layers.3.*'."
      )
    found = fnmatch.filter(self.weights, pattern)
    by_path = [name for path in found for name in self.layer_names(path)]
    return by_path or fnmatch.filter(self.names, pattern)

  def lone_layer(self, path: str) -> int | None:
    """The layer index of the router outside any stack that holds `path`, or None if there is none.

    Such routers are numbered after all the stacked layers.
    """
    lone = sorted(key.removesuffix('ids') for key in self.routers if self.layers_of(key) is None)
    numbered = enumerate(lone, sum(map(len, self.stacks.values())))
    return next((number for number, prefix in numbered if path.startswith(prefix)), None)

  @property
  def num_layers(self) -> int:
    """The number of layers, not counting those of multi-token prediction."""
    stacks = self.stacks.items()
    return sum(len(layers) for path, layers in stacks if not path.startswith(self.mtp_prefixes))

  @property
  def bubble(self) -> float:
    """The largest pipeline bubble of any stack, as a fraction. 0 without a pipeline."""
    return max((placed.bubble for placed in self.placements.values()), default=0.0)

  @property
  def parameters(self) -> int:
    return sum(spec.size for spec in self.weights.values() if spec.role != 'buffer')

  @property
  def active_parameters(self) -> int:
    counted = (spec for spec in self.weights.values() if spec.role != 'buffer')
    return sum(round(spec.size * spec.active_share) for spec in counted)

  @property
  def route_slots(self) -> list[tuple[int, str, int]]:
    """(layer, router's path, index in its stack) for each MoE layer M of routes [B, T, M, K]."""
    return sorted(
      (cast(int, layer), path, index)
      for path in self.routers
      for index, layer in enumerate(self.layers_of(path) or [self.lone_layer(path)])
    )

  @property
  def limits(self) -> ModelLimits:
    if not self.routers:
      return ModelLimits(self.vocab_size)
    routes = RouteShape(
      num_layers=max(self.num_layers, self.route_slots[-1][0] + 1),
      moe_layers=tuple(layer for layer, _, _ in self.route_slots),
      top_k=max(router.top_k for router in self.routers.values()),
      num_experts=min(router.num_experts for router in self.routers.values()),
    )
    return ModelLimits(self.vocab_size, routes)

  @property
  def divisions(self) -> list[Division]:
    """The sizes that a mesh has to divide, apart from the batch size."""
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


def _initialize(model: nn.Module, pipeline: Pipeline, ids: jax.Array) -> Any:
  """The readout and the variables of a training pass over these token ids [B, T]."""
  ctx = Context(ids, ids, ids, training=True, step=ids, token_index=ids.astype(jnp.uint32))
  streams = records.PARAMS, records.RANDOM, records.STEP_RANDOM
  keys = dict.fromkeys(streams, jax.random.key(0))
  try:
    with placement.current.set_to(pipeline):
      return model.init_with_output(keys, ctx, mutable=records.COLLECTIONS)
  except (flax_errors.ScopeCollectionNotFound, flax_errors.ModifyScopeVariableError) as error:
    raise UserError(
      'A Layer keeps state that training would not store or update. Declare it with '
      "`self.weight(role='buffer', update=...)`, and other Linen modules with `self.child`. "
      f'Flax says: {str(error).partition(" (https")[0]}'
    ) from error


def _by_path(path: str, adapter: records.Adapter) -> records.Adapter:
  """Makes an adapter's weight names, which a layer records relative to its block, full paths."""
  layer, own = path.rpartition('.')[0], adapter.b.rpartition('.')[0]
  block = layer.removesuffix(own)
  a = adapter.a and block + adapter.a
  return dataclasses.replace(adapter, base=block + adapter.base, a=a, b=block + adapter.b)


def _layers_of(path: str, stacks: Mapping[str, tuple[int, ...]]) -> tuple[int, ...] | None:
  return next((layers for prefix, layers in stacks.items() if path.startswith(prefix)), None)
