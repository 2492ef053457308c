"""Builds small tests of the expert MLP, with a model's own widths and options, for `verify`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from paxml_moe.kernels.activations import Glu
from paxml_moe.kernels.expert_mlp import api, layout, reference
from paxml_moe.kernels.expert_mlp.params import (
  Adapters,
  Bank,
  ExpertParams,
  Routing,
  Tokens,
  is_standard,
)
from paxml_moe.kernels.expert_mlp.unfused.mlp import Sorter
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.kernels.op_spec import Case
from paxml_moe.sharding import Stored

# Narrow experts are tested with more tokens, so that each SM of a GPU still gets several tiles.
MAX_TOKENS, _MIN_TOKENS, _TILE_COLUMNS = 24_000, 1500, 256
# Large arrays repeat a pool of this many random numbers: a prime, so that no two rows are equal.
_POOL = 1_000_003
_EXPERTS, _TOP_K = 4, 2
_IDS = (-1, 0, 0, 0, 2, 3, 3)  # Expert ids to sample: uneven loads, expert 1 idle, -1 for none.


@dataclasses.dataclass(frozen=True)
class ExpertOptions:
  """The static options of `ExpertParams`: everything but its arrays."""

  activation: Any  # A `Glu`, or `Ungated` for experts that have no gate.
  weight_input: bool = False
  has_biases: bool = False
  lora_rank: int = 0

  @classmethod
  def of(cls, params: Bank) -> 'ExpertOptions | None':
    """The options of these experts, or None for a custom `ExpertBank`."""
    if not is_standard(params):
      return None
    rank = params.adapters.factors[0][0].shape[-1] if params.adapters else 0
    return cls(params.activation, params.weight_input, bool(params.biases), rank)


SWIGLU = ExpertOptions(Glu())


@dataclasses.dataclass(frozen=True)
class ExpertsProblem:
  """Random tokens and experts of `width` × `hidden`."""

  dtype: str
  width: int
  hidden: int
  options: ExpertOptions = SWIGLU
  token_dtype: str | None = None

  def case(self, kernels: Kernels) -> Case:
    """A test of `api.expert_mlp` on these kernels."""

    def op(x: Array, routing: Routing, params: ExpertParams) -> Array:
      x, fp8 = layout.convert(x, self.width, kernels.needs_3d), None
      if self.token_dtype:
        scales = 0.5 ** (jnp.arange(len(x)) % 3)  # Scaling by a power of two is exact.
        fp8 = (x / layout.per_row(scales, x)).astype(self.token_dtype), scales
      sorter = Sorter(kernels, routing.ids.size, self.width, kernels.needs_3d)
      y = api.expert_mlp(Tokens(x, fp8), routing, params, sorter)
      return layout.flatten(y.values, self.width)

    tiles_across = math.ceil(min(self.width, self.hidden) / _TILE_COLUMNS)
    tokens = min(max(MAX_TOKENS // tiles_across, _MIN_TOKENS), MAX_TOKENS)
    case = self.case_for(op, tokens, _EXPERTS, _TOP_K)
    return case._replace(precision='8 bits') if kernels.quantizer else case

  def case_for(self, op: Callable[..., Array], tokens: int, experts: int, top_k: int) -> Case:
    """A test of any `op` that should equal `reference.expert_mlp`. 4 must divide `experts`."""
    limit = self.options.activation.limit
    choices = [-1 if at < 0 else first + at for first in range(0, experts, _EXPERTS) for at in _IDS]

    def make_inputs(random: np.random.Generator) -> tuple[Any, ...]:
      def normal(*shape: int, std: float = 1.0) -> np.ndarray:
        pool = std * random.standard_normal(min(math.prod(shape), _POOL), np.float32)
        return np.resize(pool.astype(self.dtype), shape)

      def weight(name: str, *shape: int) -> Stored:
        value: Any = normal(experts, *shape, std=shape[0] ** -0.5 if len(shape) == 2 else 0.5)
        unsharded = ((),) * value.ndim
        return Stored(value, unsharded, unsharded, ('experts',), name)

      params = self._params(weight)
      # With a clamped activation, x is large enough that some pre-activations are clamped.
      x = normal(tokens, self.width, std=limit / 3 if limit else 1)
      x = x.astype(self.token_dtype or self.dtype).astype(self.dtype)
      ids = random.choice(choices, (tokens, top_k)).astype(np.int32)
      weights = random.uniform(0.1, 1, ids.shape).astype(np.float32)
      return ids, normal(tokens, self.width), x, weights, params

    def formula(x: Array, routing: Routing, params: ExpertParams) -> Array:
      # A clamped activation's derivative jumps at the limit, so the reference must round the
      # pre-activations as the op does.
      def rounded(*pair: Array) -> Array:
        bits = jnp.finfo(self.dtype).nmant
        return params.activation(*(jax.lax.reduce_precision(half, 8, bits) for half in pair))

      experts = dataclasses.replace(params, activation=rounded) if limit else params
      return reference.expert_mlp(x, routing, experts)

    return Case(_with_gradients(op), _with_gradients(formula), make_inputs, self.dtype)

  def _params(self, weight: Callable[..., Stored]) -> ExpertParams:
    width, hidden, options = self.width, self.hidden, self.options
    inward = ('gate', 'up') if isinstance(options.activation, Glu) else ('up',)
    gate = weight('gate', width, hidden) if 'gate' in inward else None
    up, down, adapters = weight('up', width, hidden), weight('down', hidden, width), None
    outputs = dict.fromkeys(inward, hidden) | {'down': width} if options.has_biases else {}
    biases = tuple(weight(f'{name}_bias', size) for name, size in outputs.items())
    if rank := options.lora_rank:
      into = {name: weight(f'{name}_b', rank, hidden) for name in inward}
      out = {'down': weight('down_b', rank, width)}
      factors = [(weight('in_a', width, rank), into), (weight('out_a', hidden, rank), out)]
      adapters = Adapters(factors, scale=0.5)
    return ExpertParams(gate, up, down, options.activation, options.weight_input, biases, adapters)


def _with_gradients(mlp: Callable[[Array, Routing, ExpertParams], Array]) -> Callable[..., Any]:
  def run(ids: Array, grad: Array, *inputs: Any) -> Any:
    y, pullback = jax.vjp(lambda x, weights, params: mlp(x, Routing(ids, weights), params), *inputs)
    return y, pullback(grad)

  return run
