import json
import pathlib

import pytest

from tests.jobs.harness import ENDLESS, arguments, launch, metrics, saved_steps, steps_logged


@pytest.mark.slow
def test_a_grid_goes_past_a_failed_point_and_ranks_the_rest(baseline):
  grid = ['--grid.LEARNING_RATE=[0, 2e-3]', '--grid.task.train.accumulation_steps=1,3']
  ended = launch('grid', *grid, '--json=ranks.json', status=1)
  best, worse, *failed = json.loads(pathlib.Path('ranks.json').read_text())
  assert best['point'] == {'LEARNING_RATE': 0.002, 'task.train.accumulation_steps': 1}
  assert metrics(best['job_log_dir']) == metrics(baseline)
  assert best['eval_loss'] == metrics(baseline)[-1]['eval_loss'] < worse['eval_loss']
  assert ['does not divide' in row['error'] for row in failed] == [True, True]
  assert '2 of 4 points failed' in ended.err and f'{best["eval_loss"]:.4f}' in ended.out


@pytest.mark.slow
def test_a_stopped_grid_saves_and_resumes(start):
  first = pathlib.Path('grid/SEED=1')
  process = start(arguments('grid', '--grid.SEED=1,2', NUM_TRAIN_STEPS=ENDLESS))
  process.wait_for(lambda: steps_logged(first) >= 2)
  process.terminate()
  assert 'The grid was stopped' in process.ended().err
  assert saved_steps(first)[-1] == (step := steps_logged(first))
  assert not pathlib.Path('grid/SEED=2').exists()

  ended = start(arguments('grid', '--grid.SEED=1,2', NUM_TRAIN_STEPS=step + 2)).ended()
  assert ended.status == 0 and f'Resuming after step {step}' in ended.out
  assert steps_logged(first) == steps_logged('grid/SEED=2') == step + 2


@pytest.mark.parametrize(
  ('flags', 'message'),
  [
    (['--grid.LEARNING_RAT=1,2'], 'Did you mean LEARNING_RATE'),
    (['--grid.SEED=1,two'], 'SEED takes int'),
    (['--grid.SEED=1,1'], 'each value once'),
    (['--grid.SEED='], 'needs values'),
    (['--grid.SEED=1,2', '--fdl.SEED=3'], 'Choose one'),
    (['--grid.PERCORE_BATCH_SIZE=1,2'], 'has no effect'),
    (['--grid.SEED=1,2', '--mode=describe'], 'is for --mode=grid'),
    (['--mode=grid'], 'needs --grid.KNOB'),
  ],
)
def test_a_mistake_in_a_grid_is_found_before_any_point_trains(flags, message):
  assert message in launch('grid', *flags, status=2).err
  assert not pathlib.Path('grid').exists()
