"""A LoRA job whose base is a checkpoint of another job, which goes on."""

import json
import pathlib
import shutil

import numpy as np
import pytest

from paxml_moe import saved_model
from paxml_moe.jobs.checkpoint import Checkpoint
from tests.jobs import harness
from tests.jobs.harness import launch, metrics, saved_steps

LORA = {'INIT_FROM': 'base', 'LORA_RANK': 2, 'NUM_TRAIN_STEPS': 3}


def evaluation(folder, **knobs):
  launch(folder, '--mode=eval', '--json=result.json', **LORA | knobs)
  return json.loads(pathlib.Path('result.json').read_text())['eval_loss']


@pytest.fixture(autouse=True)
def _base(_in_a_folder_with_data):
  launch('base', NUM_TRAIN_STEPS=3, SAVE_MAX_TO_KEEP=1)


def test_the_base_outlasts_pruning_and_a_rollback():
  launch('lora', **LORA, FROZEN_DTYPE='bfloat16')
  expected = metrics('lora')[-1]['eval_loss']
  launch('base', SAVE_MAX_TO_KEEP=1)
  assert saved_steps('base') == [3, 9]
  assert evaluation('lora', FROZEN_DTYPE='bfloat16') == expected
  launch('base', '--rollback=0', NUM_TRAIN_STEPS=3, SAVE_MAX_TO_KEEP=1, SEED=1)
  assert evaluation('lora', FROZEN_DTYPE='bfloat16') == expected
  assert all('lora' in name for name in harness.arrays('lora', 3))


@pytest.mark.slow
def test_an_export_merges_onto_the_base_that_was_trained_on():
  exportable, knobs = f'--exp={harness.HERE}/tiny.py:Exportable', LORA | {'INIT_FROM': 'own'}
  knobs['FROZEN_DTYPE'] = 'bfloat16'
  launch('own', exportable, NUM_TRAIN_STEPS=3)
  launch('lora', exportable, **knobs)
  launch('lora', exportable, '--mode=export', '--output=before', **knobs)
  launch('own', exportable)
  assert not launch('lora', exportable, '--mode=export', '--output=after', **knobs).err
  assert harness.contents('after') == harness.contents('before')


@pytest.mark.slow
def test_a_base_that_cannot_be_marked_is_saved_with_the_adapters(monkeypatch):
  def refuse(*_):
    raise PermissionError('Read-only file system')

  with monkeypatch.context() as patch:
    patch.setattr(Checkpoint, 'keep', refuse)
    launch('lora', **LORA)
  expected = metrics('lora')[-1]['eval_loss']
  assert evaluation('new', LORA_FROM='lora') == expected
  shutil.rmtree('base')
  assert evaluation('lora') == expected
  assert 'Resuming after step 3.' in launch('lora', **LORA | {'NUM_TRAIN_STEPS': 4}).out


@pytest.mark.slow
def test_a_student_needs_no_checkpoint_of_its_teacher():
  knobs = {'OBJECTIVE': 'distillation', 'TEACHER': 'base'}
  launch('unbroken', NUM_TRAIN_STEPS=6, **knobs)
  launch('student', NUM_TRAIN_STEPS=3, **knobs)
  launch('base', SAVE_MAX_TO_KEEP=1)
  assert saved_steps('base') == [9]
  launch('student', NUM_TRAIN_STEPS=6, **knobs)
  assert metrics('student') == metrics('unbroken')


def test_adapters_are_not_put_on_a_later_step_of_their_base_by_mistake():
  launch('lora', **LORA)
  launch('base', NUM_TRAIN_STEPS=6)
  refusal = launch('next', status=2, **LORA, LORA_FROM='lora').err
  own_base = refusal.partition('INIT_FROM=')[2].strip().removesuffix('.')
  assert own_base.endswith('checkpoint_00000003')
  assert not launch('next', **LORA | {'INIT_FROM': own_base}, LORA_FROM='lora').err


@pytest.mark.parametrize(
  'use',
  [
    {'LORA_RANK': 2},
    pytest.param({'OBJECTIVE': 'distillation', 'TEACHER': 'base'}, marks=pytest.mark.slow),
  ],
  ids=str,
)
def test_a_job_on_quantized_weights_resumes_exactly_and_only_in_their_format(use):
  knobs = use | {'INIT_FROM': 'base', 'NUM_TRAIN_STEPS': 4, 'SAVE_INTERVAL_STEPS': 2}
  launch('job', **knobs, FROZEN_DTYPE='nf4')
  whole = metrics('job')
  assert 'FROZEN_DTYPE=nf4, not int8' in launch('job', status=2, **knobs, FROZEN_DTYPE='int8').err
  launch('job', '--rollback=2', **knobs, FROZEN_DTYPE='nf4')
  assert metrics('job') == whole


@pytest.mark.slow
def test_frozen_weights_that_change_through_their_adapters_are_reported():
  knobs, warning = LORA | {'NUM_TRAIN_STEPS': 0}, 'does not stop the adapters of layers.'
  assert warning in launch('experts', **knobs, FROZEN_WEIGHTS='*.experts.*').err
  assert warning not in launch('layer', **knobs, FROZEN_WEIGHTS='layers.0.*').err


@pytest.mark.slow
@pytest.mark.parametrize('mesh', [None, {'fsdp': 2}])
def test_a_loaded_model_gives_a_quantized_matrix_as_its_values(mesh):
  launch('lora', **LORA | {'NUM_TRAIN_STEPS': 1}, FROZEN_DTYPE='int8')
  ours, base = saved_model.load('lora', mesh=mesh).weights, saved_model.load('base').weights
  for name in 'layers.1.mixer.output.kernel', 'layers.1.ffn.experts.up':
    np.testing.assert_allclose(ours[name], base[name], atol=np.abs(base[name]).max() / 127)
