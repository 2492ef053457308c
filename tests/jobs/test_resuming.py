"""Going on in an old job folder: what stays the same, what may change, and what may not."""

import json
import pathlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from paxml_moe.config.job import Job, Overrides
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Checkpoint, named_leaves
from paxml_moe.jobs.folder import JobFolder
from tests.jobs import harness
from tests.jobs.harness import launch, metrics, saved_steps
from tests.jobs.tiny import Tiny


def compilations(caplog):
  return [line for line in caplog.messages if line.startswith('Finished XLA compilation')]


def test_a_resumed_run_repeats_an_unbroken_one(job_at, baseline):
  job = job_at(6)  # Inside the second epoch.
  with open(job / 'metrics.jsonl', 'a') as file:
    file.write('{"step": 10, "lo')
  assert 'Resuming after step 6.' in launch(job).out
  assert metrics(job) == metrics(baseline)
  for item in 'weights', 'optimizer':
    np.testing.assert_equal(harness.arrays(job, 9, item), harness.arrays(baseline, 9, item))
  assert not (job / 'config_changes.txt').exists()


def test_the_router_bias_is_saved_and_gives_the_same_step_4(job_at, baseline):
  job = job_at(3)
  (bias,) = (array for name, array in harness.arrays(job, 3).items() if 'router.bias' in name)
  assert np.abs(bias).max(-1).min() > 0.009
  launch(job, NUM_TRAIN_STEPS=4, EVAL_DATA=None)
  assert metrics(job) == metrics(baseline)[:4]


def test_a_launch_compiles_the_step_once_and_a_restore_needs_the_same_program(
  baseline, cache_folder, caplog
):
  def cached_steps():
    return set(pathlib.Path(cache_folder).glob('compiled/jit_train_step-*'))

  for steps in 2, 4:
    before = cached_steps()
    caplog.clear()
    with jax.log_compiles():
      launch('job', NUM_TRAIN_STEPS=steps, EVAL_DATA=None)
    assert sum('train_step' in line for line in compilations(caplog)) == 1
  assert cached_steps() == before != set()


def test_a_finished_run_trains_no_more_and_gives_its_result_again(job_at, baseline):
  assert 'Nothing is left to train' in launch(job_at(9), '--json=result.json').out
  last = metrics(baseline)[-1]
  result = json.loads(pathlib.Path('result.json').read_text())
  assert result == {name: last[name] for name in ('step', 'loss', 'eval_loss')} | {'best_step': 9}


def test_the_optimizer_moves_to_the_host_and_back_between_resumes(job_at, baseline):
  saving = {'OFFLOAD': ['optimizer', 'layer_inputs'], 'CHECKPOINT_POLICY': ['mixer.*']}
  launch(job_at(3), NUM_TRAIN_STEPS=6, **saving)
  assert 'Resuming after step 6.' in launch('job').out
  harness.assert_same_training(metrics('job'), metrics(baseline))


@pytest.mark.slow
def test_a_run_moves_between_meshes_modes_and_scan_settings(baseline):
  launch('job', '--cpu_devices=8', ICI_MESH_SHAPE={'fsdp': 2, 'expert': 4}, NUM_TRAIN_STEPS=3)
  other = {'SHARD_MODE': 'auto', 'ZERO1': True, 'USE_REPEATED_LAYER': False}
  launch('job', '--cpu_devices=4', ICI_MESH_SHAPE={'data': 4}, NUM_TRAIN_STEPS=6, **other)
  assert 'Resuming after step 6.' in launch('job').out
  harness.assert_same_training(metrics('job'), metrics(baseline))


@pytest.mark.parametrize(
  ('mesh', 'mode', 'axis_type'),
  [
    ({'data': 2, 'expert': 4}, 'explicit', AxisType.Explicit),
    ({'data': 4, 'fsdp': 2}, 'auto', AxisType.Auto),
  ],
)
def test_restored_arrays_have_the_new_meshs_shardings(baseline, mesh, mode, axis_type):
  knobs = {'ICI_MESH_SHAPE': mesh, 'SHARD_MODE': mode, 'ZERO1': True}
  program = Job.create(Tiny, Overrides.of(knobs), num_devices=8).program(jax.devices())
  state = restore.read_state(Checkpoint.at(JobFolder(baseline).checkpoints, 3), program)

  assert int(state.step) == 3
  assert jax.tree.map(lambda array: array.sharding, state) == program.shardings
  for item, arrays in ('weights', state.weights), ('optimizer', named_leaves(state.optimizer)):
    np.testing.assert_equal(jax.device_get(arrays), harness.arrays(baseline, 3, item))
    assert not all(array.is_fully_replicated for array in arrays.values())
    assert {kind for array in arrays.values() for kind in array.sharding.mesh.axis_types} == {
      axis_type
    }


@pytest.mark.parametrize(
  ('knobs', 'difference'),
  [
    ({'NUM_EXPERTS': 8}, 'NUM_EXPERTS: 4 -> 8'),
    ({'ROPE_THETA': 500.0}, 'ROPE_THETA: 10000.0 -> 500.0'),  # No shape shows this one.
    ({'TOKENIZER': None}, '\n  tokenizer: '),
    ({'GLOBAL_BATCH_SIZE': 4}, 'global batch size: 8 -> 4'),
    ({'TRAIN_DATA': 'edited.jsonl'}, 'corpus: 1 file'),
  ],
)
def test_another_model_or_other_data_is_refused(job_at, baseline, caplog, knobs, difference):
  job, corpus = job_at(6), pathlib.Path('train.jsonl').read_text()
  pathlib.Path('edited.jsonl').write_text(corpus.replace('17', '18', 1))
  with jax.log_compiles():
    error = launch(job, status=2, **knobs).err
  assert difference in error
  assert f'--fdl.INIT_FROM={harness.checkpoint(job, 6)}' in error
  assert not compilations(caplog)
  for name in 'metrics.jsonl', 'model_params.txt':
    assert (job / name).read_text() == (baseline / name).read_text()


def test_other_changes_go_ahead_and_are_recorded(job_at):
  job = job_at(9)
  pathlib.Path('train.jsonl').rename('moved.jsonl')
  changes = {'NUM_TRAIN_STEPS': 10, 'TRAIN_DATA': 'moved.jsonl', 'SEED': 1, 'INIT_FROM': 'other'}
  warnings = launch(job, EVAL_DATA=None, **changes).err
  assert 'schedule has stretched from 9 to 10 steps' in warnings
  assert 'keeps its own weights' in warnings
  recorded = (job / 'config_changes.txt').read_text()
  assert recorded.startswith('After step 9:')
  assert 'SEED: 0 -> 1' in recorded
  assert 'SEED : 1' in (job / 'model_params.txt').read_text()
  assert [row['step'] for row in metrics(job)] == list(range(1, 11))


@pytest.mark.slow
@pytest.mark.parametrize(
  'knobs',
  [
    {'OPTIMIZER': 'sgd'},
    {'OPTIMIZER': 'adafactor'},
    {'OPTIMIZER': 'muon'},
    {'MOMENT_DTYPE': 'bfloat16'},
    {'FROZEN_WEIGHTS': '*router*'},
    {'MAX_SEQ_LEN': 8, 'SEED': 3},
    {'GRADIENT_ACCUMULATION_STEPS': 2, 'MOE_DISPATCH': 'ring', 'FPROP_DTYPE': 'bfloat16'},
  ],
  ids=str,
)
def test_a_changed_run_resumes_exactly_in_its_turn(job_at, baseline, knobs):
  job = job_at(3)
  warnings = launch(job, EVAL_DATA=None, **knobs).err
  assert ('starts afresh' in warnings) == ('OPTIMIZER' in knobs)
  changed = metrics(job)
  assert changed[:3] == metrics(baseline)[:3]
  assert changed[-1]['loss'] != metrics(baseline)[-1]['loss']

  harness.checkpoint(job, 9).rename('removed')
  assert not launch(job, EVAL_DATA=None, **knobs).err
  assert metrics(job) == changed


@pytest.mark.parametrize(('source', 'step'), [('.', 9), ('checkpoints/checkpoint_00000003', 3)])
def test_a_new_run_starts_from_another_runs_weights_alone(baseline, source, step):
  # At a rate of 0 the weights stay as they came.
  knobs = {'NUM_TRAIN_STEPS': 1, 'LEARNING_RATE': 0, 'EVAL_DATA': None}
  launch('job', INIT_FROM=baseline / source, **knobs)
  ours, theirs = harness.arrays('job', 1), harness.arrays(baseline, step)
  for name in theirs:
    if 'router.bias' not in name:
      np.testing.assert_array_equal(ours[name], theirs[name])
  optimizer = harness.arrays('job', 1, 'optimizer')
  assert {int(array) for name, array in optimizer.items() if name.endswith('count')} == {1}
  (row,) = metrics('job')
  assert row['total_weights'] == metrics(baseline)[0]['total_weights']


def test_weights_that_are_missing_or_do_not_fit_are_refused(baseline):
  assert 'no checkpoint in nowhere' in launch('job', INIT_FROM='nowhere', status=2).err
  assert 'do not fit this model' in launch('job', INIT_FROM=baseline, NUM_EXPERTS=8, status=2).err
  assert not saved_steps('job')
