"""The only module that calls tokamax, a library of Mosaic GPU kernels.

tokamax's public functions take neither the mask of a packed sequence nor our tile sizes, and fall
back to XLA silently. So this calls its private ops, and accepts only the `RELEASES` that it was
tested with. Arrays are bfloat16 and local to one device.
"""

import contextlib
import importlib.metadata
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.hardware import chips, host, topologies
from paxml_moe.utils.scopes import Scoped

RELEASES = ('0.0.17', '0.0.18')
# A named scope such as 'kernel_flops_1024' gives the HLO FLOP counter its kernels' FLOPs.
FLOPS_SCOPE = 'kernel_flops_'
UNREAD_SCOPE = 'kernel_unread_'  # Likewise, the bytes of a kernel's operands that it never reads.
AMPERE, HOPPER, BLACKWELL = 8, 9, 10
_CAPABILITIES = ('8.0', '9.0', '10.0', '10.3')  # Other GPUs have too little shared memory.
# While this is true, kernels are chosen for a known GPU as if the cuda extra were installed. That
# is for estimating their time: without the extra, they cannot be traced.
as_if_installed = Scoped(False)


class KeyRange(NamedTuple):
  """Query t sees the keys from `start` up to, but not including, `end`. Both are [B, 1, T]."""

  start: Array
  end: Array | None  # None is a causal mask, in which query t's range ends at t + 1.


def release() -> str | None:
  try:
    return importlib.metadata.version('tokamax')
  except importlib.metadata.PackageNotFoundError:
    return None


def unsupported_reason(device_kind: str, dtype: str) -> str | None:
  """Why no tuned GPU kernel can run on this device in this dtype, or None if one can."""
  if dtype != 'bfloat16':
    return f'the tuned kernels take bfloat16, not {dtype}'
  if not as_if_installed.get():
    if release() is None or not host.has_cuda_plugin():
      return 'the tuned kernels need the cuda extra on Python 3.12 or newer'
    if release() not in RELEASES:
      return f'the tuned kernels need tokamax {" or ".join(RELEASES)}, not {release()}'
  if _capability(device_kind) not in _CAPABILITIES:
    return f'tokamax has no kernels for the {device_kind}'
  return None


def generation(device_kind: str) -> int:
  """The major number of the compute capability."""
  return int(float(_capability(device_kind)))


def _capability(device_kind: str) -> str:
  if as_if_installed.get() and isinstance(chip := chips.of_kind(device_kind), chips.Gpu):
    return f'{chip.capability:.1f}'
  return getattr(_device(device_kind), 'compute_capability', '')


def multiprocessors(device_kind: str) -> int:
  return _device(device_kind).core_count


def building_for(device_kind: str) -> contextlib.AbstractContextManager[Any]:
  """Makes such a GPU the default device, for which tokamax traces and Mosaic lowers."""
  return jax.default_device(_device(device_kind))


def attention(
  device_kind: str, query: Array, key: Array, value: Array, keys: KeyRange
) -> tuple[Array, Any]:
  """softmax(query · key) · value, with shapes as in `attend`, and the softmax's statistics.

  These are each query's largest logit and its sum of exponentials, both [B, N, T].
  """
  # The FLOP count assumes that the mask hides half of the query-key pairs, unless all keys precede
  # all queries.
  is_full = keys.end is not None and key.shape[1] == query.shape[1]
  flops = _pairs(query, key) * (1 + is_full) * (key.shape[-1] + value.shape[-1])
  with _calling(device_kind, flops):
    return _attention_op()(query, key, value, **_attention_options(keys), return_residuals=True)


def attention_gradients(
  device_kind: str, inputs: Any, keys: KeyRange, outputs: Any, grad: Array
) -> tuple[Array, Array, Array]:
  """The gradients of the query, key and value in `inputs`. `outputs` are `attention`'s."""
  (query, key, value), (mixed, statistics) = inputs, outputs
  # For the FLOP count: tokamax's two backward kernels make seven matmuls in all. They skip the
  # masked half of the query-key pairs only under a plain causal mask (`keys.end` is None).
  pairs = _pairs(query, key) // (2 if keys.end is None else 1)
  with _calling(device_kind, pairs * (4 * key.shape[-1] + 3 * value.shape[-1])):
    op = _attention_op()
    options = op.bind(*inputs, **_attention_options(keys)).kwargs
    grads = op.vjp(statistics, mixed, grad, *inputs, **options)
  return grads['q'], grads['k'], grads['v']


def grouped_matmul(device_kind: str, x: Array, weight: Array, sizes: Array, fill: float) -> Array:
  """Multiplies each group's rows of x [R, in] by its matrix in weight [G, in, out].

  The groups, of `sizes` [G], lie one after another from row 0. Later rows are left unwritten.
  `fill` is the expected fraction of rows in use, for the FLOP count.
  """
  _, inner, columns = weight.shape
  blocks: dict[int, dict[str, Any]] = {
    AMPERE: {'block_n': 128, 'block_k': 32, 'num_stages': 3, 'persistent': False},
    HOPPER: {'block_n': 64, 'block_k': math.gcd(inner, 128), 'num_stages': 4},
    BLACKWELL: {
      'block_n': 128,
      'block_k': math.gcd(inner, 128),
      'num_stages': 2,
      'persistent': False,
      'collective': columns % 256 == 0,
    },
  }
  with _calling(device_kind, 2 * fill * x.size * columns):
    op = _ragged_dot_op(block_m=128, **blocks[generation(device_kind)])
    return op(x, weight, group_sizes=sizes, precision=jax.lax.Precision.DEFAULT)


def _attention_op() -> Any:
  from tokamax._src.ops.attention import pallas_mosaic_gpu

  return pallas_mosaic_gpu.PallasMosaicGpuFlashAttention()


def _attention_options(keys: KeyRange) -> dict[str, Any]:
  from tokamax._src.ops.attention.base import Mask

  mask = Mask(k_start=keys.start, k_end=keys.end, is_causal=keys.end is None)
  return {'mask': mask, 'logits_scale': 1.0, 'logits_dtype': jnp.float32}


def _ragged_dot_op(**blocks: Any) -> Any:
  """tokamax's ragged dot. Our blocks are the usual winners in its tuning records, or defaults."""
  from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu

  config = pallas_mosaic_gpu.Config(**blocks, split_k=1, grid_tile_width=4)
  return pallas_mosaic_gpu.PallasMosaicGpuRaggedDot(config=config)


def _pairs(query: Array, key: Array) -> int:
  return math.prod(query.shape[:3]) * key.shape[1]


@contextlib.contextmanager
def _calling(device_kind: str, flops: float) -> Iterator[None]:
  import tokamax

  with (
    building_for(device_kind),
    jax.default_matmul_precision(None),
    # tokamax's autotuning cache lacks packed sequences, and each miss logs a long warning.
    tokamax.config.ignore_autotuning_cache(True),
    jax.named_scope(f'{FLOPS_SCOPE}{round(flops)}'),
  ):
    yield


def _device(device_kind: str) -> Any:
  """A local device of this kind, or else a compile-only stand-in, or None for an unknown GPU."""
  if (local := jax.local_devices()[0]).device_kind == device_kind:
    return local
  chip = chips.of_kind(device_kind)
  return topologies.Topology(chip, 1).devices()[0] if isinstance(chip, chips.Gpu) else None
