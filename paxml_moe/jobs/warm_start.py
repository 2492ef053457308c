"""Starting a new run from another run's weights."""

import dataclasses
import logging
import math
from collections.abc import Mapping

from jax.sharding import NamedSharding

from paxml_moe.errors import UserError
from paxml_moe.jobs.checkpoint import Checkpoint, from_newest
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.model import loading
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.model import Weights

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CheckpointWeights:
  """The weights of a checkpoint, or of the newest in a job folder, each taken by its name.

  Attributes:
    allow_missing: Globs over the weights that the checkpoint may lack, which start at random.
    allow_unused: Globs over the checkpoint's weights that the model may lack.
    seed: The seed of the weights that start at random.
  """

  path: str
  _: dataclasses.KW_ONLY
  allow_missing: list[str] = dataclasses.field(default_factory=list)
  allow_unused: list[str] = dataclasses.field(default_factory=list)
  seed: int = 0

  def __str__(self) -> str:
    return f'the job {self.path}'

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    def read(checkpoint: Checkpoint) -> Weights:
      _log.info('Taking the weights of %s.', checkpoint.path)
      wanted = blueprint.without(blueprint.weights.keys() - shardings.keys())
      unused = self.allow_unused
      if checkpoint.record.shapes('base'):
        _check_adapters(checkpoint, wanted)
      elif wanted.weights.keys() <= {*wanted.adapter_paths}:
        # Only adapters are wanted, so the checkpoint's base weights may go unused.
        _check_adapters(checkpoint, wanted)
        unused = [*unused, *blueprint.without(blueprint.adapter_paths).names]
      saved = SavedArrays(checkpoint, 'weights', wanted)
      return loading.load_weights(saved, wanted, shardings, self.allow_missing, unused, self.seed)

    if (weights := from_newest(JobFolder(self.path).path, read)) is None:
      raise UserError(f'There is no checkpoint in {self.path} to take weights from.')
    return weights


def _check_adapters(checkpoint: Checkpoint, wanted: Blueprint) -> None:
  if wanted.weights.keys() - {*wanted.adapter_paths}:
    raise UserError(
      f'{checkpoint.path} holds adapters, and not the model under them. Merge them with '
      '--mode=export, and name that folder. To continue training the adapters, set LORA_FROM.'
    )
  settings = checkpoint.record.model.items()
  theirs = {float(text) for path, text in settings if path.endswith('.lora_tpl.alpha')}
  for ours in {
    one.scale * wanted.weights[one.a].shape[-1] for one in wanted.adapters.values() if one.a
  }:
    if theirs and not any(math.isclose(ours, alpha) for alpha in theirs):
      raise UserError(f'The adapters of {checkpoint.path} need LORA_ALPHA={min(theirs):g}.')
