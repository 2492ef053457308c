"""The flags with which XLA overlaps FSDP's collectives with the neighbouring layers, on GPUs.

They were chosen by the compiled schedule, for which docs/performance.md has the figures.
"""

from typing import Any

from paxml_moe.hardware import host
from paxml_moe.hardware.chips import Chip

# Earlier releases lack some of these flags and spell others differently.
_FIRST_RELEASE = (0, 12, 1)
_FLAGS = {
  # Each iteration of a scan gathers the weights of the next. XLA delays reduce-scatters by default.
  # Do not pipeline all-reduces too: that aborts the compiler of jax 0.12.1.
  'xla_gpu_pipeline_all_gather': 'COLLECTIVE_PIPELINING_MODE_ON',
  # With one layer in a loop's body, XLA copies what each iteration hands to the next.
  'xla_gpu_enable_while_loop_double_buffering': True,
  # XLA takes our kernels to last no time, and so cannot place collectives by their duration. These
  # two queue all of a layer's collectives before its first matmul.
  'xla_gpu_experimental_parallel_collective_overlap_limit': 16,
  'xla_gpu_experimental_collective_start_as_early_as_possible': True,
}
# The scheduler plans for this share of the GPU's memory, whatever JAX may allocate. It takes the
# step's arguments off that, and gives up overlapping at this percentage of the rest.
_XLA_MEMORY_SHARE, _XLA_PERCENT = 0.8, 95


def is_available(platform: str) -> bool:
  return platform == 'gpu' and host.jaxlib_release() >= _FIRST_RELEASE


def flags(chip: Chip | None, state_bytes: int) -> dict[str, Any]:
  """The flags for a step whose weights and optimizer state take `state_bytes` of each GPU."""
  if chip is None or (planned := _XLA_MEMORY_SHARE * chip.hbm_bytes - state_bytes) <= 0:
    return dict(_FLAGS)
  percent = int(_XLA_PERCENT * (chip.capacity_bytes - state_bytes) / planned)
  return _FLAGS | {'xla_gpu_memory_limit_slop_factor': max(percent, 1)}
