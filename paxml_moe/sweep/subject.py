"""One experiment under test, from which the sweep builds its full-size and mini versions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import knobs
from paxml_moe.config.job import Job, Overrides, configure
from paxml_moe.sharding.mesh import MeshLayout, mini_device_count
from paxml_moe.sweep.trial import Trial, Variant

NUM_DEVICES = 8  # The device count that is assumed for an experiment with no TOPOLOGY.
# A long warm-up keeps the learning rate small. At the full rate, Adam amplifies rounding errors in
# tiny gradients enough to flip a near-tie between experts by the third step.
_RUN = {'GLOBAL_BATCH_SIZE': 16, 'WARMUP_STEPS': 100}
_EXACT = {
  'FPROP_DTYPE': 'float32',
  'MATMUL_DTYPE': None,
  'MOE_TOKEN_DTYPE': None,
  'MOE_GRADIENT_QUANTIZATION': None,
  'MOE_DROP_OVERFLOW': False,
}
# The settings of the run that others are compared with: one device, and no optimizations.
REFERENCE: dict[str, Any] = {
  'ICI_MESH_SHAPE': {},
  'DCN_MESH_SHAPE': None,
  'SHARD_MODE': 'explicit',
  'ZERO1': False,
  'PIPELINE_REPEATS': 1,
  'GRADIENT_ACCUMULATION_STEPS': 1,
  'USE_REPEATED_LAYER': True,
  'CHECKPOINT_POLICY': 'save_everything',
  'OFFLOAD': [],
  'PREFETCH_WEIGHTS': False,
  'MOE_DISPATCH': 'dense',
  'MOE_CHUNK_TOKENS': None,
  'MOE_CHUNK_EXPERTS': None,
  'MOE_BUFFER_FACTOR': None,
  'PLAIN_KERNELS': [],
}


class Subject:
  """An experiment with the user's overrides."""

  def __init__(self, experiment: type[BaseExperiment], overrides: Overrides) -> None:
    self.experiment, self.overrides = experiment, overrides
    self._knobs = {**experiment().stand_ins(), **overrides.knobs}

  def with_knobs(self, changes: Mapping[str, Any]) -> 'Subject':
    """A copy with further overrides. A function maps the mini version's value to the new one."""
    values = {name: x(self.knobs[name]) if callable(x) else x for name, x in changes.items()}
    given = self.overrides
    return Subject(self.experiment, Overrides({**given.knobs, **values}, given.edits))

  @functools.cached_property
  def full_size(self) -> Job:
    return Job(configure(self.experiment, self._knobs, False, lambda: NUM_DEVICES), self.overrides)

  @functools.cached_property
  def knobs(self) -> dict[str, Any]:
    """The values of the mini version's knobs."""
    return knobs.values_of(configure(self.experiment, self._knobs, True, lambda: NUM_DEVICES))

  def job(self, settings: Mapping[str, Any] = {}) -> Job:
    """The mini version. Settings for knobs that the experiment lacks are left out."""
    # Quantized weights stay as they are: they unpack to the same values in every run.
    widened = {'FROZEN_DTYPE': 'float32'} if self.knobs.get('FROZEN_DTYPE') == 'bfloat16' else {}
    given = {**_RUN, **_EXACT, **widened, **settings}
    ours = {name: x for name, x in given.items() if name in self.knobs}
    ici, dcn = ({**self.knobs, **ours}.get(f'{name}_MESH_SHAPE') for name in ('ICI', 'DCN'))
    count = MeshLayout(ici or {}, dcn).fixed_size or mini_device_count(ici, dcn)
    experiment = configure(self.experiment, self._knobs | ours, True, lambda: count)
    # Knob values go to `configure` and not into `Overrides`, which rejects a knob that is never
    # read: some settings leave others unread. `full_size` validates the user's own overrides.
    return Job(experiment, Overrides(edits=self.overrides.edits))

  def variant(
    self, settings: Mapping[str, Any] = {}, edit: Callable[[Any], None] = lambda config: None
  ) -> Variant:
    edit((job := self.job(settings)).config)
    return Variant(job, lambda: self.plain.program.model.stored)

  @functools.cached_property
  def plain(self) -> Variant:
    return self.variant(REFERENCE)

  @functools.cached_property
  def first_weights(self) -> dict[str, np.ndarray]:
    return jax.device_get(self.plain.program.initial_weights())

  @functools.cached_property
  def reference(self) -> Trial:
    return Trial(self.plain, self.first_weights)

  @functools.cached_property
  def as_configured(self) -> Trial:
    """A run with the experiment's own dispatch, on the mini version of its own mesh."""
    return Trial(self.variant(), self.first_weights)
