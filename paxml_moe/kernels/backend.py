"""Which kernels a trace gets. That follows the devices of the mesh, not those of this host."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax


@dataclasses.dataclass(frozen=True)
class Backend:
  name: Literal['tpu', 'cpu', 'portable']
  device_kind: str = ''  # As JAX reports it, such as 'TPU v5' or 'TPU7x'. Picks tile sizes.
  interpret: bool = False  # Run the TPU kernels in Pallas's interpreter, on any device.

  def __str__(self) -> str:
    return f'{self.name} ({_KERNELS[self.name]})'


_KERNELS = {
  'tpu': 'splash attention, Pallas grouped matmul',
  'cpu': 'blocked attention, tile-loop grouped matmul',
  'portable': 'blocked attention, ragged_dot',
}
_forced: contextvars.ContextVar[Backend] = contextvars.ContextVar('backend')


def current() -> Backend:
  """The back end for the code being traced."""
  if forced := _forced.get(None):
    return forced
  device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
  if device.device_kind.startswith('TPU'):
    return Backend('tpu', device.device_kind)
  return Backend('cpu' if device.device_kind == 'cpu' else 'portable', device.device_kind)


@contextlib.contextmanager
def use(backend: Backend) -> Iterator[None]:
  """Forces a back end on all that is traced in this block, backward passes included."""
  token = _forced.set(backend)
  try:
    yield
  finally:
    _forced.reset(token)
