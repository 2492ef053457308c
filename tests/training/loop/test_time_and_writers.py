"""Saves by the clock, goodput, and metric writers."""

import itertools
import json
import pathlib
import time
from unittest import mock

import pytest

from paxml_moe.hardware import topologies
from paxml_moe.jobs import goodput
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import main
from paxml_moe.program import Program
from paxml_moe.training.loop import feed, trainer
from tests.jobs import harness
from tests.jobs.harness import ENDLESS, launch, metrics, saved_steps


def lines_of(file):
  return [json.loads(line) for line in pathlib.Path(file).read_text().splitlines()]


def test_saves_go_by_the_clock_as_well_as_by_steps(monkeypatch, baseline):
  a_second_a_look = mock.Mock(wraps=time, monotonic=itertools.count().__next__)
  monkeypatch.setattr(trainer, 'time', a_second_a_look)
  launch('job', SAVE_INTERVAL_SECONDS=3, SAVE_INTERVAL_STEPS=5)
  assert saved_steps('job') == [3, 5, 8, 9]
  assert metrics('job') == metrics(baseline)


def test_goodput_counts_the_steps_that_were_trained_again_as_lost():
  first = {'after_step': 0, 'last_step': 10, 'seconds': {'training': 50, 'compiling': 20}}
  second = {'after_step': 6, 'last_step': 12, 'seconds': {'training': 30, 'saves': 5, 'input': 15}}
  folder = JobFolder('job')
  folder.write('launches.json', json.dumps([first, second]))
  assert goodput.totals(folder) == {
    'training': 60,
    'lost_steps': 20,
    'compiling': 20,
    'saves': 5,
    'input': 15,
    'start_up': 0,
    'evaluation': 0,
    'launches': 2,
    'goodput': 0.5,
  }


def test_the_report_shows_where_the_time_of_all_launches_went(job_at, monkeypatch):
  put = Program.put_batch
  monkeypatch.setattr(Program, 'put_batch', lambda *given: time.sleep(0.2) or put(*given))
  monkeypatch.setattr(feed, '_AHEAD', 1)
  job = job_at(3)
  began = time.time()
  launch(job, SAVE_INTERVAL_STEPS=ENDLESS, EVAL_DATA=None)
  took = time.time() - began
  assert (
    sum(lines := json.loads((job / 'launches.json').read_text())[1]['seconds'].values()) <= took
  )
  assert sum(row['input_wait_seconds'] for row in lines_of(job / 'metrics.jsonl')[3:]) in lines
  assert main.main(['--mode=report', str(job), '--json=report.json']) == 0
  (spent,) = (run['time'] for run in json.loads(pathlib.Path('report.json').read_text()))
  assert spent['launches'] == 2
  assert min(spent[use] for use in goodput.USES) > 0
  assert f'{spent["goodput"]:.1%}' in pathlib.Path('report.html').read_text()


def test_the_log_shows_mfu_on_a_known_chip_and_the_time_left(monkeypatch):
  chip = topologies.find('h100-8').chip
  monkeypatch.setattr(Program, 'chip', chip)
  log = launch('job', NUM_TRAIN_STEPS=2, PLAIN_KERNELS=['attention', 'experts']).out
  row = lines_of('job/metrics.jsonl')[-1]
  assert row['mfu'] == pytest.approx(row['tflops_per_second_per_device'] / 989, rel=1e-3)
  assert 'MFU 0.0%' in log and '0 s left' in log


def test_a_users_writer_gets_every_step_and_the_same_id_after_a_restart():
  for steps in 2, 3:
    launch('job', f'--exp={harness.HERE}/tiny.py:Noting', NUM_TRAIN_STEPS=steps)
  notes = lines_of('notebook.jsonl')
  keys, values = zip(*notes, strict=True)
  assert keys == ('run', 'hparams', 1, 2, 'closed', 'run', 'hparams', 3, 'closed')
  assert values[0] == values[5] != ''
  assert values[6]['NUM_TRAIN_STEPS'] == 3
  assert [values[at]['loss'] for at in (2, 3, 7)] == [row['loss'] for row in metrics('job')]


def test_a_failure_inside_weights_and_biases_does_not_stop_training(monkeypatch):
  run = mock.Mock(**{'log.side_effect': ConnectionResetError})
  monkeypatch.setattr(pytest.importorskip('wandb'), 'init', lambda **_: run)
  ended = launch('job', WANDB_PROJECT='project', NUM_TRAIN_STEPS=2)
  assert ended.err.count('ConnectionResetError') == 1 and len(metrics('job')) == 2


def test_weights_and_biases_offline_keeps_its_id_after_a_restart(monkeypatch, tmp_path):
  wandb = pytest.importorskip('wandb')
  for name in 'DIR', 'CACHE_DIR', 'CONFIG_DIR', 'DATA_DIR':
    monkeypatch.setenv(f'WANDB_{name}', str(tmp_path))
  monkeypatch.setenv('WANDB_MODE', 'offline')
  monkeypatch.setenv('WANDB_ERROR_REPORTING', 'false')
  try:
    for steps in 2, 3:
      launch('job', WANDB_PROJECT='project', NUM_TRAIN_STEPS=steps)
  finally:
    wandb.teardown()
  logs = sorted(tmp_path.glob('wandb/offline-run-*/*.wandb'))
  assert [log.stem for log in logs] == [f'run-{JobFolder("job").run_id()}'] * 2
  assert repr(metrics('job')[-1]['loss']).encode() in logs[1].read_bytes()
