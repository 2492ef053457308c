"""The arrays of a checkpoint by name, for a model that may stack its layers differently."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import jax

from paxml_moe.jobs.array_chunks import Route
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.model.assembling import Assembler
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.loading import Arrays
from paxml_moe.model.weight_names import FROZEN_MODELS, Folding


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

  def fill(self, assemblers: Mapping[str, Assembler], names: Collection[str]) -> None:
    routes = collections.defaultdict(list)
    for key, assembler in assemblers.items():
      ours, layers = self._ours.names(key, assembler.shape), collections.defaultdict[str, Any](dict)
      if (
        self._stored.get(key) == assembler.shape
        and self.folding.names(key, assembler.shape) == ours
      ):
        routes[key].append(Route(assembler))
        continue
      for index, name in enumerate(ours):
        if name in names:
          source, (stored_index,) = self._locations[name]
          layers[source][stored_index] = index
      for source, indices in layers.items():
        routes[source].append(Route(assembler, indices))
    self._checkpoint.read_along(self._item, routes)

  def read(self, targets: Mapping[str, jax.ShapeDtypeStruct], names: Collection[str]) -> Arrays:
    assemblers = {key: Assembler(target) for key, target in targets.items()}
    self.fill(assemblers, names)
    return {key: assembler.finish() for key, assembler in assemblers.items()}
