"""The arrays of a checkpoint by name, for a model that may stack its layers differently."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.loading import Arrays, stack_layers
from paxml_moe.model.weight_names import FROZEN_MODELS, Folding, Shape
from paxml_moe.sharding import axes, storage


class SavedArrays:
  """A `loading.NamedArrays` for one item: 'weights', 'optimizer' or 'sampler'.

  Attributes:
    model_shapes: The shapes of the checkpoint's model by storage path, with any LoRA base.
    folding: How the checkpoint's arrays stack the model's layers.
  """

  def __init__(self, checkpoint: Checkpoint, item: str, blueprint: Blueprint) -> None:
    self._checkpoint, self._item, self.where = checkpoint, item, str(checkpoint.path)
    record, weights = checkpoint.record, checkpoint.record.shapes('weights')
    if not any(path.startswith(FROZEN_MODELS) for path in blueprint.weights):
      weights = {path: weights[path] for path in weights if not path.startswith(FROZEN_MODELS)}
    self.model_shapes = weights | record.shapes('base')
    is_alike = blueprint.shapes in (weights, self.model_shapes)
    self.folding = blueprint.folding if is_alike else Folding.of_arrays(self.model_shapes)
    self._stored = weights if item == 'weights' else record.shapes(item)
    self._ours, self._locations = blueprint.folding, self.folding.locations(self._stored)
    self.shapes, self.labels = self.folding.shapes_by_name(self._stored), dict[str, str]()

  def read(self, targets: Mapping[str, jax.ShapeDtypeStruct], names: Collection[str]) -> Arrays:
    as_stored, places, wanted = {}, {}, {}
    for key, array in targets.items():
      layers = self._ours.names(key, array.shape)
      if self._stored.get(key) == array.shape and self.folding.names(key, array.shape) == layers:
        as_stored[key] = array
        continue
      # A layer that the checkpoint lacks gets another layer's values as a placeholder, which the
      # weight loader later overwrites.
      present = next(name for name in layers if name in names)
      places[key] = [self._locations[name if name in names else present] for name in layers]
      for source, _ in places[key]:
        wanted[source] = _with_layer_axis_unsharded(array, self._stored[source])
    arrays = self._checkpoint.read_arrays(self._item, as_stored)
    sources = self._checkpoint.read_arrays(self._item, wanted)
    for key, locations in places.items():
      parts = [(sources[source], index) for source, (index,) in locations]
      arrays[key] = stack_layers(parts, targets[key])
    return arrays


def _with_layer_axis_unsharded(like: jax.ShapeDtypeStruct, shape: Shape) -> jax.ShapeDtypeStruct:
  """A target like this for another number of layers, with the layer axis left unsharded."""
  sharding: Any = like.sharding
  of_layers, *split = axes.split_of(sharding.spec, len(shape))
  with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
    spec = axes.as_spec(storage.shard_over([(), *split], shape, of_layers, range(1, len(shape))))
  return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding.update(spec=spec))
