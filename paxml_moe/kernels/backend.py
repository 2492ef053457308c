"""The devices that kernels are chosen for: those of the current mesh, which may not be here."""

import contextlib
import dataclasses
from typing import Literal

import jax

from paxml_moe.distributed.nodes import Span

# The ops that PLAIN_KERNELS can put on the XLA fallback.
SWITCHES = ('attention', 'experts', 'recurrence', 'mhc')


@dataclasses.dataclass(frozen=True)
class Backend:
  """A kind of device, and the run's kernel options. Anything but a TPU or a CPU is a 'gpu'."""

  name: Literal['tpu', 'gpu', 'cpu']
  device_kind: str = ''  # As JAX reports it, such as 'TPU v5' or 'NVIDIA H200'.
  interpret: bool = False  # Whether a CPU stands in for the device, and interprets its kernels.
  plain: frozenset[str] = frozenset()  # The `SWITCHES` that must use the XLA fallback.
  failed: frozenset[str] = frozenset()  # Names of implementations that failed verification.
  expert_span: Span = Span()  # The nodes and processes over which the mesh splits the experts.

  def __str__(self) -> str:
    return self.name if self.device_kind in ('', self.name) else f'{self.name} ({self.device_kind})'

  @property
  def has_ragged_all_to_all(self) -> bool:
    """False on a CPU, also where it stands in for an accelerator."""
    return 'cpu' not in (self.name, self.device_kind) and not self.interpret


# The back end that `use` forces. Unlike a `ContextVar`, it is in the key of JAX's tracing caches.
_forced = jax.make_user_context(None)


def current() -> Backend:
  """The back end for the code being traced."""
  if forced := _forced.value:
    return forced
  device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
  if device.platform == 'tpu':
    return Backend('tpu', device.device_kind)
  return Backend('cpu' if device.platform == 'cpu' else 'gpu', device.device_kind)


def is_one_device() -> bool:
  """Whether the code being traced is for a lone device, on which no array is sharded."""
  return jax.sharding.get_abstract_mesh().size <= 1


def is_one_cpu() -> bool:
  return current().name == 'cpu' and is_one_device()


def use(backend: Backend) -> contextlib.AbstractContextManager[None]:
  """Forces a back end on all that is traced in this block, backward passes included."""
  return _forced(backend)
