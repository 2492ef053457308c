"""Checkpoints that are written and read a chunk at a time."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.base_task import Train
from paxml_moe.jobs import array_chunks, checkpoint
from paxml_moe.jobs.checkpoint import Checkpoint, Record
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saver import Saver
from paxml_moe.training.step.state import TrainState
from tests.jobs import harness

SPECS = [(), ('a',), (None, 'b'), ('b', None, 'a'), (None, ('a', 'b'))]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
  monkeypatch.setattr(array_chunks, '_CHUNK_BYTES', 512)


def sharding(rng, ndim):
  mesh = jax.make_mesh((2, 2, 2), ('a', 'b', 'replica'))
  kind = rng.choice(['device', 'device', 'pinned_host'])
  return jax.NamedSharding(mesh, jax.P(*SPECS[rng.integers(len(SPECS))][:ndim]), memory_kind=kind)


def save(weights, after_returning=lambda: None):
  folder = JobFolder('job')
  with folder.locked(), Saver(folder, Train(learner=None, num_train_steps=1)) as saver:
    saver.save(TrainState(None, weights, (), None), Record({}, {}, {}, step=1))
    after_returning()
  return Checkpoint.at(folder.checkpoints, 1)


@pytest.mark.parametrize(('seed', 'room'), [(0, 1), (1, 3000), (2, 2**30)])
def test_arrays_come_back_in_any_sharding_whatever_the_room(seed, room, monkeypatch):
  monkeypatch.setenv('PAXML_MOE_SAVE_GB', str(room / 1e9))
  rng = np.random.default_rng(seed)
  values = {
    'count': np.int32(7),
    'gain': rng.normal(size=302).astype(np.float32),
    'zeros': np.zeros((2, 4, 26), np.float32),
    'table': rng.normal(size=(2 * 13, 28)).astype(jnp.bfloat16),
    'packed': rng.integers(256, size=(6, 12, 22), dtype=np.uint8),
  }
  weights = {name: jax.device_put(x, sharding(rng, x.ndim)) for name, x in values.items()}
  # The next step takes the buffers as soon as `save` returns.
  saved = save(weights, lambda: [weight.delete() for weight in weights.values()])
  np.testing.assert_equal(harness.arrays('job', 1), values)
  targets = {
    name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(rng, x.ndim))
    for name, x in values.items()
  }
  for name, array in saved.read_arrays('weights', targets).items():
    assert array.sharding == targets[name].sharding
    assert np.asarray(array).tobytes() == values[name].tobytes()


@pytest.mark.parametrize('chunks_of_room', [4, 1000])
def test_a_save_holds_no_more_than_its_room_and_waits_only_for_the_rest(
  chunks_of_room, monkeypatch, caplog
):
  chunk, to_host = 1 << 16, array_chunks._to_host
  monkeypatch.setattr(array_chunks, '_CHUNK_BYTES', chunk)
  monkeypatch.setattr(array_chunks.os, 'cpu_count', lambda: 1)
  monkeypatch.setenv('PAXML_MOE_SAVE_GB', str(chunks_of_room * chunk / 1e9))
  held, copies = [], []

  def copied(arrays):
    """As from a GPU. NumPy's copies can be counted, unlike a CPU device's buffers."""
    for number, box, values in to_host(arrays):
      copies.append(weakref.ref(values := values.copy()))
      yield number, box, values
      held.append(sum(copy() is not None for copy in copies))

  monkeypatch.setattr(array_chunks, '_to_host', copied)
  with caplog.at_level('INFO', 'paxml_moe'):
    save({'experts': jax.random.normal(jax.random.key(0), (8, 8, 128, 128))})
  assert len(held) == 64
  assert max(held) < 20 if chunks_of_room == 4 else max(held) == 64
  assert ('training waits' in caplog.text) == (chunks_of_room == 4)


@pytest.mark.parametrize('dtype', [jnp.float32, jnp.bfloat16])
def test_a_checksum_copies_no_array(dtype, monkeypatch):
  array, temporaries, jit = jax.random.normal(jax.random.key(0), (4, 256, 256), dtype), [], jax.jit

  def measured(function, **options):
    compiled = jit(function, **options).lower({'x': array}).compile()
    temporaries.append(compiled.memory_analysis().temp_size_in_bytes)
    return compiled

  monkeypatch.setattr(jax, 'jit', measured)
  own = checkpoint.describe_arrays({'x': array})[0]['x']['checksum']
  rounded = checkpoint.checksums_in({'x': 'bfloat16'}, {'x': array})['x']
  assert own == array_chunks.host_checksum(np.asarray(array))
  assert rounded == array_chunks.host_checksum(np.asarray(array).astype(jnp.bfloat16))
  assert max(temporaries) < array.nbytes / 100
