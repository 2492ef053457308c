"""Every family trains on the code that a GPU without tuned kernels gets, run here on the CPU."""

import itertools

import jax
import numpy as np
import pytest

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Overrides
from paxml_moe.kernels import backend
from paxml_moe.sweep import features, goldens
from paxml_moe.sweep.subject import Subject
from paxml_moe.training import objective

experiments.register_all()
# The first tag names the family.
FAMILIES = {
  entry.tags[0]: entry.experiment
  for entry in experiment_registry.select('paxml_moe.experiments.families.*')
}
MESHES = {}, {'fsdp': 2, 'expert': 2}


def loss_and_gradient_norm(variant, weights):
  program = variant.program

  def run(weights, batch):
    gradients, tally = objective.gradients(program.task, program.model, weights, batch)
    return tally.loss, gradients

  batch = program.put_batch(variant.batches[0], program.batch_size)
  loss, gradients = jax.device_get(program.jit(run)(variant.put(weights), batch))
  return loss.compute(), np.sqrt(
    sum(np.square(one, dtype=float).sum() for one in gradients.values())
  )


@pytest.mark.parametrize('family', FAMILIES)
def test_one_device_and_several_in_both_modes_give_the_dense_reference(family):
  subject = Subject(FAMILIES[family], Overrides())
  expected = goldens.as_series(goldens.Golden.of(FAMILIES[family]).expected('losses', ''))
  for mesh, mode in itertools.product(MESHES, ('explicit', 'auto')):
    settings = {'ICI_MESH_SHAPE': mesh, 'SHARD_MODE': mode, 'MOE_DISPATCH': 'ring'}
    with backend.use(backend.Backend('gpu', 'cpu')):
      variant = subject.variant(features.REFERENCE | settings)
    assert not any('live tiles' in path.name for path in variant.program.kernel_paths)
    loss, norm = loss_and_gradient_norm(variant, subject.first_weights)
    assert loss == pytest.approx(expected['loss'][0], rel=1e-5), settings
    assert norm == pytest.approx(expected['grad_norm'][0], rel=1e-4), settings
