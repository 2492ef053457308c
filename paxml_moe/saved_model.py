"""A job folder's model in terms of token ids and of Flax, below what `paxml_moe.load` gives."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import linen as nn

from paxml_moe.api import opening
from paxml_moe.api.calls import from_python
from paxml_moe.api.weights import NamedWeights
from paxml_moe.data.records import Example
from paxml_moe.inference.sampling import Prompts, Sampler
from paxml_moe.inference.scoring import Scorer, Scores
from paxml_moe.sharding.mesh import MeshLayout, MeshShape

__all__ = ['SavedModel', 'load']


class SavedModel:
  """A trained model from a job folder, with its weights and tokenizer. `load` returns one.

  Attributes:
    model: The Linen module. `model.apply(variables, ctx)` gives a `Readout`.
    weights: Its weights by name, such as 'layers.5.mixer.query.kernel'.
    tokenizer: The run's tokenizer, or None.
    step: The training step of the checkpoint.
  """

  def __init__(self, launch: opening.LaunchOnMesh) -> None:
    stored, self.step = launch.checkpoint_weights()
    self._program = program = launch.program
    self.model: nn.Module = program.task.model
    self.weights, self.tokenizer = NamedWeights(program.blueprint, stored), launch.tokenizer
    self._scorer = Scorer(program)

  @property
  def variables(self) -> dict[str, Any]:
    """The weights as Linen takes them."""
    own = {path: self.weights.stored[path] for path in self._program.blueprint.weights}
    return {'params': self._program.model.params(own)}

  def score(self, input_ids: np.ndarray, segment_ids: np.ndarray | None = None) -> Scores:
    """`logprobs` [B, T - 1] and `routed_experts` for ids [B, T], as `--mode=score` gives them."""
    return self._scorer(self.weights.stored, input_ids, segment_ids)

  def sample(self, prompts: Prompts) -> list[Example]:
    """A continuation of each text, list of ids or chat, as `--mode=decode` gives it."""
    return self._sampler(self.weights.stored, prompts)

  @functools.cached_property
  def _sampler(self) -> Sampler:
    return Sampler(self._program, self.tokenizer)


def load(
  job_log_dir: str | os.PathLike[str],
  overrides: Mapping[str, Any] = {},
  mesh: MeshShape | None = None,
  trust_code: bool = False,
) -> SavedModel:
  """The newest checkpoint of a job folder, or the checkpoint that is named.

  Args:
    job_log_dir: The job folder or checkpoint.
    overrides: Knobs and config paths that override the run's, such as `{'TEMPERATURE': 0}`.
    mesh: Replaces the run's mesh and topology. By default it is one device.
    trust_code: Imports the code that the folder names even if someone else launched the job.
  """
  with from_python(trust_code=trust_code):
    return SavedModel(opening.of_job(os.fspath(job_log_dir), overrides, MeshLayout(mesh or {})))
