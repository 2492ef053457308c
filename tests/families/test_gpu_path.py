"""Every family trains on the code that a GPU without tuned kernels gets, run here on the CPU."""

import pytest

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Overrides
from paxml_moe.kernels import backend
from paxml_moe.sweep import compare, features, goldens
from paxml_moe.sweep.subject import Subject

experiments.register_all()
# The first tag names the family.
FAMILIES = {
  entry.tags[0]: entry.experiment
  for entry in experiment_registry.select('paxml_moe.experiments.families.*')
}
MESHES = {'one device': {}, 'several': {'fsdp': 2, 'expert': 2}}


@pytest.mark.parametrize('mesh', MESHES)
@pytest.mark.parametrize('family', FAMILIES)
def test_both_modes_give_the_losses_and_gradient_norms_of_the_dense_reference(family, mesh):
  subject = Subject(FAMILIES[family], Overrides())
  expected = goldens.as_series(goldens.Golden.of(FAMILIES[family]).expected('losses', ''))
  for mode in ('explicit', 'auto'):
    settings = {'ICI_MESH_SHAPE': MESHES[mesh], 'SHARD_MODE': mode, 'MOE_DISPATCH': 'ring'}
    with backend.use(backend.Backend('gpu', 'cpu')):
      variant = subject.variant(features.REFERENCE | settings)
    assert not any('live tiles' in path.name for path in variant.program.kernel_paths)
    trial = variant.train(subject.first_weights)
    compare.relative('loss', trial.series('loss'), expected['loss'], 1e-5)
    compare.relative('grad_norm', trial.series('grad_norm'), expected['grad_norm'], 1e-4)
