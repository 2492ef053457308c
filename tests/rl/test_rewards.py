import asyncio
import json
import pathlib
import types

import numpy as np
import pytest

from paxml_moe.base_task import Rollouts
from paxml_moe.errors import RunError, UserError
from paxml_moe.rl.rewards import Rewards, TrainerState, advantages_of
from tests.data import chats
from tests.jobs import harness
from tests.rl import players


def score(reward, conventions=3, **settings):
  prompts = [prompt for _, prompt in chats.prompts([{'prompt': 'Hi', 'Answer': 4}] * 2)]
  rewards = Rewards(Rollouts(reward, **settings), conventions)
  rewards.check(prompts)
  episodes = [types.SimpleNamespace(prompt=p, completion='', completion_ids=[]) for p in prompts]
  return rewards(episodes, TrainerState(5, 9))


def test_a_group_with_one_reward_or_none_has_no_advantages():
  rewards = np.array([[np.nan] * 3, [np.nan, 2, np.nan], [1, np.nan, 3]])
  assert advantages_of(rewards, False).tolist() == [[0] * 3, [0] * 3, [-1, 0, 1]]
  assert advantages_of(rewards, True)[2] == pytest.approx(np.array([-1, 0, 1]) / (2**0.5 + 1e-4))


def test_keywords_are_trls_and_in_a_job_of_an_earlier_release_only_lists():
  def reward(log_metric, log_extra, **given):
    assert all(value[:2] for value in given.values())
    log_metric('size', 3)
    log_extra('note', 'xy')
    return [given['Answer'][0] + given['answer'][0], given['trainer_state'].global_step]

  assert score(reward) == ({'reward': [8, 5], 'rewards/size': [3, 3]}, {'note': ['x', 'y']})
  assert score(lambda **given: [max(map(len, given.values()))] * 2, 2).columns['reward'] == [2, 2]


def test_a_logged_name_cannot_replace_another():
  def first(log_extra):
    return log_extra('reward', 'ab') or [0, 0]

  def second(log_metric):
    return log_metric('second', 1) or [0, 0]

  for rewards, name in ([first], 'reward'), ([second, second], 'second'):
    with pytest.raises(UserError, match=f"'{name}', and that name is taken"):
      score(rewards)


def test_async_rewards_run_concurrently():
  both = asyncio.Barrier(2)

  async def meets():
    await asyncio.wait_for(both.wait(), 60)
    return [1, 2]

  columns = score([meets, meets], reward_weights=[1, -3]).columns
  assert columns == {'reward': [-2, -4], 'rewards/meets': [1, 2], 'rewards/meets_2': [1, 2]}


def test_an_async_reward_that_fails_shows_its_traceback():
  async def breaks():
    return 1 / 0

  with pytest.raises(RunError, match='(?s)in breaks.*ZeroDivisionError'):
    score(breaks)


@pytest.mark.parametrize('result', [None, [1], [1, np.nan], [1, np.inf], ['a', 1]])
def test_a_result_that_is_no_reward_for_each_completion_is_refused(result):
  with pytest.raises(UserError, match='must give 2 finite numbers or None'):
    score(lambda: result)


def test_weights_must_match_the_rewards():
  with pytest.raises(UserError, match='REWARD_WEIGHTS needs a number for each of: judge'):
    score(players.judge, reward_weights=[1, 2])


@pytest.mark.slow
def test_a_job_of_an_earlier_release_still_gives_its_reward_the_unparsed_text():
  players.write_files()
  harness.write_examples('prompts.jsonl', [{'prompt': [chats.user('a')], 'Answer': 1}])
  knobs = players.KNOBS | {'TOOLS': None, 'NUM_TRAIN_STEPS': 1}
  for conventions in 2, 3:
    harness.launch(f'job{conventions}', **knobs, **{'task.train.conventions': conventions})
    replies = [
      chat[0] for chat in json.loads(pathlib.Path('seen_0.json').read_text())['completions']
    ]
    is_parsed = any('tool_calls' in reply or '\n' in reply['content'] for reply in replies)
    assert is_parsed == (conventions == 3)
