"""Checkpoints that are damaged, old, from the future or hostile."""

import json
import os
import pathlib
import pickle
import shutil

import jax
import numpy as np
import pytest

from paxml_moe.config.job import Job
from paxml_moe.jobs import checkpoint as checkpoint_lib
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Checkpoint, DamagedCheckpointError
from paxml_moe.jobs.folder import JobFolder
from tests.jobs import harness
from tests.jobs.harness import launch, leftovers, metrics, saved_steps
from tests.jobs.tiny import Tiny


def truncate(path):
  os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
  content = bytearray(path.read_bytes())
  content[len(content) // 2] ^= 4
  path.write_bytes(content)


def files_in(folder):
  return sorted(path for path in folder.rglob('*') if path.is_file())


def largest_file(folder):
  return max(files_in(folder), key=lambda path: path.stat().st_size)


@pytest.fixture
def read_state():
  program = Job.create(Tiny, num_devices=1).program(jax.devices()[:1])

  def read(job, step):
    checkpoint = Checkpoint.at(JobFolder(job).checkpoints, step)
    return jax.device_get(jax.tree.leaves(restore.read_state(checkpoint, program)))

  return read


@pytest.mark.parametrize('damage', [truncate, flip_a_bit, os.remove])
def test_damage_to_any_item_is_noticed(job_at, read_state, damage):
  job = job_at(9)
  for step, item in (3, 'weights'), (6, 'optimizer'), (9, 'record'):
    damage(largest_file(harness.checkpoint(job, step) / item))
    with pytest.raises(DamagedCheckpointError):
      read_state(job, step)


@pytest.mark.slow
@pytest.mark.parametrize('damage', [truncate, flip_a_bit, os.remove])
def test_damage_to_any_file_is_noticed_or_harmless(job_at, read_state, damage):
  job = job_at(3)
  good = read_state(job, 3)
  for path in files_in(harness.checkpoint(job, 3)):
    content = path.read_bytes()
    damage(path)
    try:
      np.testing.assert_equal(read_state(job, 3), good)
    except DamagedCheckpointError:
      pass
    finally:
      path.write_bytes(content)


def test_damaged_checkpoints_are_set_aside_and_the_one_before_is_used(job_at, baseline):
  job = job_at(9)
  flip_a_bit(largest_file(harness.checkpoint(job, 9) / 'weights'))
  shutil.rmtree(harness.checkpoint(job, 6) / 'record')
  kept = len(files_in(harness.checkpoint(job, 9)))

  ended = launch(job)
  assert 'checkpoint_00000009 IS DAMAGED' in ended.err
  assert 'Resuming after step 3.' in ended.out
  assert metrics(job) == metrics(baseline)
  assert leftovers(job) == ['damaged_1_checkpoint_00000006', 'damaged_1_checkpoint_00000009']
  assert len(files_in(job / 'checkpoints' / leftovers(job)[1])) == kept


def test_evaluation_passes_over_damage_and_moves_nothing(job_at, baseline):
  job = job_at(9)
  truncate(largest_file(harness.checkpoint(job, 9) / 'weights'))
  assert 'IS DAMAGED' in launch(job, '--mode=eval', '--json=result.json').err
  result = json.loads(pathlib.Path('result.json').read_text())
  assert result == harness.evaluation_in(metrics(baseline)[5])
  assert saved_steps(job) == [3, 6, 9]


def test_a_run_with_no_good_checkpoint_stops_and_changes_nothing(job_at, baseline):
  job = job_at(3)
  truncate(harness.checkpoint(job, 3) / 'record' / 'metadata')
  assert 'Every checkpoint' in launch(job, status=1).err
  assert (saved_steps(job), metrics(job)) == ([3], metrics(baseline))


def test_a_newer_format_is_refused(job_at):
  job = job_at(6)
  record = harness.checkpoint(job, 6) / 'record' / 'metadata'
  newer = checkpoint_lib.FORMAT_VERSION + 1
  record.write_text(json.dumps({'format_version': newer, 'all else': 'has changed'}))
  assert f'has format version {newer}' in launch(job, status=2).err
  assert saved_steps(job) == [3, 6]


def test_old_checkpoints_are_pruned_and_milestones_stay(job_at):
  job = job_at(6)
  (job / 'checkpoints' / 'checkpoint_00000001.pruned').mkdir()
  launch(job, SAVE_INTERVAL_STEPS=1, SAVE_MAX_TO_KEEP=2, SAVE_KEEP_INTERVAL_STEPS=6, EVAL_DATA=None)
  assert (saved_steps(job), leftovers(job)) == ([3, 6, 8, 9], [])


class Trap:
  def __reduce__(self):
    return os.mkdir, ('unpickled',)


def test_a_pickle_in_the_place_of_any_file_is_never_loaded(job_at, read_state):
  job, trap = job_at(3), pickle.dumps(Trap())
  folder = harness.checkpoint(job, 3)
  for path in [*files_in(folder / 'record'), *folder.glob('weights/_*'), largest_file(folder)]:
    content = path.read_bytes()
    path.write_bytes(trap)
    try:
      read_state(job, 3)
    except DamagedCheckpointError:
      pass
    finally:
      path.write_bytes(content)

  np.save('corpus.npy', np.array([Trap()]), allow_pickle=True)
  np.savez('rows.npz', input_ids=np.array([Trap()]))
  launch('new', TRAIN_DATA='corpus.npy', status=2)
  launch(job, '--mode=score', '--input=rows.npz', '--output=scores.npz', status=2)
  assert not os.path.exists('unpickled')
  pickle.loads(trap)
  assert os.path.exists('unpickled')
