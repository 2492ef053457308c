"""Starting a new run from another run's weights."""

import dataclasses
import logging
from collections.abc import Mapping

from jax.sharding import NamedSharding

from paxml_moe.errors import UserError
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.model import loading
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.forward import Weights
from paxml_moe.templates import added_field

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CheckpointWeights:
  """The weights of a checkpoint, or of the newest in a job folder, each taken by its name.

  Attributes:
    allow_missing: Globs over the names of weights that it need not have. Those are drawn.
    allow_unused: Globs over the names of its weights that the model need not have.
    seed: Of those that are drawn.
  """

  path: str
  allow_missing: list[str] = added_field(default_factory=list)
  allow_unused: list[str] = added_field(default_factory=list)
  seed: int = added_field(default=0)

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    def read(checkpoint: Checkpoint) -> Weights:
      _log.info('Taking the weights of %s.', checkpoint.path)
      saved = SavedArrays(checkpoint, 'weights', blueprint)
      allowed = (self.allow_missing, self.allow_unused)
      return loading.load_weights(saved, blueprint, shardings, *allowed, self.seed)

    if (weights := restore.from_newest(JobFolder(self.path).path, read)) is None:
      raise UserError(f'There is no checkpoint in {self.path} to take weights from.')
    return weights
