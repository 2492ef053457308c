"""What the input pipeline hands to a task."""

from typing import Any, NamedTuple

# Two values of `forced_routed_experts` that are not expert ids: a top-K slot that gets no weight,
# and a token whose experts the router chooses itself.
NO_EXPERT = -1
ROUTE_LIVE = -2


class Batch(NamedTuple):
  """A batch of B packed rows of T tokens: NumPy arrays on the host, or JAX arrays on devices.

  Entry t of `labels`, `weights` and the fields of float32 is about the token that follows
  `input_ids[t]` in its document. A field that the data lacks is None in every batch.
  """

  input_ids: Any  # [B, T] int32
  labels: Any  # [B, T] int32
  weights: Any  # [B, T] float32; 0 on padding and on masked targets
  segment_ids: Any  # [B, T] int32; documents count from 1 within a row, and 0 is padding
  positions: Any  # [B, T] int32; from 0 in each segment
  forced_routed_experts: Any = None  # [B, T, M, K] int32, for M MoE layers and top-K routing
  advantages: Any = None  # [B, T] float32
  sampler_logprobs: Any = None  # [B, T] float32
  extras: Any = None  # By name, [B, T] float32 for each of the task's `extra_fields`
  temperatures: Any = None  # [B, T] float32; the sampling temperature, and 0 on padding
  tempered_logprobs: Any = None  # [B, T] float32; `sampler_logprobs` at those temperatures


INTEGER_FIELDS = ('input_ids', 'labels', 'segment_ids', 'positions', 'forced_routed_experts')


class RouteShape(NamedTuple):
  """What a model needs from recorded routes."""

  num_layers: int
  moe_layers: tuple[int, ...]  # The indices of the MoE layers, from 0.
  top_k: int
  num_experts: int


class ModelLimits(NamedTuple):
  """What an input must know of the model to check its examples."""

  vocab_size: int
  routes: RouteShape | None = None  # None for a dense model.
  extra_fields: tuple[str, ...] = ()  # Fields that the task needs in every record.
  pairs: bool = False  # Whether the task needs a chosen and a rejected answer in every record.
