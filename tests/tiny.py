"""One very small MoE, for tests of everything around the model."""

import functools

import jax
import numpy as np

from paxml_moe.config.job import Job, Overrides
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.sharding.mesh import MeshLayout
from paxml_moe.training.step import step_metrics


class Tiny(MoeTransformer):
  """Two equal layers, so one block to compile."""

  NUM_LAYERS = 2
  MODEL_DIMS = 16
  NUM_HEADS = 4
  NUM_KV_HEADS = 2
  VOCAB_SIZE = 64
  EXPERT_DIMS = 8
  ROUTER_Z_LOSS_WEIGHT = 0.001
  MAX_SEQ_LEN = 16
  GLOBAL_BATCH_SIZE = 16
  NUM_TRAIN_STEPS = 3
  FPROP_DTYPE = 'float32'
  CHECKPOINT_POLICY = 'save_everything'
  ICI_MESH_SHAPE = {}


def program_of(experiment=Tiny, **overrides):
  """On as many devices as its mesh needs."""
  count = MeshLayout(overrides.get('ICI_MESH_SHAPE', {})).fixed_size
  job = Job.create(experiment, Overrides.of(overrides), num_devices=count)
  return job.program(jax.devices()[:count])


def abstract_program_of(experiment=Tiny, **overrides):
  """For its TOPOLOGY, with no devices."""
  job = Job.create(experiment, Overrides.of(overrides))
  return job.program(job.task.mesh.target.num_devices)


@functools.cache
def plain_program():
  return program_of()


@functools.cache
def first_weights():
  return jax.device_get(plain_program().initial_weights())


@functools.cache
def first_batch():
  job = Job.create(Tiny)
  return next(job.train_input.open(plain_program().blueprint.limits))


def one_step(program, batch=None, weights=None):
  """The metrics, the raw gradients and the new weights of one training step."""
  batch, weights = batch or first_batch(), weights or first_weights()
  state = program.new_state(jax.device_put(weights, program.shardings.weights))
  inputs = program.put_batch(batch, program.batch_size), program.step_scalars(state)
  state, report, gradients = jax.device_get(program.train_step_with_gradients(state, *inputs))
  whole, by_layer = step_metrics.of_step(report, program.blueprint)
  return whole | {'by_layer': by_layer}, gradients, state.weights


def assert_same_gradients(got, expected):
  for path, gradient in expected.items():
    assert np.linalg.norm(got[path] - gradient) <= 1e-4 * np.linalg.norm(gradient), path
