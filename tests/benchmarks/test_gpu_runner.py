"""The benchmark's orchestration, with stages that are a few lines of Python."""

import fcntl
import json
import os
import signal
import sys
import time

import pytest

from benchmarks.gpu.runner import Runner, Stage
from benchmarks.gpu.stages import (
  summarize_cases,
  summarize_checks,
  summarize_step,
  summarize_training,
)

PRELUDE = """
import fcntl, json, os, pathlib, signal, subprocess, sys, time
def write(value): pathlib.Path(sys.argv[-1].removeprefix('--json=')).write_text(json.dumps(value))
"""


def stage(name, code='write(1)', limit=60, summarize=str):
  return Stage(name, [sys.executable, '-c', PRELUDE + code], limit, summarize)


@pytest.fixture
def run(tmp_path):
  """Gives the stages as the results file has them."""

  def run(*stages, chosen=None, seconds=600):
    (scratch := tmp_path / 'scratch').mkdir()
    variables = os.environ | {'OUTPUT': str(tmp_path), 'PYTHONUNBUFFERED': '1'}
    runner = Runner(tmp_path, scratch, variables, time.monotonic() + seconds, {}, lambda _: {})
    outcomes = runner.run(stages, chosen or [one.name for one in stages])
    saved = json.loads((tmp_path / 'results.json').read_text())['stages']
    assert saved == {name: vars(outcome) for name, outcome in outcomes.items()}
    return saved

  return run


def statuses(saved):
  return [one['status'] for one in saved.values()]


def test_each_result_is_saved_before_the_next_stage_starts(run):
  look = "write(json.load(open(os.environ['OUTPUT'] + '/results.json'))['stages'])"
  saved = run(stage('first', 'write(42)'), stage('look', look), stage('last'))
  seen = saved['look']['result']
  assert statuses(seen) == ['passed', 'unfinished', 'not run'] and seen['first']['result'] == 42
  assert statuses(saved) == ['passed'] * 3


@pytest.mark.parametrize(
  'code, detail',
  [
    ("write(1); raise MemoryError('no room')", 'exit status 1: MemoryError: no room'),
    ("print('compiling'); os.kill(os.getpid(), signal.SIGKILL)", 'signal 9: compiling'),
    ('pass', 'it wrote no result'),
  ],
)
def test_a_crash_fails_only_its_own_stage(run, code, detail):
  saved = run(stage('crash', code), stage('next'))
  assert statuses(saved) == ['failed', 'passed'] and saved['crash']['detail'] == detail


def test_a_program_that_cannot_start_fails_only_its_own_stage(run, tmp_path):
  saved = run(Stage('absent', [str(tmp_path / 'absent')], 60, str), stage('next'))
  assert statuses(saved) == ['failed', 'passed']


def test_an_overrun_keeps_its_log_and_its_partial_result(run, tmp_path):
  saved = run(stage('slow', "print('begun'); write([1]); time.sleep(60)", limit=3), stage('next'))
  assert statuses(saved) == ['overran', 'passed']
  assert saved['slow']['result'] == [1] and saved['slow']['seconds'] < 30
  assert (tmp_path / 'slow.log').read_text() == 'begun\n'


def test_a_stages_workers_end_with_it(run, tmp_path):
  # The lock stands for the GPU: the worker holds it for as long as it lives.
  code = """
held = open(os.environ['OUTPUT'] + '/lock', 'w')
fcntl.flock(held, fcntl.LOCK_EX)
subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'], pass_fds=[held.fileno()])
write(1)
"""
  assert statuses(run(stage('parent', code))) == ['passed']
  start = time.monotonic()
  with (tmp_path / 'lock').open() as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
  assert time.monotonic() - start < 30


def test_the_deadline_stops_a_stage_and_the_later_ones_are_not_run(run, tmp_path):
  saved = run(stage('slow', 'time.sleep(60)'), stage('late'), seconds=1)
  assert statuses(saved) == ['overran', 'not run'] and 'deadline' in saved['slow']['detail']
  assert not (tmp_path / 'late.log').exists()


def test_a_stage_that_was_not_chosen_is_not_run(run, tmp_path):
  saved = run(stage('left_out'), stage('picked'), chosen=['picked'])
  assert statuses(saved) == ['not run', 'passed'] and not (tmp_path / 'left_out.log').exists()


def test_an_interrupt_keeps_what_has_ended(run, request):
  # A shell's background jobs start with it ignored.
  inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
  request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
  interrupt = 'time.sleep(0.5); os.kill(os.getppid(), signal.SIGINT); time.sleep(60)'
  saved = run(stage('first'), stage('second', interrupt), stage('third'))
  assert statuses(saved) == ['passed', 'unfinished', 'not run']


@pytest.mark.parametrize(
  'summarize, result, status, detail',
  [
    (summarize_checks, [{'passed': True}, {'passed': None}], 'passed', '1 not run'),
    (summarize_checks, [{'passed': True}, {'passed': False}], 'failed', '1 of 2'),
    (summarize_checks, [{'passed': None}], 'failed', '0 of 1'),
    (summarize_checks, [], 'failed', '0 of 0'),
    (summarize_training, {'step': 7, 'eval_loss': None}, 'failed', 'no finite'),
    (summarize_training, {'peak_bytes': 7}, 'failed', 'eval_loss'),
    (summarize_step, {'step_seconds': 1, 'fallbacks': ['experts: XLA']}, 'failed', 'experts: XLA'),
    (summarize_cases, [{'fallbacks': []}, {'fallbacks': ['XLA']}], 'failed', 'a fallback'),
  ],
)
def test_exiting_with_zero_is_not_enough_to_pass(run, summarize, result, status, detail):
  saved = run(stage('only', f'write({result!r})', summarize=summarize))['only']
  assert saved['status'] == status and detail in saved['detail']
