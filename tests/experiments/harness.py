"""The committed fixtures, and a job with its weights on one device."""

import functools
import json
import pathlib
import shutil

import jax
import numpy as np

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Job, Overrides
from paxml_moe.data.batch import Batch
from paxml_moe.hf import formats
from paxml_moe.hf.export import Export
from paxml_moe.hf.export_weights import ExportWeights
from paxml_moe.inference.scoring import Scorer
from paxml_moe.training.step import objective
from tests.layers.harness import context

experiments.register_all()

FIXTURES = pathlib.Path(__file__).parent / 'fixtures'
# The built-in ones. Each needs a fixture: see make_fixtures.py.
FORMATS = {
  one.model_type: one for one in formats.registered() if one.__module__.startswith('paxml_moe.')
}
FAMILIES = sorted(FORMATS)
# The first registered experiment of each. Its first tag names the family.
EXPERIMENTS = {
  family: next(
    entry.experiment.__name__
    for entry in experiment_registry.select('paxml_moe.experiments.families.*')
    if family.removesuffix('_text') == entry.tags[0] and 'Custom' not in entry.name
  )
  for family in FAMILIES
}

# One document of 40 tokens; then three, which start inside chunks and windows, and some padding.
SEGMENT_IDS = np.array([[1] * 40, [1] * 11 + [2] * 3 + [3] * 21 + [0] * 5], np.int32)
INPUT_IDS = (np.arange(80, dtype=np.int32).reshape(2, 40) ** 3 // 7 + 3) % 61


def job_of(experiment, mini=False, devices=1, **settings):
  if isinstance(experiment, str):
    experiment = experiment_registry.get(experiment)
  return Job.create(experiment, Overrides.of(settings), mini, devices)


class Run:
  """An experiment at its initial weights."""

  def __init__(self, experiment='HuggingFace', mini=False, devices=1, **settings):
    self.job = job_of(experiment, mini, devices, **{'FPROP_DTYPE': 'float32', **settings})
    self.program = self.job.program(jax.devices()[:devices])
    self.weights = self.program.initial_weights()
    self._score = Scorer(self.program)

  def logprobs(self, input_ids=INPUT_IDS, segment_ids=SEGMENT_IDS):
    return self._score(self.weights, input_ids, segment_ids).logprobs

  def gradients(self, batch=None):
    """Those of the training objective, and its stats."""
    program, batch = self.program, batch or batch_of(INPUT_IDS, SEGMENT_IDS)
    run = program.jit(functools.partial(objective.gradients, program.task, program.model))
    return run(self.weights, program.put_batch(batch, len(batch.input_ids)))

  def export(self, folder, trained=False, **options):
    export, blueprint = Export(self.job, str(folder)), self.program.blueprint
    weights = self.weights
    if any(blueprint.weights[path].is_low_precision for path in blueprint.base_paths):
      # As in --mode=export, a rounded base is replaced by the source's own values.
      own = {path: weights[path] for path in blueprint.without(blueprint.base_paths).weights}
      weights = ExportWeights(export, self.program, adapters_only=False).initial() | own
    return export.write(blueprint, weights, trained, **options)


def batch_of(input_ids, segment_ids):
  has_next = (np.diff(segment_ids, append=-1) == 0) & (segment_ids > 0)
  labels, positions = np.roll(input_ids, -1, 1) * has_next, context(segment_ids).positions
  return Batch(input_ids, labels, has_next.astype(np.float32), segment_ids, positions)


def imported(folder, **settings):
  return Run(HF_MODEL=str(folder), **{'GLOBAL_BATCH_SIZE': 8, **settings})


def files_of(family):
  return read_config(FIXTURES / family), read_tensors(FIXTURES / family)


def read_config(folder):
  return json.loads((folder / 'config.json').read_text())


def read_tensors(folder):
  import safetensors.numpy

  files = folder.glob('*.safetensors')
  return {name: t for file in files for name, t in safetensors.numpy.load_file(file).items()}


def write_model(folder, config, tensors=None):
  import safetensors.numpy

  shutil.rmtree(folder, ignore_errors=True)
  folder.mkdir()
  (folder / 'config.json').write_text(json.dumps(config))
  if tensors is not None:
    safetensors.numpy.save_file(tensors, folder / 'model.safetensors', {'format': 'pt'})
  return folder


def assert_same_arrays(actual, expected):
  assert actual.keys() == expected.keys()
  for name, array in expected.items():
    np.testing.assert_array_equal(np.asarray(actual[name]), np.asarray(array), name, strict=True)
