"""What the processes of one run have to agree on. With one process, each call is trivial."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_leader() -> bool:
  """Whether this is the process that writes the run's shared files."""
  return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
  """Every process's JSON-able value. All must call this at the same point, on the main thread."""
  if jax.process_count() == 1:
    return [value]
  encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
  longest = int(multihost_utils.process_allgather(np.int32(len(encoded))).max())
  size = 1 << longest.bit_length()  # Few sizes, so few compilations.
  padded = np.pad(encoded, (0, size - len(encoded)), constant_values=ord(' '))
  return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]
