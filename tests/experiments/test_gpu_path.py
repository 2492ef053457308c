"""Every family trains on the code that a GPU without tuned kernels gets, run here on the CPU.

The quick sweep in tests/sweep takes that code too, on several devices in the explicit mode.
"""

import jax
import numpy as np
import pytest

from paxml_moe import experiments
from paxml_moe.config.job import Overrides
from paxml_moe.kernels import backend
from paxml_moe.sweep import goldens
from paxml_moe.sweep.subject import REFERENCE, Subject
from paxml_moe.training.step import objective
from tests.experiments.gpu_fallback import FAMILIES, GPU_PATH

experiments.register_all()
SEVERAL = {'fsdp': 2, 'expert': 2}


def loss_and_gradient_norm(variant, weights):
  program = variant.program

  def run(weights, batch):
    gradients, stats = objective.gradients(program.task, program.model, weights, batch)
    return stats.loss, gradients

  batch = program.put_batch(variant.batches[0], program.batch_size)
  loss, gradients = jax.device_get(program.jit(run)(variant.put(weights), batch))
  return loss.compute(), np.sqrt(
    sum(np.square(one, dtype=float).sum() for one in gradients.values())
  )


@pytest.mark.parametrize(
  ('mesh', 'mode'),
  [
    ({}, 'auto'),
    pytest.param({}, 'explicit', marks=pytest.mark.slow),
    pytest.param(SEVERAL, 'auto', marks=pytest.mark.slow),
  ],
  ids=str,
)
@pytest.mark.parametrize('family', FAMILIES)
def test_it_gives_the_loss_and_the_gradient_norm_of_the_dense_reference(family, mesh, mode):
  subject = Subject(FAMILIES[family], Overrides())
  expected = goldens.Golden.of(FAMILIES[family]).expected_series('losses', {})
  settings = {'ICI_MESH_SHAPE': mesh, 'SHARD_MODE': mode, 'MOE_DISPATCH': 'ring'}
  with backend.use(GPU_PATH):
    variant = subject.variant(REFERENCE | settings)
  assert not any('XLA (CPU)' in impl.name for impl in variant.program.implementations)
  loss, norm = loss_and_gradient_norm(variant, subject.first_weights)
  assert loss == pytest.approx(expected['loss'][0], rel=1e-5)
  assert norm == pytest.approx(expected['grad_norm'][0], rel=1e-4)
