"""Needs the real Praxis, which `make praxis` installs."""

import fiddle as fdl
import jax
import numpy as np
import pytest
from flax import linen as nn

from paxml_moe.base_layer import Layer
from paxml_moe.config.job import Job, Overrides
from paxml_moe.errors import UserError
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.training.loop import trainer
from tests import tiny
from tests.layers import faulty

PREFIX = 'stack.stage_0.block_0.ffn.'


@pytest.fixture(scope='module')
def with_praxis():
  from praxis import base_layer, pax_fiddle

  class Matrix(base_layer.BaseLayer):
    shape: tuple[int, int] = (0, 0)

    def setup(self):
      split = self.weight_split_dims_mapping.wt
      settings = base_layer.WeightHParams(self.shape, tensor_split_dims_mapping=split)
      self.create_variable('w', settings)

    def __call__(self, x):
      return x @ self.theta.w

  class Mlp(base_layer.BaseLayer):
    matrix_tpl: pax_fiddle.Config[Matrix] = base_layer.template_field(Matrix)

    def setup(self):
      for name, shape, split in [
        ('up', (16, 24), ['data', 'mdl']),
        ('down', (24, 16), ['mdl', 'data']),
      ]:
        child = self.matrix_tpl.clone().set(shape=shape)
        child.weight_split_dims_mapping.wt = split
        self.create_child(name, child)

    def __call__(self, x):
      self.add_aux_loss('size', 0.5 * (self.up(x) ** 2).mean())
      self.add_summary('width', jax.numpy.float32(24))
      return self.down(jax.nn.relu(self.up(x)))

  class WithPraxis(tiny.Tiny):
    def ffn(self, layer):
      return pax_fiddle.Config(Mlp)

  return WithPraxis


@pytest.mark.slow
def test_a_real_praxis_layer_trains_in_a_slot_and_shards_by_its_own_annotations(with_praxis):
  alone = tiny.program_of(with_praxis)
  weights = jax.device_get(alone.initial_weights())
  expected, gradients, _ = tiny.one_step(alone, weights=weights)
  assert weights[f'{PREFIX}up/w'].shape == (2, 16, 24)
  assert not np.array_equal(*weights[f'{PREFIX}up/w'])
  assert np.abs(gradients[f'{PREFIX}down/w']).max() > 0
  assert expected['aux_loss'] == expected['size'] > 0
  assert expected['width'] == 24

  mesh = {'fsdp': 2, 'tensor': 2}
  sharded = tiny.program_of(with_praxis, ICI_MESH_SHAPE=mesh, CHECKPOINT_POLICY='save_nothing')
  assert sharded.shardings.weights[f'{PREFIX}up/w'].spec == jax.P(None, 'fsdp', 'tensor')
  got, sharded_gradients, _ = tiny.one_step(sharded, weights=weights)
  assert got['aux_loss'] == pytest.approx(expected['aux_loss'], 1e-5)
  tiny.assert_same_gradients(sharded_gradients, gradients)


@pytest.mark.slow
def test_a_linen_module_keeps_its_activations_within_a_pipeline():
  class WithDense(tiny.Tiny):
    CHECKPOINT_POLICY = 'save_everything'
    GRADIENT_ACCUMULATION_STEPS = 2

    def ffn(self, layer):
      return fdl.Config(nn.Dense, self.MODEL_DIMS)

  alone = tiny.program_of(WithDense)
  weights = jax.device_get(alone.initial_weights())
  piped = tiny.program_of(WithDense, ICI_MESH_SHAPE={'pipeline': 2, 'fsdp': 2})
  expected, got = (tiny.one_step(one, weights=weights)[1] for one in (alone, piped))
  assert np.abs(expected[f'{PREFIX}kernel']).max() > 0
  tiny.assert_same_gradients(got, expected)


@pytest.mark.slow
def test_a_praxis_layer_is_saved_and_restored_on_another_mesh(with_praxis, tmp_path):
  def train(folder, steps, mesh):
    knobs = {'NUM_TRAIN_STEPS': steps, 'ICI_MESH_SHAPE': mesh, 'LR_SCHEDULE': 'constant'}
    job = Job.create(with_praxis, Overrides({**knobs, 'EVAL_DATA': None}))
    program = job.program(jax.devices()[: job.task.mesh.fixed_size])
    return trainer.train(
      job, program, JobFolder(tmp_path / folder), trainer.TrainOptions(enable_summary_writer=False)
    )

  unbroken, saved = train('unbroken', 3, {}), train('resumed', 2, {'fsdp': 2, 'tensor': 2})
  assert train('resumed', 3, {}).loss == pytest.approx(unbroken.loss, 1e-5) != saved.loss
  last = list(JobFolder(tmp_path / 'resumed').metrics.read())[-1]
  assert last['width'] == 24 and last['size'] == last['aux_loss'] > 0


def test_a_plain_linen_module_fits_a_slot():
  class WithLayerNorm(tiny.Tiny):
    def norm(self):
      return fdl.Config(nn.LayerNorm)

  program = tiny.program_of(WithLayerNorm, ICI_MESH_SHAPE={'fsdp': 2})
  weights = jax.device_get(program.initial_weights())
  assert (weights['final_norm.scale'] == 1).all()
  assert np.abs(tiny.one_step(program, weights=weights)[1]['final_norm.bias']).max() > 0


@pytest.mark.parametrize(
  'settings, change',
  [
    ({'GRADIENT_ACCUMULATION_STEPS': 2}, 1),
    ({'task.train.conventions': 2}, 0),
    pytest.param(
      {'GRADIENT_ACCUMULATION_STEPS': 2, 'ICI_MESH_SHAPE': {'pipeline': 2, 'data': 2}},
      1,
      marks=pytest.mark.slow,
    ),
  ],
  ids=str,
)
def test_a_praxis_layers_non_trainable_variables_are_updated_once_a_step(settings, change):
  from praxis import base_layer, pax_fiddle

  class Counter(base_layer.BaseLayer):
    def setup(self):
      for name, value, dtype in ('steps', 3, np.int32), ('mask', -np.inf, np.float32):
        spec = base_layer.WeightHParams([1], base_layer.WeightInit.Constant(value), dtype)
        self.create_variable(name, spec, trainable=False)

    def __call__(self, x):
      if not self.do_eval:
        self.update_var('steps', self.get_var('steps') + 1)
      return x

  class Counting(tiny.Tiny):
    def ffn(self, layer):
      return pax_fiddle.Config(Counter)

  program = tiny.program_of(Counting, **settings)
  after = tiny.one_step(program, weights=jax.device_get(program.initial_weights()))[2]
  assert after[f'{PREFIX}steps'].tolist() == [[3 + change]] * 2
  assert (after[f'{PREFIX}mask'] == -np.inf).all()


@pytest.mark.slow
def test_a_running_mean_moves_towards_the_mean_of_all_microbatches():
  class Normed(faulty.BatchStatistics):
    def block(self, layer):  # So that the first layer's input is the embedding.
      return fdl.copy_with(
        super().block(layer), mixer_tpl=self.ffn(layer), mixer_norm_tpl=None, ffn_tpl=None
      )

  program = tiny.program_of(Normed, GRADIENT_ACCUMULATION_STEPS=2, ICI_MESH_SHAPE={'data': 2})
  before = jax.device_get(program.initial_weights())
  mean = before['embedding.table'][tiny.first_batch().input_ids].mean((0, 1))
  after = tiny.one_step(program, weights=before)[2]
  np.testing.assert_allclose(after['stack.stage_0.block_0.mixer.mean'][0], 0.25 * mean, atol=1e-8)


@pytest.mark.parametrize('slot', ['ffn', 'norm'])
def test_state_that_a_layer_keeps_in_a_collection_of_its_own_is_refused(slot):
  class Stateful(Layer):
    @nn.compact
    def __call__(self, x):
      return x + self.variable('state', 'count', lambda: 0.0).value

  experiment = type('Keeping', (tiny.Tiny,), {slot: lambda *_: fdl.Config(Stateful)})
  with pytest.raises(UserError, match="role='buffer'"):
    tiny.program_of(experiment)
