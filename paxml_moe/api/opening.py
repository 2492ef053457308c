"""Finds the model that a name means, and puts it on the devices that are here."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config.job import Overrides
from paxml_moe.errors import UserError
from paxml_moe.hardware import platforms
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import compilation_cache, flags
from paxml_moe.launcher.launch import Launch, WeightsAtStep
from paxml_moe.program import Program
from paxml_moe.sharding.mesh import MeshLayout

Experiment = type[BaseExperiment] | str
MODE = 'chat'  # A mode that needs only the model, and no file.
# How many tokens a device's forward pass takes at once. On a CPU more gain nothing, and pad more.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 8192


class LaunchOnMesh(Launch):
  """A launch that lays the model out as it is told, whatever the job was trained on.

  A layout that fills the devices takes the first `count` of them, or all.
  """

  def __init__(self, flags: argparse.Namespace, layout: MeshLayout, count: int = 0) -> None:
    self.layout, self._count = layout, count or layout.fixed_size
    super().__init__(flags)

  def for_mode(self, mode: str) -> 'LaunchOnMesh':
    """The same job and weights, in another mode."""
    own = self.flags
    given = {name: getattr(own, name) for name in ('job_log_dir', 'mini', 'cpu_devices')}
    again = flags.of_call(mode, own.overrides, exp=self.experiment_class, **given)
    return LaunchOnMesh(again, self.layout, len(self.devices))

  @functools.cached_property
  def devices(self) -> list[Any]:
    return platforms.start_devices()[: self._count or None]

  @functools.cached_property
  def num_devices(self) -> int:
    """The number that the job's batch size was computed for."""
    return self.flags.cpu_devices or len(self.devices)

  @property
  def starts_afresh(self) -> bool:
    return self.flags.job_log_dir is None

  @functools.cached_property
  def unchecked_program(self) -> Program:
    job, devices = self.job, self.devices
    compilation_cache.keep_compilations()
    train = dataclasses.replace(job.task.train, accumulation_steps=1, xla_flags={})
    task, length = (
      dataclasses.replace(job.task, mesh=self.layout, train=train),
      job.train_input.seq_len,
    )
    tokens = _ACCELERATOR_TOKENS if self.has_accelerator else _CPU_TOKENS
    return Program(task, len(devices) * max(tokens // length, 1), length, devices)

  def checkpoint_weights(self) -> WeightsAtStep:
    """The weights of the newest checkpoint, to which this launch then keeps."""
    if (loaded := self.saved_weights()) is None:
      raise UserError(f'{self.folder.path} holds no checkpoint.{self.folder.nearest_job()}')
    if self.folder.owner.path == self.folder.path and self.folder.checkpoints.is_dir():
      self.folder = JobFolder(Checkpoint.at(self.folder.checkpoints, loaded.step or 0).path)
      self.flags.job_log_dir = str(self.folder.path)
    return loaded


def of_job(
  place: str, knobs: Mapping[str, Any], layout: MeshLayout, experiment: Experiment | None = None
) -> LaunchOnMesh:
  given = flags.of_call(MODE, Overrides.of(knobs), exp=experiment, job_log_dir=place)
  return LaunchOnMesh(given, layout)


def of_published(
  name: str, knobs: Mapping[str, Any], layout: MeshLayout, experiment: Experiment | None = None
) -> LaunchOnMesh:
  overrides = Overrides.of({'HF_MODEL': name, **knobs})
  return LaunchOnMesh(flags.of_call(MODE, overrides, exp=experiment or 'HuggingFace'), layout)


def is_job(place: str) -> bool:
  """Whether this names a job or a checkpoint, and not a published model."""
  if place.startswith('hf://'):
    return False
  folder = JobFolder(place)
  if folder.owner.has_job or Checkpoint.list_at(folder.path):
    return True
  # A hub name never begins with a folder that is here and holds jobs.
  is_nearby = os.path.isdir(os.path.dirname(place)) and not folder.path.exists()
  if is_nearby and (nearest := folder.nearest_job()):
    raise UserError(f'There is nothing at {place}.{nearest}')
  return False
