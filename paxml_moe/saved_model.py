"""A job folder's model, weights and tokenizer, for a notebook or a script."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from paxml_moe.base_layer import quantized
from paxml_moe.config import trust
from paxml_moe.config.job import Job, Overrides
from paxml_moe.data import tokenizers
from paxml_moe.data.records import Example
from paxml_moe.errors import UserError
from paxml_moe.hardware import platforms
from paxml_moe.inference.sampling import Prompts, Sampler
from paxml_moe.inference.scoring import Scorer, Scores
from paxml_moe.jobs import expert_files, lora_tokens, restore
from paxml_moe.jobs.checkpoint import Checkpoint, from_newest
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.sharding.mesh import MeshLayout, MeshShape

__all__ = ['SavedModel', 'load']


class SavedModel:
  """A trained model from a job folder, with its weights and tokenizer. `load` returns one.

  Attributes:
    model: The Linen module. `model.apply(variables, ctx)` gives a `Readout`.
    variables: Its weights, as Linen takes them.
    weights: The same weights by name, such as 'layers.5.mixer.query.kernel'. A quantized matrix
      is unpacked. Under LoRA these are the base's, and the adapters have names of their own.
    tokenizer: The run's tokenizer, or None.
    step: The training step of the checkpoint.
  """

  def __init__(
    self, program: Program, stored: Weights, tokenizer: tokenizers.Tokenizer | None, step: int
  ) -> None:
    self.model: nn.Module = program.task.model
    own = {path: stored[path] for path in program.blueprint.weights}
    self.variables = {'params': program.model.params(own)}
    self.weights: Mapping[str, jax.Array] = _ByName(program.blueprint, stored)
    self.tokenizer, self.step = tokenizer, step
    self._program, self._stored, self._scorer = program, stored, Scorer(program)

  def score(self, input_ids: np.ndarray, segment_ids: np.ndarray | None = None) -> Scores:
    """`logprobs` [B, T - 1] and `routed_experts` for ids [B, T], as `--mode=score` gives them."""
    return self._scorer(self._stored, input_ids, segment_ids)

  def sample(self, prompts: Prompts) -> list[Example]:
    """A continuation of each text, list of ids or chat, as `--mode=decode` gives it."""
    return self._sampler(self._stored, prompts)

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
  folder, layout = JobFolder(job_log_dir), MeshLayout(mesh or {})
  devices = platforms.start_devices()
  with trust.granted(trust_code):
    recipe, devices = folder.read_recipe(), devices[: layout.fixed_size or None]
    given = Overrides.of(overrides).over(recipe.overrides)
    count, conventions = recipe.cpu_devices or len(devices), restore.conventions_at(folder.path)
    job = Job.create(recipe.experiment, given, recipe.mini, count, conventions, model_only=True)
    job = expert_files.as_begun(lora_tokens.as_begun(job, folder.path), folder.path)
  train = dataclasses.replace(job.task.train, accumulation_steps=1, xla_flags={})
  task = dataclasses.replace(job.task, mesh=layout, train=train)
  program = Program(task, len(devices), job.train_input.seq_len, devices)
  program.log_kernels()
  program.verify_kernels()
  program.verify_collectives()

  def read(checkpoint: Checkpoint) -> SavedModel:
    record = restore.check_same_run(checkpoint, job, program)
    data = job.train_input.continuing(record.input_position)
    restore.check_same_tokenizer(checkpoint, data)
    weights = restore.read_weights(checkpoint, program)
    return SavedModel(program, weights, data.load_tokenizer(), record.step)

  if (loaded := from_newest(folder.path, read)) is None:
    raise UserError(f'{folder.path} holds no checkpoint.')
  return loaded


class _ByName(Mapping[str, jax.Array]):
  """The weights by name. A layer's weight is sliced out of its stack when it is asked for."""

  def __init__(self, blueprint: Blueprint, stored: Weights) -> None:
    self._stored, self._locations, self._specs = stored, blueprint.locations, blueprint.weights

  def __getitem__(self, name: str) -> jax.Array:
    path, indices = self._locations[name]
    held: Any = self._sliced(path, indices)
    if not (path in self._specs and self._specs[path].quantized):
      return held
    with jax.set_mesh(held.sharding.mesh):
      whole = jax.device_put(held, held.sharding.update(spec=jax.P()))
      return quantized.dequantized(whole, self._specs[path])

  def _sliced(self, path: str, indices: tuple[int, ...]) -> jax.Array:
    stored: Any = self._stored[path]
    if not indices:
      return stored
    layout = stored.sharding.update(spec=jax.P(None, *stored.sharding.spec[1:]))
    with jax.set_mesh(layout.mesh):  # With a pipeline, only one stage's devices hold the layer.
      return stored.at[np.array(indices)].get(out_sharding=layout)[0]

  def __iter__(self) -> Iterator[str]:
    return iter(self._locations)

  def __len__(self) -> int:
    return len(self._locations)
