"""NormalFloat rounding by its plain formula."""

import numpy as np

from paxml_moe.kernels.block_formats import NIBBLES


def in_nf4(weight, spec):
  """Each value is the nearest level, in blocks of up to 64 inputs."""
  block = np.gcd(spec.fan_in, 64)
  outputs = np.prod([spec.shape[dim] for dim in spec.matrix[1]])
  blocks = weight.reshape(-1, block, outputs, 1)
  levels = np.abs(blocks).max(1, keepdims=True) * NIBBLES['nf4']
  nearest = np.abs(levels - blocks).argmin(-1)[..., None]
  return np.take_along_axis(levels, nearest, -1).reshape(weight.shape)
