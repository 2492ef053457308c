"""The Linen collections that carry a layer's side inputs and outputs, and the records in them.

`Repeat` stacks every collection over layers in the same way, with or without scan and remat.
"""

import dataclasses
import enum
from typing import Literal

import jax
from flax import struct

PARAMS = 'params'
FACTS = 'facts'  # Static records for `Blueprint`, such as WeightSpec. Written by `init`.
AUX_LOSSES = 'aux_losses'
SUMMARIES = 'summaries'
UPDATE_SIGNALS = 'update_signals'
ROUTES = 'routes'
FORCED_ROUTES = 'forced_routes'
CACHE = 'cache'
GRADIENT_SINKS = 'gradient_sinks'  # Arrays that receive gradients instead of the weights.
PART_SUMS = 'part_sums'  # This microbatch's sums for aux losses that use batch-wide means.
BATCH_SUMS = 'batch_sums'  # The same sums as `PART_SUMS`, but over the global batch.
LAYER_OUTPUTS = 'layer_outputs'
COLLECTIONS = (
  *(PARAMS, FORCED_ROUTES, GRADIENT_SINKS, BATCH_SUMS),
  *(FACTS, AUX_LOSSES, SUMMARIES, UPDATE_SIGNALS, ROUTES, CACHE, PART_SUMS, LAYER_OUTPUTS),
)
FETCHED = 'fetched'  # Weights that were all-gathered (prefetched) while the previous block ran.
IN_STACK = 'in_stack'  # For each of a block's weights, the stacked array that it is a slice of.
RANDOM = 'dropout'  # Linen's usual RNG stream. It has a different key in each microbatch.
# The RNG stream whose key all microbatches share. It exists only in training steps, and not in jobs
# started by release 0.1.0 or 0.2.0. Where it is absent, `RANDOM` is used instead.
STEP_RANDOM = 'step'
ROUTING_WEIGHT = 'routing_weight'  # A summary that each router has while `ROUTES` are recorded.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Stacked:
  """Records that the variables of `child` are stacked along a leading axis, over these layers."""

  child: str
  layers: tuple[int, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Flops:
  """The matmul FLOPs of one layer's forward pass, summed over all the tokens of its input."""

  count: float


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Mixing:
  """The products that a layer's attention or recurrence computes, for the estimate of its time.

  Attributes:
    queries: The number of tokens times the number of heads.
    keys: The mean number of keys that a query is multiplied with, or of rows in a recurrent state.
    width: The multiply-adds for one query and one key.
  """

  op: Literal['attention', 'sparse attention', 'recurrence']
  queries: int
  keys: float
  width: int

  @property
  def flops(self) -> float:
    return 2 * self.queries * self.keys * self.width


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RouteSpec:
  top_k: int
  num_experts: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ExpertGroups:
  """Records that a router limits each token to some of this many groups of consecutive experts."""

  count: int


@jax.tree_util.register_static
class Mark(enum.Enum):
  """What a layer can record about itself for `Blueprint`."""

  POOLS_LOSS = enum.auto()  # The layer has an auxiliary loss that needs sums over the global batch.
  PREFETCHES = enum.auto()  # The stack all-gathers each layer's weights one scan iteration early.
  IS_MTP = enum.auto()  # The layer and its children are used only for multi-token prediction.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Adapter:
  """An adapter, by its weights' names. The effective weight is base + scale * a @ b.

  With no `a`, it has full rank: `b` is added to these `rows` of the base, or else to all of it.
  """

  base: str
  a: str | None
  b: str
  scale: float = 1.0
  rows: tuple[int, ...] | None = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FullRank:
  """Asks for a full-rank adapter on each weight whose name one of these globs matches."""

  patterns: tuple[str, ...]


@struct.dataclass
class AuxLoss:
  total: jax.Array  # The loss summed over non-padding tokens, to be divided by their global count.
  over_layers: Literal['mean', 'sum'] = struct.field(pytree_node=False, default='mean')


class Unstacked(struct.PyTreeNode):
  """A stacked variable as one array for each layer, which decoding can use without a copy."""

  layers: tuple[jax.Array, ...]


def is_unstacked(node: object) -> bool:
  return isinstance(node, Unstacked)
