"""Runs that sample, score and learn."""

import dataclasses
import json
import pathlib
import signal
from unittest import mock

import jax
import numpy as np
import pytest

from paxml_moe.data.batch import ModelLimits
from paxml_moe.data.examples import read_examples
from paxml_moe.data.prompts import PromptInput
from paxml_moe.errors import UserError
from paxml_moe.experiments.policy_gradient import PolicyGradientTraining
from paxml_moe.inference.decode_loop import Decoder
from paxml_moe.inference.sampling import Sampler
from paxml_moe.policy import Policy
from tests import tiny
from tests.data import chats
from tests.experiments import harness
from tests.jobs import harness as jobs
from tests.jobs.harness import launch, metrics, write_examples

REWARD = f'{pathlib.Path(__file__).parents[2]}/examples/rewards.py:starts_with_answer'
BASE_RUN = {'TRAIN_DATA': 'synthetic', 'EVAL_DATA': None, 'NUM_TRAIN_STEPS': 1}
_RECORDING = """
import json

def reward(prompts, completion_ids, letter):
  rewards = [float(ids[0] % 3) for ids in completion_ids]
  with open(__file__ + 'l', 'a') as file:
    print(json.dumps([prompts, letter, completion_ids, rewards]), file=file)
  return rewards

def breaks(prompts):
  return [1 / (len(open(__file__ + 'l').readlines()) - 1)] * len(prompts)
"""
_FAILING = """
import pathlib, sys

def reward(completion_ids):
  countdown = pathlib.Path(__file__).with_name('countdown')
  countdown.write_text(str(left := int(countdown.read_text()) - 1))
  if left == 0:
    sys.exit()
  return [float(ids[0] % 3) for ids in completion_ids]
"""
_SPARSE = """
import itertools
calls = itertools.count(1)

def reward(prompts):
  has_signal = next(calls) % 5 == 0
  return [float(has_signal and index % 4 == 0) for index in range(len(prompts))]
"""


@pytest.fixture
def knobs(tmp_path):
  records = [{'prompt': f'Say {letter}:', 'letter': letter, 'answer': 1} for letter in 'abcde']
  write_examples(data := tmp_path / 'prompts.jsonl', records)
  sizes = {'GROUP_SIZE': 4, 'MAX_DECODE_STEPS': 6, 'TEMPERATURE': 0.7}
  return {'OBJECTIVE': 'grpo', 'REWARD': REWARD, 'TRAIN_DATA': data, 'EVAL_DATA': data, **sizes}


@pytest.mark.parametrize(
  ('family', 'mesh', 'mode'),
  [
    ('qwen3_next', {'expert': 2, 'tensor': 2}, 'explicit'),
    pytest.param('deepseek_v4', {}, 'explicit', marks=pytest.mark.slow),
    pytest.param('deepseek_v32', {'data': 2, 'fsdp': 2}, 'auto', marks=pytest.mark.slow),
  ],
)
def test_a_group_gives_what_repeated_prompts_give(family, mesh, mode):
  settings = {'MAX_DECODE_STEPS': 12, 'STOP_TOKENS': list(range(16)), 'TEMPERATURE': 0.8}
  devices = int(np.prod([1, *mesh.values()]))
  run = harness.imported(
    harness.FIXTURES / family, devices=devices, ICI_MESH_SHAPE=mesh, SHARD_MODE=mode, **settings
  )
  prompts = [harness.INPUT_IDS[0, :length] for length in (9, 2, 5)]
  grouped = Sampler(run.program, copies=4)(run.weights, prompts, first_index=2)
  repeated = Sampler(run.program)(run.weights, [p for p in prompts for _ in range(4)], 8)
  assert len({int(one.loss_mask.sum()) for one in grouped}) > 3  # Rows leave at several times.
  jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), grouped, repeated)


def test_a_run_hands_over_each_record_resumes_exactly_and_compiles_once(knobs, tmp_path):
  (tmp_path / 'mine.py').write_text(_RECORDING)
  knobs |= {'REWARD': f'{tmp_path}/mine.py:reward', 'ROLLOUT_STEPS': 2, 'NUM_TRAIN_STEPS': 6}
  with mock.patch.object(Decoder, 'prefill', autospec=True, side_effect=Decoder.prefill) as traced:
    launch(job := tmp_path / 'job', **knobs)
  assert traced.call_count == 1
  whole, calls = metrics(job), list(map(json.loads, (tmp_path / 'mine.pyl').open()))
  prompts, letters, ids, rewards = calls[0]
  assert [text[4] for text in prompts] == letters == [letters[0]] * 4 + [letters[4]] * 4
  assert (whole[0]['reward'], whole[0]['total_weights']) == (np.mean(rewards), sum(map(len, ids)))
  assert whole[0]['replay_mismatch'] == 0 and whole[0]['logprob_gap'] < 1e-5
  assert whole[3]['logprob_gap'] > 1e-4 > whole[4]['logprob_gap']  # Step 4 has step 3's weights.
  groups = np.reshape(rewards, (2, 4))
  advantages = (groups - groups.mean(1)[:, None]) / (groups.std(1, ddof=1)[:, None] + 1e-4)
  expected = -np.average(advantages.ravel(), weights=list(map(len, ids)))
  assert whole[0]['loss'] == pytest.approx(expected, abs=1e-5) and 'eval_reward' in whole[2]

  assert jobs.saved_steps(job) == [3, 6]  # Step 3 is in the middle of a cycle.
  jobs.checkpoint(job, 6).rename(tmp_path / 'gone')
  launch(job, **knobs)
  assert metrics(job) == whole


@pytest.mark.parametrize(
  ('changes', 'flags'),
  [
    ({}, []),
    pytest.param({'LORA_RANK': 2, 'KL_WEIGHT': 0.1}, [], marks=pytest.mark.slow),
    pytest.param({'KL_WEIGHT': 0.1}, ['--cpu_devices=2'], marks=pytest.mark.slow),
  ],
)
@pytest.mark.slow
def test_a_reward_that_exits_loses_no_step_and_no_evaluation(changes, flags, knobs, tmp_path):
  (tmp_path / 'mine.py').write_text(_FAILING)
  knobs |= {'REWARD': f'{tmp_path}/mine.py:reward', 'ROLLOUT_STEPS': 3, 'NUM_TRAIN_STEPS': 3}
  knobs |= {'EVAL_INTERVAL_STEPS': 2, 'NUM_LAYERS': 1, **changes}
  if 'LORA_RANK' in knobs:
    launch(knobs.setdefault('INIT_FROM', tmp_path / 'base'), **BASE_RUN, NUM_LAYERS=1)

  def run(name, failing_call, status):
    (tmp_path / 'countdown').write_text(str(failing_call))
    return launch(tmp_path / name, *flags, status=status, **knobs)

  # A step calls the reward once, and an evaluation three times. These calls are in step 2, in its
  # evaluation, and in the last evaluation.
  for failing_call, saved in (2, 1), (2, 2), (5, 3):
    error = run('job', failing_call, status=1).err
    assert 'SystemExit' in error and jobs.saved_steps(tmp_path / 'job')[-1] == saved
  for name in 'job', 'unbroken':
    assert 'step 3: eval_reward' in run(name, 0, status=0).out
  assert metrics(tmp_path / 'job') == metrics(tmp_path / 'unbroken')
  assert 'eval_reward' not in run('job', 1, status=0).out


@pytest.mark.slow
def test_a_sigterm_or_a_last_step_in_the_middle_of_a_cycle_changes_no_loss(knobs, tmp_path):
  stops = _FAILING.replace('sys.exit()', 'import signal; signal.raise_signal(signal.SIGTERM)')
  (tmp_path / 'mine.py').write_text(stops)
  (tmp_path / 'countdown').write_text('2')
  knobs |= {'REWARD': f'{tmp_path}/mine.py:reward', 'ROLLOUT_STEPS': 4, 'EVAL_DATA': None}
  launch(job := tmp_path / 'job', status=1, NUM_TRAIN_STEPS=3, **knobs)
  assert jobs.saved_steps(job) == [2]
  for folder, steps in (job, 3), (job, 5), (tmp_path / 'unbroken', 5):
    launch(folder, NUM_TRAIN_STEPS=steps, **knobs)
  assert metrics(job) == metrics(tmp_path / 'unbroken')


@pytest.mark.parametrize(
  ('conventions', 'skips'), [(3, False), pytest.param(2, True, marks=pytest.mark.slow)]
)
def test_the_steps_with_a_sparse_rewards_signal_are_no_spikes(conventions, skips, knobs, tmp_path):
  (tmp_path / 'mine.py').write_text(_SPARSE)
  knobs |= {'REWARD': f'{tmp_path}/mine.py:reward', 'EVAL_DATA': None, 'NUM_LAYERS': 1}
  knobs |= {'task.train.learner.spike_guard.window': 8, 'task.train.conventions': conventions}
  launch(tmp_path / 'job', SKIP_SPIKES=True, NUM_TRAIN_STEPS=10, SAVE_INTERVAL_STEPS=10, **knobs)
  rows = metrics(tmp_path / 'job')
  assert [row['step'] for row in rows if row['uniform_groups'] < 1] == [5, 10]
  assert bool(rows[-1]['skipped_spikes']) == skips


def test_prompts_without_a_reward_are_refused_with_a_pointer_to_it(knobs, tmp_path):
  ended = launch(tmp_path / 'job', status=2, OBJECTIVE='grpo', TRAIN_DATA=knobs['TRAIN_DATA'])
  assert 'To sample from prompts, set REWARD' in ended.out


@pytest.mark.slow
def test_a_reward_that_fails_stops_the_run_with_its_own_traceback(knobs, tmp_path):
  (tmp_path / 'mine.py').write_text(_RECORDING)
  (tmp_path / 'mine.pyl').write_text('\n')
  error = launch(tmp_path / 'job', status=1, **knobs | {'REWARD': f'{tmp_path}/mine.py:breaks'}).err
  assert 'mine.py", line 11, in breaks' in error and 'ZeroDivisionError' in error


@pytest.mark.slow
def test_a_killed_run_goes_on_as_an_unbroken_one(knobs, tmp_path):
  (tmp_path / 'mine.py').write_text(_RECORDING)
  knobs |= {'OBJECTIVE': 'gspo', 'KL_WEIGHT': 0.1, 'LORA_RANK': 2}
  launch(knobs.setdefault('INIT_FROM', tmp_path / 'base'), **BASE_RUN)
  knobs |= {'REWARD': f'{tmp_path}/mine.py:reward'}
  arguments = jobs.arguments(job := tmp_path / 'job', NUM_TRAIN_STEPS=jobs.ENDLESS, **knobs)
  process = jobs.Process(tmp_path / 'log', arguments)
  try:
    process.wait_for(lambda: jobs.saved_steps(job))
  finally:
    process.send_signal(signal.SIGKILL)
    process.wait()
  steps = jobs.steps_logged(job) + 4
  for folder in (job, tmp_path / 'unbroken'):
    launch(folder, NUM_TRAIN_STEPS=steps, **knobs)
  assert metrics(job) == metrics(tmp_path / 'unbroken')


@pytest.mark.parametrize(
  ('changes', 'message'),
  [
    ({'GROUP_SIZE': 3}, 'must divide the batch of 8 rows'),
    ({'MAX_DECODE_STEPS': 14}, '5 of 5 prompts leave no room.*MAX_SEQ_LEN to 19'),
    ({'RENAME_FIELDS': {'answer': 'other'}}, 'needs answer, and can be given only.*other'),
    ({'TRAIN_DATA': 'synthetic'}, 'must be files of prompts'),
    ({'TEMPERATURE': 0}, 'TEMPERATURE above 0'),
    ({'REFERENCE': 'base'}, 'REFERENCE has no effect'),
  ],
)
def test_a_mistake_shows_before_anything_is_sampled(changes, message, knobs, tmp_path):
  with pytest.raises(UserError, match=message):
    raise UserError(launch(tmp_path / 'job', status=2, **knobs | changes).err)


def test_prompts_may_be_chats_and_each_epoch_has_them_all(tmp_path):
  records = [{'prompt': [{'role': 'user', 'content': str(n)}], 'answer': n} for n in range(6)]
  write_examples(tmp_path / 'chats.jsonl', records)
  tokenizer = chats.write_tokenizer(folder=tmp_path / 'tokenizer')
  data = PromptInput(
    data=f'{tmp_path}/chats.jsonl', tokenizer=tokenizer, batch_size=6, seq_len=99, group_size=2
  )
  batches = list(dataclasses.replace(data, num_epochs=2).open(ModelLimits(300)))
  first, second = np.reshape([[one.fields['answer'] for one in batch] for batch in batches], (2, 6))
  assert sorted(first) == sorted(second) == list(range(6)) and list(first) != list(second)
  prompt = batches[0][0]
  assert len(list(read_examples(data.data, ModelLimits(300), data.load_tokenizer()))) == 6
  assert prompt.given == records[first[0]]['prompt']
  assert data.load_tokenizer().spell(prompt.example.input_ids).endswith('<|assistant|>')


class Learning(PolicyGradientTraining, tiny.Tiny):
  BALANCE_LOSS_WEIGHT = ROUTER_Z_LOSS_WEIGHT = 0.0
  GLOBAL_BATCH_SIZE = 512
  ICI_MESH_SHAPE = {'data': -1}
  MAX_SEQ_LEN = MAX_DECODE_STEPS = 1
  TOKENIZER = None
  TEMPERATURE = 0.3
  LEARNING_RATE = 0.0


@pytest.mark.slow
def test_equal_advantages_give_only_noise_at_any_temperature():
  policy = Policy(Learning)
  rollouts = [one._replace(advantages=np.ones(2)) for one in policy.sample([[5]] * 512)]
  for sampled, scored in zip(rollouts[:9], policy.score(rollouts[:9]), strict=True):
    np.testing.assert_allclose(sampled.logprobs, scored.logprobs, atol=1e-5)
    np.testing.assert_allclose(sampled.tempered_logprobs[1], scored.tempered_logprobs[1], atol=1e-5)
  step_metrics = policy.update(rollouts)
  plain = [one._replace(sampling_temperature=None, tempered_logprobs=None) for one in rollouts]
  # The logits' gradient is 1 / 0.3 times as large, so the noise is too.
  assert step_metrics['logprob_gap'] < 1e-5
  assert 0.3 * step_metrics['grad_norm'] < policy.update(plain)['grad_norm'] / 4
