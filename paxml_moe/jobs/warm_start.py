"""Starting a new run from another run's weights."""

import dataclasses
import logging
from collections.abc import Mapping

import jax
from jax.sharding import NamedSharding

from paxml_moe.errors import RunError, UserError
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Checkpoint, DamagedCheckpointError
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.forward import Weights

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CheckpointWeights:
  """The weights of a checkpoint, or of the newest in a job folder. Only their shapes must fit."""

  path: str

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    targets = {
      path: jax.ShapeDtypeStruct(spec.stacked_shape, spec.dtype, sharding=shardings[path])
      for path, spec in blueprint.weights.items()
    }

    def read(checkpoint: Checkpoint) -> Weights:
      _log.info('Taking the weights of %s.', checkpoint.path)
      return restore.read_weights(checkpoint, targets)

    folder = JobFolder(self.path)
    if (folder.path / 'weights').is_dir():
      try:
        return read(Checkpoint(folder.path))
      except DamagedCheckpointError as error:
        raise RunError(f'{folder.path} is damaged: {error}.') from error
    weights = restore.from_newest(folder.checkpoints, read) or restore.from_newest(
      folder.path, read
    )
    if weights is None:
      raise UserError(f'There is no checkpoint in {self.path} to take weights from.')
    return weights
