"""Starting a new run from another run's weights, or from the mean of several."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError
from paxml_moe.jobs import saved_adapters
from paxml_moe.jobs.checkpoint import Checkpoint, from_newest
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.model import loading, quantizing
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.model import Weights
from paxml_moe.sharding import ops
from paxml_moe.weights import WeightSpec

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
      if checkpoint.record.shapes('base'):
        raise UserError(
          f'{checkpoint.path} holds adapters, and not the model under them. Merge them with '
          '--mode=export, and name that folder. To continue training the adapters, set LORA_FROM.'
        )
      wanted = blueprint.without(blueprint.weights.keys() - shardings.keys())
      saved, missing = SavedArrays(checkpoint, 'weights', wanted), self.allow_missing
      return loading.load_weights(saved, wanted, shardings, missing, self.allow_unused, self.seed)

    return self._from_newest(read)

  def load_onto(
    self, base: Weights, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]
  ) -> Weights:
    """What a LoRA run has trained, as the initial adapters of another."""
    return self._from_newest(lambda newest: saved_adapters.load(newest, blueprint, shardings))

  def _from_newest(self, read: Callable[[Checkpoint], Weights]) -> Weights:
    def logged(checkpoint: Checkpoint) -> Weights:
      _log.info('Taking the weights of %s.', checkpoint.path)
      return read(checkpoint)

    if (weights := from_newest(JobFolder(self.path).path, logged)) is None:
      raise UserError(f'There is no checkpoint in {self.path} to take weights from.')
    return weights


@dataclasses.dataclass(frozen=True)
class AveragedWeights:
  """The mean of several checkpoints' weights. The other fields are as in `CheckpointWeights`."""

  paths: list[str]
  _: dataclasses.KW_ONLY
  allow_missing: list[str] = dataclasses.field(default_factory=list)
  allow_unused: list[str] = dataclasses.field(default_factory=list)
  seed: int = 0

  def __post_init__(self) -> None:
    if not self.paths:
      raise UserError('INIT_FROM is an empty list. Name the checkpoints to average.')

  def __str__(self) -> str:
    return f'the mean of {", ".join(self.paths)}'

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    """Sums in float32, one checkpoint at a time, and rounds or quantizes only the mean."""
    specs = {path: spec for path, spec in blueprint.weights.items() if path in shardings}
    plain = {path: quantizing.plain_sharding(spec, shardings[path]) for path, spec in specs.items()}
    options = dataclasses.asdict(self)
    sums: Weights = {}
    for checkpoint in options.pop('paths'):
      weights = CheckpointWeights(checkpoint, **options).load(blueprint.unrounded(), plain)
      for path in specs:
        if path not in sums:
          sums[path] = weights.pop(path)
        elif jnp.issubdtype(specs[path].dtype, jnp.floating):
          sums[path] = ops.compute_onto(jnp.add, plain[path], sums[path], weights.pop(path))
        elif not ops.compute_onto(jnp.array_equal, _whole(plain[path]), sums[path], weights[path]):
          raise UserError(f'{checkpoint} has other integers in {path}, which cannot be averaged.')
    return {
      path: ops.compute_onto(functools.partial(self._mean, spec), shardings[path], sums.pop(path))
      for path, spec in specs.items()
    }

  def _mean(self, spec: WeightSpec, total: jax.Array) -> jax.Array:
    if not jnp.issubdtype(spec.dtype, jnp.floating):
      return total
    mean = total / len(self.paths)
    if not spec.quantized:
      return mean.astype(spec.dtype)
    quantize = functools.partial(quantizing.quantize_layer, spec=spec)
    return quantize(mean) if spec.layers is None else jax.lax.map(quantize, mean)


def _whole(sharding: NamedSharding) -> NamedSharding:
  return sharding.update(spec=jax.P())
