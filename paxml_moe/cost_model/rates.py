"""The rates that the step-time estimate rests on, each as a share of a chip's published peak.

The kernels' rates were measured on one H100 or H200, with each kernel alone. None was fitted to the
time of a training step. Every other chip is assumed to reach the same shares of its own peaks.
Our TPU kernels were never tuned on hardware, so they get the lower rates of tokamax's GPU kernels.
"""

from typing import NamedTuple

MEASURED_CHIPS = ('h100', 'h200')
_FLOPS, _BYTES = 989e12, 3352e9  # An H100's peaks.

MATMUL = 800e12 / _FLOPS  # cuBLAS ran large matmuls at 776 to 825 TFLOP/s.
GROUPED_MATMUL = 750e12 / _FLOPS  # Our experts' kernels ran the largest at 744 to 766.
TOKAMAX_MATMUL = 335e12 / _FLOPS  # tokamax's grouped matmul ran at 320 to 350.
MEMORY = 2.8e12 / _BYTES  # The rate of XLA's fusions and copies.
LAUNCH_SECONDS = 1.5e-6  # What each of those takes beyond its bytes.
# Linear attention, in the recurrence's own FLOPs. Our kernels have not been timed, so they get the
# rate of flash-linear-attention's.
RECURRENCE, XLA_RECURRENCE = 37e12 / _FLOPS, 6.5e12 / _FLOPS

# We have timed no collective. Others report 600 of NVLink's 900 GB/s for an exchange of tokens.
LINK = 2 / 3
# NCCL's kernels are assumed to hold this share of a GPU's multiprocessors while they run.
GPU_TAKEN_BY_COLLECTIVES = 0.2


class AttentionRates(NamedTuple):
  """Masked scores in a computed tile count as work. The backward pass counts as two forward."""

  forward: float
  backward: float
  tokamax_backward: float


NARROW_ATTENTION = AttentionRates(365e12 / _FLOPS, 298e12 / _FLOPS, 197e12 / _FLOPS)  # Heads of 64.
WIDE_ATTENTION = AttentionRates(609e12 / _FLOPS, 395e12 / _FLOPS, 263e12 / _FLOPS)  # Heads of 128.

# The factors on a time that give the two ends of its range. The first pair is the error of timing
# XLA's own kernels by their bytes, over 34 measured steps. The second is a judgement.
MEASURED_RANGE, UNMEASURED_RANGE = (0.9, 1.3), (0.7, 2.0)
