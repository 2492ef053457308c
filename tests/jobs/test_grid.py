import json
import os
import pathlib
import statistics

import pytest

from paxml_moe.hardware import host
from paxml_moe.launcher import flags as flags_lib
from paxml_moe.launcher import grid_processes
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
    (['--grid.SEED,TOP_K=1:2,3'], 'takes 2 values at a time'),
    (['--grid.SEED,TOP_K=1:2,1:2'], 'each value once'),
    (['--grid.SEED,TOP_K=1:2', '--grid.SEED=3'], 'given once'),
    (['--grid.SEED,TOP_K=1:2', '--fdl.TOP_K=3'], 'Choose one'),
    (['--grid.SEED=1,2', '--fdl.SEED=3'], 'Choose one'),
    (['--grid.PERCORE_BATCH_SIZE=1,2'], 'has no effect'),
    (['--grid.SEED=1,2', '--mode=describe'], 'is for --mode=grid'),
    (['--mode=grid'], 'needs --grid.KNOB'),
  ],
)
def test_a_mistake_in_a_grid_is_found_before_any_point_trains(flags, message):
  assert message in launch('grid', *flags, status=2).err
  assert not pathlib.Path('grid').exists()


@pytest.fixture
def pretend(monkeypatch):
  """Replaces training by a function from a point's folder name to its loss or its error."""

  def install(result=lambda name, gpus: 1.0):
    def train(commands, gpus=()):
      calls.append((list(commands), list(gpus)))
      return {name: outcome(result(name, gpus)) for name in commands}

    def outcome(found):
      loss, error = (None, found) if isinstance(found, str) else (found, None)
      return {'step': 1, 'loss': loss, 'eval_loss': loss, 'error': error}

    calls = []
    monkeypatch.setattr(grid_processes, 'train', train)
    return calls

  return install


@pytest.fixture
def two_gpus(monkeypatch):
  monkeypatch.setattr(host, 'has_gpu', lambda: True)
  monkeypatch.setattr(host, 'has_cuda_plugin', lambda: True)
  monkeypatch.setattr(host, 'asked_platforms', list)
  monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '3,5')


def test_paired_knobs_vary_together():
  given = ["--grid.FFN_PATTERN,TRAIN_DATA=[moe]:a,[dense,moe]:'hf:b'", '--grid.X,Y={a:1}:2,{a:1}:3']
  points = flags_lib.parse(['--exp=Any', *given]).grid.points()
  assert [list(point.values()) for point in points] == [
    ['[moe]', 'a', '{a:1}', '2'],
    ['[moe]', 'a', '{a:1}', '3'],
    ['[dense,moe]', "'hf:b'", '{a:1}', '2'],
    ['[dense,moe]', "'hf:b'", '{a:1}', '3'],
  ]


def test_seeds_are_repeats_and_a_setting_that_failed_on_one_does_not_win(pretend):
  losses = {'0.1': [1.0, 4.0], '0.2': [2.2, 2.0], '0.3': [0.5, 'It diverged.']}
  pretend(lambda name, _: losses[name.split(',')[0].split('=')[1]][int(name[-1])])
  grid = ['--grid.LEARNING_RATE=0.1,0.2,0.3', '--grid.SEED=0,1']
  table = launch('grid', *grid, '--json=ranks.json', status=1).out.splitlines()
  rows = json.loads(pathlib.Path('ranks.json').read_text())
  assert [row['eval_loss'] for row in rows] == [2.0, 2.2, 1.0, 4.0, 0.5, None]
  assert (rows[2]['mean'], rows[2]['std'], rows[2]['repeats']) == (2.5, statistics.stdev([1, 4]), 2)
  assert [line.split()[:5] for line in table[2:5]] == [
    ['1', '0.2', '2.1000', '0.1414', '2'],
    ['2', '0.1', '2.5000', '2.1213', '2'],
    ['-', '0.3', '0.5000', '-', '1'],
  ]


def on_gpus(launch, *flags):
  """The `launch` of tests/conftest.py, which asks for no simulated devices."""
  exp = arguments('grid')[0].removeprefix('--exp=')
  return launch('--job_log_dir=grid', *flags, exp=exp)


@pytest.mark.parametrize(
  ('flags', 'side_by_side'),
  [
    (['--grid.VOCAB_SIZE=264,8000000'], ['VOCAB_SIZE=264']),
    (['--grid.GLOBAL_BATCH_SIZE=None,8'], ['GLOBAL_BATCH_SIZE=8']),
    (['--grid.TOPOLOGY=h100-1,h100-2'], ['TOPOLOGY=h100-1']),
    (['--grid.SEED=0,1', '--fdl.ICI_MESH_SHAPE={expert:2}'], []),
  ],
)
def test_a_run_gets_one_gpu_only_if_it_is_small_and_trains_the_same(
  launch, pretend, two_gpus, flags, side_by_side
):
  calls = pretend()
  assert on_gpus(launch, *flags)[0] == 0
  (first, gpus), (rest, all_gpus) = calls
  assert (first, gpus, len(first + rest), all_gpus) == (side_by_side, ['3', '5'], 2, [])


def test_a_run_that_overflows_one_gpu_gets_them_all(launch, pretend, two_gpus):
  calls = pretend(lambda name, gpus: 'The run is out of memory.' if gpus and '1' in name else 1.0)
  assert on_gpus(launch, '--grid.SEED=0,1')[0] == 0
  assert calls == [(['SEED=0', 'SEED=1'], ['3', '5']), (['SEED=1'], [])]


_MEETING = """
import os, pathlib, time
from tests.jobs import tiny

class Meeting(tiny.Tiny):
  def task(self):
    if ',' not in (gpu := os.environ['CUDA_VISIBLE_DEVICES']):
      pathlib.Path(f'seed {self.SEED} on {gpu}').touch()
      deadline = time.monotonic() + 300
      while len(list(pathlib.Path().glob('seed *'))) < 2:  # Neither ends until both have begun.
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return super().task()
"""


@pytest.mark.slow
def test_small_runs_train_at_once_on_a_gpu_each_and_share_a_compiled_step(
  launch, two_gpus, baseline, monkeypatch, tmp_path
):
  monkeypatch.setenv('PAXML_MOE_CACHE', str(tmp_path / 'cache'))
  pathlib.Path('meeting.py').write_text(_MEETING)
  grid = '--grid.SEED,LEARNING_RATE=0:2e-3,1:1e-3,2:5e-4'
  status, rows, printed = launch('--job_log_dir=grid', grid, exp='meeting.py:Meeting')
  assert status == 0, printed
  *first, last = sorted(path.name for path in pathlib.Path().glob('seed *'))
  assert first == ['seed 0 on 3', 'seed 1 on 5'] and last.startswith('seed 2')
  assert metrics('grid/LEARNING_RATE=0.002,SEED=0') == metrics(baseline)
  assert len({row['loss'] for row in rows}) == 3 and os.environ['CUDA_VISIBLE_DEVICES'] == '3,5'
  assert len(list(tmp_path.glob('cache/compiled/jit_train_step-*'))) == 1
