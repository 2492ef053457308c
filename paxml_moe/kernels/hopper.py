"""Helpers of our Mosaic GPU kernels for Hopper GPUs. This imports Pallas, so import it late."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import mosaic_gpu

Ref = Any  # An array in global or shared memory, or a barrier, inside a kernel.


def operand_buffer(*shape: int, swizzle: int = 128) -> Any:
  """A bfloat16 buffer in shared memory, in tiles of `swizzle` bytes across, as wgmma reads it."""
  transforms = plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle)
  return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def load_per_row(vector: Ref) -> jax.Array:
  """A vector [64] in global memory, laid out to broadcast along the rows of a wgmma's result."""
  return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def kernel(
  body: Callable[..., None],
  *,
  name: str,
  out_type: Any,
  flops: float = 0,
  unread_bytes: int = 0,
  **options: Any,
) -> Callable[..., Any]:
  """`plgpu.kernel`, with its name and its FLOPs recorded in the compiled program.

  Args:
    body: Takes the inputs, the outputs and the scratch buffers, as `Ref`s.
    name: What profiles and compiled programs call it.
    out_type: The shape and dtype of its output, or a list of them.
    flops: The FLOPs of one call, recorded in a named scope for the HLO FLOP counter.
    unread_bytes: How much of its inputs a call never reads, for the count of memory traffic.
    **options: Further arguments of `plgpu.kernel`.
  """
  launch = plgpu.kernel(body, out_type=out_type, kernel_name=name, **options)
  if unread_bytes:
    launch = jax.named_scope(f'{mosaic_gpu.UNREAD_SCOPE}{unread_bytes}')(launch)
  return jax.named_scope(f'{mosaic_gpu.FLOPS_SCOPE}{round(flops)}')(launch)
