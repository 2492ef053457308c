"""Saves a LoRA run, and exports it through the launcher."""

import jax
import numpy as np

from paxml_moe.config.identity import model_identity
from paxml_moe.jobs.checkpoint import Record
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saver import Saver
from paxml_moe.training.step.state import TrainState
from tests.jobs.harness import launch


def save(run, folder, with_base=False):
  """Saves a checkpoint of the run, with random adapters."""
  rng, blueprint, job = np.random.default_rng(0), run.program.blueprint, run.job
  for path in blueprint.adapter_paths:
    values = rng.normal(0, 0.1, run.weights[path].shape).astype(np.float32)
    run.weights[path] = jax.device_put(values, run.weights[path].sharding)
  record = Record(model_identity(job.config.task.model), {}, job.settings(), step=1)
  with (folder := JobFolder(folder)).locked(), Saver(folder, job.task.train) as saver:
    left_out = () if with_base else blueprint.base_paths
    saver.save(TrainState(None, run.weights, (), None), record, left_out)


def export(tmp_path, output, *flags, status=0, **knobs):
  flags = ('--exp=HuggingFace', '--mode=export', f'--output={tmp_path / output}', *flags)
  return launch(tmp_path / 'job', *flags, status=status, FPROP_DTYPE='float32', **knobs)
