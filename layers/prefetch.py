"""All-gathers each layer's FSDP weights while the previous layer runs, forward and backward.

The scan over layers carries the gathered weights. In the backward pass they travel as that carry's
cotangent, which is otherwise unused, since weight gradients go straight to the sharded weights. So
no gathered weights are saved for the backward pass.

In a scanned training step on GPUs, XLA does this instead, for the experts and the gradients too
(see `hardware.gpu_pipelining`).
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from paxml_moe import sharding
from paxml_moe.base_layer import quantized
from paxml_moe.base_layer.core import as_stored, cast_for_use
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.op_spec import Implementation, OpSpec
from paxml_moe.sharding.storage import InStack, xla_can_prefetch
from paxml_moe.weights import WeightSpec

Weights = Mapping[tuple[str, ...], jax.Array]
Specs = Mapping[tuple[str, ...], WeightSpec]
SCOPE = 'prefetch'  # The name of the prefetching all-gathers in traces and profiles.


@dataclasses.dataclass(frozen=True)
class PrefetchSpec(OpSpec):
  has_loop: bool
  scans: bool

  def implementation(self, target: Backend) -> Implementation:
    name = 'not prefetched'
    if not self.has_loop:
      reason = 'no layer repeats'
    elif sharding.num_shards('storage') == 1:
      reason = 'no mesh axis shards the weights'
    elif sharding.num_shards('stages') > 1:
      name, reason = 'prefetched only outside the pipeline', 'pipeline stages do not support it'
    elif self.scans and xla_can_prefetch(target.name):
      name, reason = 'prefetched one layer ahead by XLA, and gradients reduced one behind', None
    else:
      name, reason = 'prefetched one layer ahead, except for the experts', None
    return Implementation('weights', name, unsupported_reason=reason)


@jax.named_scope(SCOPE)
def after_block(x: Any, written: Any) -> tuple[Any, Any]:
  """Returns a block's output and its statistics, which are not awaited before the block ends.

  Collectives run in order. To wait mid-block for the all-reduce of the experts' loads would be to
  wait for all of the next layer's weights.
  """
  return jax.lax.optimization_barrier((x, written))


@jax.named_scope(SCOPE)
def fetch(specs: Specs, stacked: Weights, iteration: Any) -> Weights:
  """All-gathers one iteration's slice of each stacked weight. An index out of range is clamped."""

  def own_slice(layers: jax.Array) -> jax.Array:
    return InStack(layers, jax.lax.clamp(0, iteration, len(layers) - 1)).layer()

  def gather(layers: Any, spec: WeightSpec) -> jax.Array:
    layer = jax.tree.map(own_slice, layers)
    if quantized.is_quantized(layer):
      spec = dataclasses.replace(spec, quantized=layer.format)
      return quantized.unpacked(layer.held, None, spec, name='').value
    return sharding.constrain(as_stored(cast_for_use(layer, spec), spec.axes).value, spec.axes)

  return {path: gather(stacked[path], spec) for path, spec in specs.items()}


def is_worth_fetching(spec: Any) -> bool:
  """True for all matrices but the experts'.

  Those are too large to hold for two layers, and their all-gather already overlaps attention.
  """
  return isinstance(spec, WeightSpec) and len(spec.shape) > 1 and 'experts' not in spec.axes


def with_next_weights(block: Callable[..., Any], specs: Specs) -> Callable[..., Any]:
  """Makes `block(x, fetched, others)` also return the gathered weights for the next iteration.

  The result takes the stacked weights and the iteration too. `block` must close over no tracer.
  """

  @jax.custom_vjp
  def run(x: Any, fetched: Weights, others: Any, stacked: Weights, iteration: Any) -> Any:
    return block(x, fetched, others), fetch(specs, stacked, iteration + 1)

  def forward(x: Any, fetched: Weights, others: Any, stacked: Weights, iteration: Any) -> Any:
    pullback: Any
    results, pullback = jax.vjp(block, x, fetched, others)
    pullback.args_res[1] = None
    return (results, fetch(specs, stacked, iteration + 1)), (pullback, stacked, iteration)

  def backward(saved: Any, grads: Any) -> Any:
    (pullback, stacked, iteration), (result_grads, fetched) = saved, grads
    pullback.args_res[1] = fetched
    x_grad, _, other_grads = pullback(result_grads)
    return x_grad, fetch(specs, stacked, iteration - 1), other_grads, None, None

  run.defvjp(forward, backward)
  return run


def finish(specs: Specs, x: Any, fetched: Weights, stacked: Weights, last: int) -> Any:
  """Returns x, the loop's result. The backward pass gathers the weights of iteration `last`."""
  identity = jax.custom_vjp(lambda x, fetched, stacked: x)
  identity.defvjp(
    lambda x, fetched, stacked: (x, stacked),
    lambda stacked, grad: (grad, fetch(specs, stacked, last), None),
  )
  return identity(x, fetched, stacked)
