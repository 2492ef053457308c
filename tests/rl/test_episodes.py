"""Runs whose rollouts call tools over several turns."""

import contextlib
import json
import pathlib
import shutil
from unittest import mock

import numpy as np
import pytest

from paxml_moe.inference.sampling import Sampler
from tests.jobs import harness
from tests.rl import players
from tests.rl.players import AB, ASSISTANT, END, KNOBS, TOOL, A, B

RESULT = [TOOL, AB, END, ASSISTANT]


@pytest.fixture(scope='module')
def run(tmp_path_factory):
  """A folder with a job of 4 steps, and the requests and finished samples of each turn."""
  turns, stream = [], Sampler.stream

  def spy(sampler, weights, requests):
    samples = dict.fromkeys(stream(sampler, weights, requests))
    turns.append((requests, list(samples)))
    return iter(samples)

  folder = tmp_path_factory.mktemp('run')
  with contextlib.chdir(folder), mock.patch.object(Sampler, 'stream', spy):
    players.write_files()
    harness.launch('job', NUM_TRAIN_STEPS=4, **KNOBS)
  return folder, turns


def seen(folder, step):
  return json.loads((folder / f'seen_{step - 1}.json').read_text())


def completions(job):
  return list(map(json.loads, pathlib.Path(job, 'sampled_completions.jsonl').open()))


def test_a_later_turn_continues_the_sampled_ids_with_their_routes_and_stream(run):
  latest, continued = {}, []
  for requests, samples in run[1]:
    for sample in samples:
      request = requests[sample.index]
      earlier, count = latest.get(stream := request.streams[sample.copy], (None, 0))
      if earlier:
        assert request.ids.tolist() == earlier.ids.tolist() + RESULT
        np.testing.assert_array_equal(request.routes, earlier.routes)
        continued.append(earlier.ids.tolist())
      assert request.resumed_at == count
      latest[stream] = sample.tokens, count + len(sample.new_ids)
  assert len(latest) == 4 * 64 and any(ids.count(END) > 2 for ids in continued)
  assert any((A, B) in zip(ids, ids[1:], strict=False) for ids in continued)


def test_the_loss_is_on_the_sampled_tokens_of_whole_completions_with_trls_advantages(run):
  folder, turns = run
  row, given = harness.metrics(folder / 'job')[0], seen(folder, 1)
  sampled = np.zeros(64)
  for requests, samples in turns:
    for sample in samples:
      if (stream := requests[sample.index].streams[sample.copy]) < 64:
        sampled[stream] += len(sample.new_ids)
  chats, ids = given['completions'], given['ids']
  has_failed = np.array([chat[-1]['role'] == 'tool' for chat in chats])
  is_cut = [
    one[-1] != END or 'tool_calls' in chat[-1] for one, chat in zip(ids, chats, strict=True)
  ]
  assert 0 < row['truncated_share'] == np.mean(is_cut) and max(map(len, ids)) == 30
  assert 0 < row['tool_failure_share'] == has_failed.mean() < row['tool_calls']
  assert row['completion_tokens'] == sampled.mean() < np.mean(list(map(len, ids)))
  assert row['total_weights'] == (weights := sampled * ~np.array(is_cut)).sum()
  assert row['logprob_gap'] < 1e-5 and row['replay_mismatch'] == 0

  first = np.where(np.arange(64) % 4 == 3, np.nan, [one[0] % 3 for one in ids])
  second = np.where(np.arange(64) % 8 == 3, np.nan, list(map(len, chats)))
  groups = (np.nan_to_num(first) + 0.5 * second).reshape(2, 32)
  centered = groups - np.nanmean(groups, 1, keepdims=True)
  advantages = np.nan_to_num(centered / (np.nanstd(groups, 1, ddof=1, keepdims=True) + 1e-4))
  assert row['loss'] == pytest.approx(-np.average(advantages.ravel(), weights=weights), abs=1e-5)
  names = ('reward', 'rewards/recorded', 'rewards/judge', 'unscored_share')
  expected = [*map(np.nanmean, (groups, first, second)), 1 / 8]
  assert [row[name] for name in names] == pytest.approx(expected)
  assert set(given['answers']) < {'A', 'B', 'BA'}
  saved = completions(folder / 'job')[0]['samples']
  assert [one['reward'] for one in saved] == [*groups[0, :3], None]


def test_a_resumed_run_repeats_its_losses_and_its_saved_completions(run):
  shutil.copytree(run[0], '.', dirs_exist_ok=True)
  shutil.rmtree(harness.checkpoint('job', 4))
  assert 'Resuming after step 3' in harness.launch('job', NUM_TRAIN_STEPS=4, **KNOBS).out
  assert harness.metrics('job') == harness.metrics(run[0] / 'job')
  assert completions('job') == completions(run[0] / 'job')
  assert [row['step'] for row in completions('job')] == [1, 4]


def test_the_report_shows_completions_escaped(run):
  harness.main.run(['--mode=report', str(run[0] / 'job'), '--output=page.html'])
  page = pathlib.Path('page.html').read_text()
  assert '&lt;img src=x&gt;' in page and players.HOSTILE not in page
  assert 'rewards/judge' in page and 'Training reward' in page


@pytest.mark.slow
def test_a_rollback_drops_the_later_completions(run):
  shutil.copytree(run[0], '.', dirs_exist_ok=True)
  harness.launch('job', '--rollback=3', NUM_TRAIN_STEPS=5, **KNOBS)
  assert [row['step'] for row in completions('job')] == [1, 5]
  assert completions('job/rolled_back/1') == completions(run[0] / 'job')


@pytest.mark.slow
def test_of_two_processes_only_the_first_calls_tools_and_rewards(run, start_two):
  players.write_files()
  for process in start_two('job', NUM_TRAIN_STEPS=2, **KNOBS):
    assert (ended := process.ended()).status == 0, ended.err
  assert seen(pathlib.Path(), 1) == seen(run[0], 1)
  harness.assert_same_training(harness.metrics('job'), harness.metrics(run[0] / 'job')[:2])
