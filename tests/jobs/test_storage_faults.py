"""Storage that fails, or is not what it seems. `tests/bucket` has gs://."""

import errno
import json
import os
import pathlib

import pytest

from paxml_moe.jobs import saver
from paxml_moe.storage import paths
from paxml_moe.training.loop.reporting import Reporter
from tests.jobs import harness
from tests.jobs.harness import ENDLESS, launch, metrics, saved_steps, steps_logged

HARMS = {
  'vanishes': lambda file: file.unlink(),
  'changes': lambda file: file.write_bytes(file.read_bytes().replace(b'1', b'2')),
  'shrinks': lambda file: file.write_bytes(b''),
}


def at_step(step, monkeypatch, action):
  report = Reporter.report

  def report_and_act(reporter, step_metrics, by_layer):
    report(reporter, step_metrics, by_layer)
    if step_metrics['step'] == step:
      action()

  monkeypatch.setattr(Reporter, 'report', report_and_act)


@pytest.mark.parametrize(
  ('name', 'harm'),
  [
    *(pytest.param('train.jsonl', harm, marks=pytest.mark.slow) for harm in list(HARMS)[1:]),
    ('train.jsonl', next(iter(HARMS))),
    ('eval.jsonl', 'vanishes'),
  ],
)
def test_a_run_whose_corpus_fails_saves_before_it_stops(name, harm, monkeypatch):
  content = (file := pathlib.Path(name)).read_bytes()
  with monkeypatch.context() as patch:
    at_step(2, patch, lambda: HARMS[harm](file))
    ended = launch('job', status=2, NUM_TRAIN_STEPS=ENDLESS, SAVE_INTERVAL_STEPS=ENDLESS)
  assert name in ended.err and f'step {steps_logged("job")} is saved' in ended.err
  assert saved_steps('job')[-1] == steps_logged('job')
  file.write_bytes(content)
  rows, unbroken = harness.resume_beside_an_unbroken_run('job')
  assert [row['loss'] for row in rows] == [row['loss'] for row in unbroken]


@pytest.mark.slow
def test_two_processes_save_when_the_corpus_of_one_vanishes(start_two):
  pathlib.Path('copy.jsonl').write_bytes(pathlib.Path('train.jsonl').read_bytes())
  knobs = {'NUM_TRAIN_STEPS': ENDLESS, 'SAVE_INTERVAL_STEPS': ENDLESS}
  processes = start_two('job', only_second=['--fdl.TRAIN_DATA=copy.jsonl'], **knobs)
  processes[0].wait_for(lambda: steps_logged('job') >= 2)
  os.remove('copy.jsonl')
  for ended in [process.ended() for process in processes]:
    assert ended.status == 2
    assert 'copy.jsonl' in ended.err and f'step {steps_logged("job")} is saved' in ended.err
  harness.assert_same_training(*harness.resume_beside_an_unbroken_run('job'))


def test_a_job_folder_that_cannot_rename_folders_gets_commit_files(monkeypatch, baseline):
  """As gcsfuse cannot. There a file is also uploaded whenever it is closed."""
  rename, sizes = os.rename, []

  def rename_files_only(source, *rest, **options):
    if os.path.isdir(source):
      raise OSError(errno.ENOTSUP, 'Operation not supported')
    rename(source, *rest, **options)

  monkeypatch.setattr(os, 'rename', rename_files_only)
  monkeypatch.setattr(paths, 'bucket_mounts', lambda found=set(): found)
  monkeypatch.setattr(saver, '_flush_to_disk', None)
  at_step(5, monkeypatch, lambda: sizes.append(steps_logged('job')))
  launch('job', NUM_TRAIN_STEPS=6, SAVE_MAX_TO_KEEP=2)
  harness.checkpoint('job', 7).mkdir()  # As a kill in a save leaves it.
  assert 'Resuming after step 6.' in launch('job', SAVE_MAX_TO_KEEP=2).out
  assert (saved_steps('job'), sizes) == ([6, 9], [3])
  assert metrics('job') == metrics(baseline)


def test_a_file_url_is_a_path_for_job_folders_and_results(baseline, tmp_path):
  launch(f'file://{tmp_path}/job', f'--json=file://{tmp_path}/out/result.json', NUM_TRAIN_STEPS=3)
  assert json.loads(pathlib.Path('out/result.json').read_text())['step'] == 3
  assert metrics('job') == metrics(baseline)[:3]
  assert not pathlib.Path('file:').exists()


def test_a_job_folder_at_s3_is_refused():
  assert 'cannot be at s3://' in launch('s3://bucket/job', status=2).err
