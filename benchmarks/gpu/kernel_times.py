"""Each kernel's time by the device's own clock, from JAX's profiler."""

import collections
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

OTHER = 'XLA and cuBLAS'
_MOSAIC_SUFFIX = '_mosaic_gpu'  # It follows a kernel's own name in the name of its symbol.


class KernelTime(NamedTuple):
  """For one call of a function."""

  seconds: float
  launches: float


def profile_options() -> jax.profiler.ProfileOptions:
  options = jax.profiler.ProfileOptions()
  options.python_tracer_level = 0  # It would slow the host, and bury the device's work.
  return options


def measure(call: Callable[[], Any], repeats: int) -> dict[str, KernelTime]:
  """The mean time of each Mosaic GPU kernel, by name, and of all `OTHER` work together."""
  jax.block_until_ready(call())  # The first call loads the kernels.
  with tempfile.TemporaryDirectory() as folder:
    with jax.profiler.trace(folder, profiler_options=profile_options()):
      for _ in range(repeats):
        jax.block_until_ready(call())
    (file,) = pathlib.Path(folder).rglob('*.xplane.pb')
    profile = jax.profiler.ProfileData.from_file(str(file))
  return read(profile, repeats, jax.default_backend())


def read(profile: Any, repeats: int, platform: str) -> dict[str, KernelTime]:
  """The slowest comes first."""
  nanoseconds = collections.defaultdict(list)
  for event in _device_events(profile, platform):
    name, is_mosaic, _ = event.name.partition(_MOSAIC_SUFFIX)
    nanoseconds[name if is_mosaic else OTHER].append(event.duration_ns)
  if not nanoseconds:
    raise SystemExit('The profile holds no work of the device. On a GPU, the profiler needs CUPTI.')
  return {
    name: KernelTime(sum(durations) / 1e9 / repeats, len(durations) / repeats)
    for name, durations in sorted(nanoseconds.items(), key=lambda item: -sum(item[1]))
  }


def _device_events(profile: Any, platform: str) -> Iterator[Any]:
  for plane in profile.planes:
    for line in plane.lines:
      if platform == 'cpu':  # In a rehearsal, XLA's operations on the host's threads stand in.
        yield from (event for event in line.events if 'hlo_op' in dict(event.stats))
      # A GPU's other lines are summaries of the same work.
      elif plane.name.startswith('/device:GPU') and line.name.startswith('Stream'):
        yield from line.events
