"""Which kernels a trace gets. That follows the devices of the mesh, not those of this host."""

import contextlib
import dataclasses
from typing import Literal

import jax

SWITCHES = ('attention', 'experts')  # The kernels that a user can turn to their plain path.


@dataclasses.dataclass(frozen=True)
class Backend:
  """The devices that kernels are chosen for. Any that is no TPU or CPU counts as a GPU."""

  name: Literal['tpu', 'gpu', 'cpu']
  device_kind: str = ''  # As JAX reports it, such as 'TPU v5' or 'NVIDIA H200'.
  interpret: bool = False  # Run our own kernels in Pallas's interpreters, on any device.
  plain: frozenset[str] = frozenset()  # The `SWITCHES` that are to take the plain path.
  failed: frozenset[str] = frozenset()  # The `Path.name` of each kernel that has failed its check.

  def __str__(self) -> str:
    return self.name if self.device_kind in ('', self.name) else f'{self.name} ({self.device_kind})'


# JAX keys its caches of traces by this, which it would not do for a plain context variable.
_forced = jax.make_user_context(None)


def current() -> Backend:
  """The back end for the code being traced."""
  if forced := _forced.value:
    return forced
  device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
  if device.platform == 'tpu':
    return Backend('tpu', device.device_kind)
  return Backend('cpu' if device.platform == 'cpu' else 'gpu', device.device_kind)


def is_one_cpu() -> bool:
  """Whether the code being traced is for a lone CPU device, on which no array is sharded."""
  return current().name == 'cpu' and jax.sharding.get_abstract_mesh().size <= 1


def use(backend: Backend) -> contextlib.AbstractContextManager[None]:
  """Forces a back end on all that is traced in this block, backward passes included."""
  return _forced(backend)
