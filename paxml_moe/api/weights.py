"""A model's weights by name, to read and to edit."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe.base_layer import quantized
from paxml_moe.errors import UserError, suggest
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.model import Weights
from paxml_moe.sharding import ops


class NamedWeights(Mapping[str, jax.Array]):
  """The weights by name, such as 'layers.5.mixer.query.kernel'. Assigning to a name edits one.

  A quantized matrix is unpacked when it is read. Under LoRA these are the base's weights, and the
  adapters have names of their own.

  Attributes:
    stored: The arrays by path, as a program takes them. Repeated layers are stacked in one.
    edited: The paths of the arrays that are not as they were stored.
  """

  def __init__(self, blueprint: Blueprint, stored: Weights) -> None:
    self.stored, self.edited = dict(stored), set[str]()
    self._blueprint, self._locations, self._specs = (
      blueprint,
      blueprint.locations,
      blueprint.weights,
    )

  def __getitem__(self, name: str) -> jax.Array:
    path, indices = self._locate(name)
    held: Any = self._sliced(path, indices)
    if not (path in self._specs and self._specs[path].quantized):
      return held
    with jax.set_mesh(held.sharding.mesh):
      whole = jax.device_put(held, held.sharding.update(spec=jax.P()))
      return quantized.dequantized(whole, self._specs[path])

  def __setitem__(self, name: str, value: Any) -> None:
    path, indices = self._locate(name)
    old: Any = self.stored[path]
    base = self._blueprint.base_paths
    if path in base and any(self._specs[other].is_low_precision for other in base):
      raise UserError(
        f"{name} is of a LoRA base that is held rounded. To edit it, give FROZEN_DTYPE='float32', "
        'or export the model and load that.'
      )
    value, shape = np.asarray(value), old.shape[bool(indices) :]
    if value.shape != shape:
      raise UserError(f'{name} has the shape {shape}, not {value.shape}.')
    if not np.can_cast(value.dtype, np.int64) and jnp.issubdtype(old.dtype, jnp.integer):
      raise UserError(f'{name} holds integers, not {value.dtype}.')
    if not np.isfinite(value := value.astype(old.dtype)).all():
      raise UserError(f'The new values of {name} are not all finite.')
    new = jax.device_put(value, old.sharding.update(spec=jax.P()))
    self.stored[path] = ops.compute_onto(_replacing(indices), old.sharding, old, new)
    self.edited.add(path)

  def __iter__(self) -> Iterator[str]:
    return iter(self._locations)

  def __len__(self) -> int:
    return len(self._locations)

  def _locate(self, name: str) -> tuple[str, tuple[int, ...]]:
    if name not in self._locations:
      raise KeyError(f'There is no weight {name}. {suggest(name, self._locations)}')
    return self._locations[name]

  def _sliced(self, path: str, indices: tuple[int, ...]) -> jax.Array:
    stored: Any = self.stored[path]
    if not indices:
      return stored
    layout = stored.sharding.update(spec=jax.P(None, *stored.sharding.spec[1:]))
    with jax.set_mesh(layout.mesh):  # With a pipeline, only one stage's devices hold the layer.
      return stored.at[np.array(indices)].get(out_sharding=layout)[0]


@functools.cache
def _replacing(indices: tuple[int, ...]) -> Any:
  return lambda stack, new: stack.at[np.array(indices)].set(new) if indices else new
