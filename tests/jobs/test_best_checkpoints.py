"""The best checkpoints stay, a run can stop early, and checkpoints are evaluated and averaged."""

import json
import math
import pathlib
import random

import numpy as np
import pytest

from paxml_moe.jobs.ranking import Ranking
from paxml_moe.training.loop import evaluation
from tests.jobs.harness import (
  arrays,
  checkpoint,
  evaluation_in,
  launch,
  metrics,
  saved_steps,
)

LOSSES = [5, 4, 2, 3, 1.5, 6, 7, 8, 9]
EVERY_STEP = {'EVAL_INTERVAL_STEPS': 1, 'SAVE_MAX_TO_KEEP': 2}


@pytest.fixture
def planted(monkeypatch):
  """Makes the evaluations give LOSSES, in turn."""
  losses = iter(map(float, LOSSES))
  monkeypatch.setattr(evaluation.Evaluator, '__call__', lambda *_: {'eval_loss': next(losses)})


def result():
  return json.loads(pathlib.Path('result.json').read_text())


def test_the_best_checkpoint_stays_by_default(planted):
  ended = launch('job', '--json=result.json', **EVERY_STEP)
  assert saved_steps('job') == [5, 6, 9]
  assert result()['best_step'] == 5 and str(checkpoint('job', 5)) in ended.out


@pytest.mark.slow
@pytest.mark.parametrize(('count', 'steps'), [(0, [6, 9]), (3, [3, 4, 5, 6, 9])])
def test_the_best_stay_across_a_resume(planted, count, steps):
  launch('job', **EVERY_STEP, KEEP_BEST=count, NUM_TRAIN_STEPS=6)
  launch('job', **EVERY_STEP, KEEP_BEST=0)  # A lower limit deletes nothing that was kept.
  assert saved_steps('job') == steps


@pytest.mark.slow
def test_other_held_out_data_starts_a_new_ranking(planted):
  launch('job', **EVERY_STEP, NUM_TRAIN_STEPS=6)
  launch('job', '--json=result.json', **EVERY_STEP, EVAL_DATA='train.jsonl')
  assert saved_steps('job') == [5, 6, 7, 9] and result()['best_step'] == 7


@pytest.mark.slow
def test_early_stopping_ends_a_run_for_good(planted):
  for _ in range(2):
    assert 'ended the run at step 7' in launch('job', **EVERY_STEP, EARLY_STOPPING=2).out
    assert len(metrics('job')) == 7 and saved_steps('job') == [5, 6, 7]
  launch('job', **EVERY_STEP, EARLY_STOPPING=3)
  assert len(metrics('job')) == 8
  assert 'needs evaluations' in launch('new', EVAL_DATA=None, EARLY_STOPPING=2, status=2).err


def test_the_ranking_follows_its_definition():
  draw = random.Random(0)
  for _ in range(200):
    losses = [draw.choice([None, math.nan, 1.0, 2.0, 3.0]) for _ in range(draw.randrange(1, 7))]
    rows = [{'step': step, 'eval_loss': loss} for step, loss in enumerate(losses, 1)]
    best, lowest = [], math.inf
    for step, loss in enumerate(losses, 1):
      if loss is not None and loss < lowest:
        best, lowest = [step], loss
    assert Ranking(rows).best(1) == best
    assert Ranking(rows).has_stalled(2) == (len(losses) - sum(best) >= 2)
  rewards = [{'step': 1, 'eval_reward': 0.2}, {'step': 2, 'eval_reward': 0.7}, {'step': 3}]
  assert Ranking(rewards).best(3) == [2, 1]


@pytest.mark.slow
def test_every_checkpoint_is_evaluated(baseline):
  launch(baseline, '--mode=eval', '--every_checkpoint', '--json=result.json')
  assert result() == [evaluation_in(row) for row in metrics(baseline)[2::3]]


@pytest.mark.slow
@pytest.mark.parametrize('flags', [[], ['--cpu_devices=2', '--fdl.ICI_MESH_SHAPE={pipeline: 2}']])
def test_a_list_of_checkpoints_is_averaged(baseline, flags):
  steps, frozen = (3, 6, 9), {'LEARNING_RATE': 0, 'NUM_TRAIN_STEPS': 1}
  paths = f'[{",".join(str(checkpoint(baseline, step)) for step in steps)}]'
  launch('first', *flags, INIT_FROM=paths, **frozen)
  launch('mean', INIT_FROM='first', **frozen)
  each = [arrays(baseline, step) for step in steps]
  for name, found in arrays('mean', 1).items():
    if 'bias' not in name:  # The router's bias moves without a gradient.
      np.testing.assert_allclose(found, np.mean([one[name] for one in each], 0), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize('held', ['bfloat16', 'int8'])
def test_adapters_train_and_resume_on_an_average(baseline, held):
  paths = f'[{checkpoint(baseline, 6)},{checkpoint(baseline, 9)}]'
  knobs = {'INIT_FROM': paths, 'LORA_RANK': 2, 'FROZEN_DTYPE': held}
  launch('plain', INIT_FROM=paths, NUM_TRAIN_STEPS=1)
  for steps in 1, 2:
    launch('lora', **knobs, NUM_TRAIN_STEPS=steps)
  assert metrics('lora')[0]['loss'] == pytest.approx(metrics('plain')[0]['loss'], rel=2e-3)


@pytest.mark.slow
def test_a_budget_in_tokens_holds_across_a_change_of_batch():
  launch('job', NUM_TOKENS=300)
  assert [row['tokens_seen'] for row in metrics('job')] == [128, 256, 384]
  launch('job', '--new_phase', NUM_TOKENS=500, GLOBAL_BATCH_SIZE=4)
  assert [row['tokens_seen'] for row in metrics('job')[3:]] == [448, 512]
  assert 'both set' in launch('other', NUM_TOKENS=300, NUM_TRAIN_STEPS=2, status=2).err
  assert 'both set' in launch('other', NUM_TOKENS=300, NUM_EPOCHS=2, status=2).err
