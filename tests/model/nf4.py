"""The rounding of an MoE under FROZEN_DTYPE=nf4, by its plain formulas."""

import numpy as np

from paxml_moe.kernels.block_formats import NIBBLES


def in_nf4(weight, spec):
  """Each value is the nearest level, in blocks of up to 64 inputs. Only experts have 16 levels."""
  block = np.gcd(spec.fan_in, 64)
  outputs = np.prod([spec.shape[dim] for dim in spec.matrix[1]])
  blocks = weight.reshape(-1, block, outputs, 1)
  largest = np.abs(blocks).max(1, keepdims=True)
  if 'experts' not in spec.axes:
    step = (largest * np.float32(1 / 127)).astype('bfloat16').astype('float32')
    return (np.round(blocks * (1 / np.where(step, step, 1))).clip(-127, 127) * step).reshape(
      weight.shape
    )
  levels = largest * NIBBLES['nf4']
  nearest = np.abs(levels - blocks).argmin(-1)[..., None]
  return np.take_along_axis(levels, nearest, -1).reshape(weight.shape)
