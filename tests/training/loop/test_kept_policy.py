"""A resumed run keeps the remat policy that it had, for as long as that fits."""

import json
import pathlib

import pytest

from paxml_moe import experiment_registry
from paxml_moe.cost_model import auto_policy
from paxml_moe.hardware.chips import GIB
from paxml_moe.jobs import restore
from paxml_moe.program import Program
from paxml_moe.storage import Path
from tests.jobs import tiny
from tests.jobs.harness import launch, metrics

STACK = 'task.model.stack_tpl'


@pytest.fixture
def on_gpu(monkeypatch):
  """Makes `auto` the default, as on a GPU of this many bytes."""

  def pretend(size):
    monkeypatch.setattr(auto_policy, 'capacity_bytes', lambda _: size)
    monkeypatch.setattr(launched_class(), 'CHECKPOINT_POLICY', 'auto')

  return pretend


def launched_class():
  return experiment_registry.get(f'{tiny.__file__}:Tiny')


def saved_choice(folder):
  settings = restore.newest_record(Path.of(folder)).settings
  return settings[f'{STACK}.checkpoint_policy'], settings[f'{STACK}.scan']


@pytest.mark.slow
def test_the_choice_stays_when_more_would_fit_and_moves_when_it_no_longer_fits(
  on_gpu, baseline, monkeypatch
):
  on_gpu(GIB)
  launch('job', NUM_TRAIN_STEPS=3)
  assert saved_choice('job') == ("'save_everything'", 'False')
  on_gpu(GIB // 8)  # Too little by the estimate, and enough for the compiled step.
  launch('job', NUM_TRAIN_STEPS=5)
  assert saved_choice('job') == ("'save_everything'", 'False')
  with monkeypatch.context() as patch:
    patch.setattr(Program, 'peak_bytes', lambda *_: GIB)
    ended = launch('job', NUM_TRAIN_STEPS=7)
  assert 'now takes save_nothing' in ended.out + ended.err
  changes = pathlib.Path('job/config_changes.txt').read_text()
  assert "checkpoint_policy: 'save_everything' -> 'save_nothing'" in changes
  on_gpu(GIB)
  launch('job')
  assert saved_choice('job') == ("'save_nothing'", 'True')
  found, expected = ([row['loss'] for row in metrics(job)] for job in ('job', baseline))
  assert found == pytest.approx(expected, rel=1e-5)


def test_a_run_from_before_auto_keeps_its_policy_until_auto_is_asked_for(on_gpu):
  launch('job', NUM_TRAIN_STEPS=1, CHECKPOINT_POLICY='save_nothing')
  on_gpu(GIB)
  launch('job', '--json=result.json', NUM_TRAIN_STEPS=1)
  assert json.loads(pathlib.Path('result.json').read_text())['loss'] == metrics('job')[0]['loss']
  launch('job', NUM_TRAIN_STEPS=2)
  assert saved_choice('job') == ("'save_nothing'", 'True')
  launch('job', NUM_TRAIN_STEPS=3, CHECKPOINT_POLICY='auto')
  assert saved_choice('job') == ("'save_everything'", 'False')


@pytest.mark.slow
def test_the_user_can_turn_the_scan_back_on(on_gpu):
  on_gpu(GIB)
  launch('job', NUM_TRAIN_STEPS=1)
  launch('job', NUM_TRAIN_STEPS=2, USE_REPEATED_LAYER=True)
  assert saved_choice('job') == ("['*']", 'True')
