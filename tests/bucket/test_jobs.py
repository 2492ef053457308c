"""Job folders, data and outputs at gs://."""

import io
import json
import pathlib
import re

import numpy as np
import pytest

from tests.bucket.folders import download, strays
from tests.bucket.service import Fault
from tests.jobs import harness
from tests.jobs.harness import ENDLESS, arguments, launch, metrics


def trouble():
  return [Fault(what, chance=0.03) for what in (503, 429, 'cut', 'lost', 'half')]


def test_a_job_in_a_troubled_bucket_trains_resumes_and_prunes(bucket, url, baseline):
  bucket.faults = trouble()
  launch(url, NUM_TRAIN_STEPS=6, SAVE_MAX_TO_KEEP=2)
  bucket.write(f'{url}/checkpoints/checkpoint_00000007/weights/d/part', b'of a killed save')
  assert 'Resuming after step 6.' in launch(url, '--profile_steps=8', SAVE_MAX_TO_KEEP=2).out
  assert all(fault.hits for fault in bucket.faults)
  assert metrics(download(bucket, url)) == metrics(baseline)
  assert strays(bucket, url, steps=[6, 9]) == []
  assert any('plugins/profile' in name for name in bucket.names(url))
  assert not any('copyTo' in request or 'rewriteTo' in request for request in bucket.requests)

  launch(url, '--mode=eval', f'--json={url}/eval.json')
  evaluated = json.loads(bucket.read(f'{url}/eval.json'))
  assert evaluated['eval_loss'] == metrics(baseline)[-1]['eval_loss']
  assert harness.main.main(['--mode=report', f'{url[:-1]}*', f'--output={url}/report.html']) == 0
  assert b'Goodput' in bucket.read(f'{url}/report.html')
  assert not pathlib.Path('gs:').exists()


def test_a_killed_save_leaves_no_folder_in_a_hierarchical_bucket(bucket, hierarchy, url, baseline):
  launch(url, NUM_TRAIN_STEPS=6, SAVE_MAX_TO_KEEP=2)
  bucket.remove(f'{url}/checkpoints/checkpoint_00000006/commit_success.txt')
  assert 'Resuming after step 3.' in launch(url, SAVE_MAX_TO_KEEP=2).out
  assert metrics(download(bucket, url)) == metrics(baseline)
  left = hierarchy.children_of(f'{url.rpartition("/")[2]}/checkpoints/')
  assert sorted(name[-2] for name in left) == ['6', '9']


def test_a_job_in_a_bucket_may_have_brackets_in_its_name(bucket, url, baseline):
  launch(job := f'{url}/lr[1e-3] *', NUM_TRAIN_STEPS=3, SAVE_MAX_TO_KEEP=2)
  assert 'missing index' not in launch(job, SAVE_MAX_TO_KEEP=1).out
  assert metrics(download(bucket, job)) == metrics(baseline)
  assert strays(bucket, job, steps=[3, 9]) == []
  assert 'cannot contain #' in launch(f'{url}/run#1', status=2).err


def test_only_proven_damage_sets_a_checkpoint_aside(bucket, url, monkeypatch, baseline):
  launch(url, NUM_TRAIN_STEPS=6)
  names = bucket.names(f'{url}/checkpoints')
  monkeypatch.setenv('PAXML_MOE_RETRY_SECONDS', '0.5')
  for fault, status in [
    (Fault(503, 'GET .*00000006/record/'), 1),
    (Fault(403, 'GET .*00000006/weights/manifest'), 1),
    (Fault(403, 'GET .*00000006/weights/.*d/'), 1),
  ]:
    bucket.faults = [fault]
    ended = launch(url, status=status)
    assert 'DAMAGED' not in ended.err
    assert len([line for line in ended.err.splitlines() if not line.startswith('WARNING')]) == 1
    assert bucket.names(f'{url}/checkpoints') == names

  monkeypatch.delenv('PAXML_MOE_RETRY_SECONDS')
  bucket.faults = [Fault(503, 'GET .*00000006/weights/.*d/', times=1)]
  assert launch(url, '--mode=eval').out.count('step 6: eval_loss') == 1

  for name in names:
    if re.search('00000006/weights/.*d/', name):
      bucket.write(f'{url}/checkpoints/{name}', b'garbage')
  assert 'checkpoint_00000006 IS DAMAGED' in launch(url).err
  assert metrics(download(bucket, url)) == metrics(baseline)
  assert bucket.names(f'{url}/checkpoints/damaged_1_checkpoint_00000006')


def test_a_bucket_that_cannot_be_written_is_refused_before_the_first_step(bucket, url):
  bucket.faults = [Fault(403, 'POST')]
  ended = launch(url, status=2)
  assert 'Cannot use gs://' in ended.err
  assert 'Compiled' not in ended.out
  assert 'Cannot write gs://' in launch('job', f'--json={url}/result.json', status=2).err


def test_a_rollback_in_a_bucket_keeps_what_it_leaves(bucket, url, baseline):
  launch(url, NUM_TRAIN_STEPS=6)
  assert 'Went back to step 3.' in launch(url, '--rollback=3', NUM_TRAIN_STEPS=4).out
  launch(f'{url}/rolled_back/1', '--mode=eval', '--json=kept.json')
  kept = json.loads(pathlib.Path('kept.json').read_text())
  assert kept == harness.evaluation_in(metrics(baseline)[5])
  assert harness.saved_steps(download(bucket, url)) == [3, 4]


def test_data_outputs_and_models_go_to_the_url(bucket, url, baseline):
  bucket.faults = trouble()
  bucket.write(f'{url}/train.jsonl', pathlib.Path('train.jsonl').read_bytes())
  exportable, data = f'--exp={harness.HERE}/tiny.py:Exportable', f'{url}/train.jsonl'
  launch('job', '--mode=tokenize', f'--output={url}/tokens', TRAIN_DATA=data)
  for job, source in ('files', data), ('tokens', f'{url}/tokens'):
    launch(job, TRAIN_DATA=source)
    assert metrics(job) == metrics(baseline)

  harness.write_examples('prompts.jsonl', [{'input_ids': [5, 6, 7]}])
  launch('job', exportable, '--mode=score', '--input=prompts.jsonl', f'--output={url}/ours.npz')
  launch('job', exportable, '--mode=export', f'--output={url}/model')
  imported = ('--exp=HuggingFace', f'--fdl.HF_MODEL={url}/model', '--fdl.TOKENIZER=None')
  launch('job', *imported, '--mode=score', '--input=prompts.jsonl', '--output=theirs.npz')
  ours = np.load(io.BytesIO(bucket.read(f'{url}/ours.npz')))['logprobs']
  np.testing.assert_allclose(np.load('theirs.npz')['logprobs'], ours, rtol=1e-5)
  output = f'--output={url}/rollouts.jsonl'
  launch('job', '--mode=decode', '--input=prompts.jsonl', output, MAX_DECODE_STEPS=2)
  assert json.loads(bucket.read(f'{url}/rollouts.jsonl'))['input_ids'][:3] == [5, 6, 7]
  assert not pathlib.Path('gs:').exists()


@pytest.mark.slow
def test_of_two_runs_that_start_at_once_exactly_one_goes_on(bucket, url, start, monkeypatch):
  monkeypatch.setenv('PAXML_MOE_LEASE_SECONDS', '20')
  runs = [start(arguments(url, NUM_TRAIN_STEPS=ENDLESS)) for _ in range(2)]
  while all(run.poll() is None for run in runs):
    harness.time.sleep(0.1)
  loser, winner = sorted(runs, key=lambda run: run.poll() is None)
  assert loser.ended().status == 2
  assert 'is in use by another launcher' in loser.ended().err
  winner.wait_for(lambda: bucket.read(f'{url}/checkpoints/checkpoint_00000006/commit_success.txt'))
  winner.terminate()
  assert 'Stopped on request' in winner.ended().err
  assert bucket.names(f'{url}/.lease') == []


@pytest.mark.slow
def test_a_branch_goes_into_a_bucket_and_out_of_it(bucket, url, baseline):
  launch(url, f'--branch_from={baseline}/checkpoints/checkpoint_00000003')
  launch('branch', f'--branch_from={url}/checkpoints/checkpoint_00000006')
  assert metrics(download(bucket, url)) == metrics('branch') == metrics(baseline)
