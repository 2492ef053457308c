"""Counts the matmul FLOPs that one device runs in a step, from its optimized HLO."""

import math
import re
from typing import NamedTuple

import numpy as np

from paxml_moe.compilation import hlo
from paxml_moe.compilation.hlo_text import Instruction
from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.attention import ring

_RECOMPUTED = 'rematted_computation'  # JAX's name scope for ops that remat recomputes.
# For each Splash attention kernel: how many matmuls it runs of the size of QKᵀ, and of the size of
# the attention weights times V.
_SPLASH_PRODUCTS = {'fwd': (1, 1), 'dq': (2, 1), 'dkv': (2, 2)}


class StepFlops(NamedTuple):
  executed: int
  recomputed: int  # The FLOPs that remat adds. They are included in `executed`.


def count(hlo_text: str) -> StepFlops:
  """The FLOPs of a step, assuming balanced experts and that causal attention skips half."""
  executed = recomputed = 0
  for step, calls, _ in hlo.schedule(hlo_text):
    for part in step.with_contents():
      flops = calls * flops_of(part)
      executed += flops
      recomputed += flops * (_RECOMPUTED in part.scope)
  return StepFlops(executed, recomputed)


def flops_of(instruction: Instruction) -> int:
  """The FLOPs of one call of a matmul or a kernel. Any other instruction counts as 0."""
  if instruction.opcode == 'convolution':
    return _convolution_flops(instruction)
  if is_gpu_matmul(instruction):
    return _gpu_matmul_flops(instruction)
  if instruction.opcode != 'custom-call':
    return 0
  if is_gpu_kernel(instruction):
    return int(instruction.attribute(rf'{mosaic_gpu.FLOPS_SCOPE}(\d+)') or 0)
  if splash := re.search(r'splash_m[hq]a_(fwd|dq|dkv)', instruction.name):
    return _splash_flops(instruction, *_SPLASH_PRODUCTS[splash[1]])
  return int(instruction.attribute(r'"cost_estimate":\{"flops":"?(\d+)') or 0)


def is_gpu_kernel(instruction: Instruction) -> bool:
  """Whether this calls a Mosaic GPU kernel, from this package or from tokamax."""
  return instruction.attributes.startswith('custom_call_target="mosaic_gpu')


def gpu_kernel_name(kernel: Instruction) -> str:
  """The kernel's name, which Pallas records as the scope that encloses the call."""
  return kernel.scope.rpartition('/')[0].rpartition('/')[2] or kernel.name


def is_gpu_matmul(instruction: Instruction) -> bool:
  """Whether this is an XLA dot or a cuBLAS call. Both multiply their first two operands."""
  return instruction.opcode == 'dot' or 'custom_call_target="__cublas' in instruction.attributes


def _gpu_matmul_flops(matmul: Instruction) -> int:
  pattern = r'lhs_contracting_dim(?:s=\{|ensions":\[)([^\]}]*)'
  contracted = re.findall(r'\d+', matmul.attribute(pattern) or '')
  left = matmul.operands[0].arrays[0].dims
  return 2 * math.prod(matmul.arrays[0].dims) * math.prod(left[int(dim)] for dim in contracted)


def _splash_flops(kernel: Instruction, key_products: int, value_products: int) -> int:
  arrays = (array for operand in kernel.operands for array in operand.arrays)
  query, key, value, *_ = (array.dims for array in arrays if array.dtype in ('bf16', 'f32'))
  pairs = math.prod(query[:-1]) * key[-2] // (1 if ring.UNMASKED_SCOPE in kernel.scope else 2)
  return 2 * pairs * (key_products * key[-1] + value_products * value[-1])


def _convolution_flops(convolution: Instruction) -> int:
  """XLA:TPU writes every matmul as a convolution, with its batch dims as spatial dims."""
  labels = re.split('_|->', str(convolution.attribute(r'dim_labels=(\w+->\w+)')))
  inputs, kernel, result = (
    dict(zip(letters, instruction.arrays[0].dims, strict=True))
    for letters, instruction in zip(labels, [*convolution.operands, convolution], strict=True)
  )
  window = dict(re.findall(r'(\w+)=(\S+)', convolution.attribute(r'window=\{(.*?)\}') or ''))

  def setting(name: str, dim: str, default: int) -> int:
    return int(window[name].split('x')[int(dim)].split('_')[0]) if name in window else default

  def taps(dim: str) -> int:
    """How many (output, kernel) positions along `dim` read real input, not padding or dilation."""
    starts = np.arange(result[dim]) * setting('stride', dim, 1) - setting('pad', dim, 0)
    places = starts[:, None] + np.arange(kernel[dim]) * setting('rhs_dilate', dim, 1)
    index, hole = np.divmod(places, setting('lhs_dilate', dim, 1))
    return int(np.sum((hole == 0) & (index >= 0) & (index < inputs[dim])))

  spatial = math.prod(taps(dim) for dim in result if dim.isdigit())
  return 2 * result['b'] * result['f'] * kernel['i'] * spatial
