"""One real process that is killed, signalled or short of disk."""

import asyncio
import contextlib
import gc
import os
import pty
import random
import signal
import subprocess
import termios
import time

import numpy as np
import pytest

from paxml_moe.jobs.orbax_library import orbax
from tests.jobs import harness
from tests.jobs.harness import ENDLESS, arguments, launch, metrics, saved_steps, steps_logged

UNSAVED = {'NUM_TRAIN_STEPS': ENDLESS, 'SAVE_INTERVAL_STEPS': ENDLESS}


def test_a_kill_in_mid_save_loses_nothing(start):
  process = start(arguments('job', NUM_TRAIN_STEPS=ENDLESS))
  process.freeze_when(lambda: len(saved_steps('job')) >= 2 and harness.is_saving('job'))
  process.kill()
  assert process.ended().status == -signal.SIGKILL
  assert harness.is_saving('job')
  assert steps_logged('job') > saved_steps('job')[-1]

  resumed, unbroken = harness.resume_beside_an_unbroken_run('job')
  assert resumed == unbroken


@pytest.mark.slow
def test_thirty_kills_at_random_moments_lose_nothing(start, tmp_path):
  knobs = {'NUM_TRAIN_STEPS': 500, 'LR_SCHEDULE': 'cosine', 'EVAL_INTERVAL_STEPS': 5}
  command = arguments('job', SAVE_MAX_TO_KEEP=1, **knobs)
  # An empty cache, so that kills fall on indexing and compiling too.
  environment = os.environ | {'PAXML_MOE_CACHE': str(tmp_path / 'cache')}
  draw, start_up, in_mid_save = random.Random(8), 5.0, 0
  for _ in range(30):
    earlier = set(harness.leftovers('job'))
    process, began = start(command, env=environment), time.monotonic()
    if draw.random() < 0.3:
      time.sleep(draw.uniform(0.3, 1) * start_up)
    else:
      goal = steps_logged('job') + draw.randint(1, 4)
      process.wait_for(lambda goal=goal: steps_logged('job') >= goal)
      start_up = min(time.monotonic() - began, 1.5 * start_up)
      time.sleep(draw.uniform(0, 0.2))
    process.kill()
    status, _, errors = process.ended()
    assert status == -signal.SIGKILL
    assert [line for line in errors.splitlines() if 'no checkpoint to go on' not in line] == []
    in_mid_save += bool(set(harness.leftovers('job')) - earlier)
  print(f'{in_mid_save} kills fell in mid-save; the last checkpoint is {saved_steps("job")}.')
  assert in_mid_save

  assert start(command, env=environment).ended()[::2] == (0, '')
  launch('unbroken', SAVE_INTERVAL_STEPS=ENDLESS, **knobs)
  assert metrics('job') == metrics('unbroken')
  assert (saved_steps('job'), harness.leftovers('job')) == ([500], [])
  np.testing.assert_equal(harness.arrays('job', 500), harness.arrays('unbroken', 500))


def test_a_running_job_refuses_a_second_launcher_and_saves_on_sigterm(start):
  process = start(arguments('job', **UNSAVED))
  process.freeze_when(lambda: steps_logged('job') >= 2)
  assert 'in use by another launcher' in launch('job', status=2).err
  process.terminate()
  process.send_signal(signal.SIGCONT)

  ended, step = process.ended(), steps_logged('job')
  assert saved_steps('job')[-1] == step
  assert ended.status == 1
  assert ended.err.startswith(f'Stopped on request, and saved step {step} of')
  resumed, unbroken = harness.resume_beside_an_unbroken_run('job')
  assert resumed == unbroken


@pytest.mark.parametrize('size', [(0, 0), pytest.param((24, 160), marks=pytest.mark.slow)], ids=str)
def test_a_terminal_shows_a_progress_bar_and_ctrl_c_saves(start, size):
  terminal, theirs = pty.openpty()
  termios.tcsetwinsize(theirs, size)
  os.set_blocking(terminal, False)
  process = start(arguments('job', **UNSAVED), stdout=theirs)
  shown = bytearray()

  def shows(text):
    with contextlib.suppress(BlockingIOError):
      shown.extend(os.read(terminal, 1 << 16))
    return text in shown

  process.wait_for(lambda: shows(b'|          |'))
  process.send_signal(signal.SIGINT)
  process.wait_for(lambda: shows(b'and stopping'))
  assert process.ended().status == 1
  os.close(terminal)
  os.close(theirs)
  assert shown.count(b'\nstep 3/') == 0  # Each step's line replaces the one before.
  assert saved_steps('job')[-1] == steps_logged('job')


@pytest.mark.slow
@pytest.mark.parametrize('number', [signal.SIGINT, signal.SIGHUP])
def test_a_signal_that_also_ends_the_reader_of_the_log_saves(start, number):
  process = start(arguments('job', **UNSAVED), stdout=subprocess.PIPE)
  process.freeze_when(lambda: steps_logged('job') >= 2)
  process.stdout.close()
  process.send_signal(number)
  process.send_signal(signal.SIGCONT)
  assert process.ended().err.startswith('Stopped on request')
  assert saved_steps('job')[-1] == steps_logged('job')


@pytest.mark.slow
def test_under_nohup_a_hang_up_does_not_stop_the_job(start):
  process = start(arguments('job', **UNSAVED), prefix=['nohup'], stdin=subprocess.DEVNULL)
  process.freeze_when(lambda: steps_logged('job') >= 2)
  reached = steps_logged('job')
  process.send_signal(signal.SIGHUP)
  process.send_signal(signal.SIGCONT)
  process.freeze_when(lambda: steps_logged('job') >= reached + 10)
  assert not saved_steps('job')


def test_a_full_disk_is_a_clear_error_that_leaves_the_last_checkpoint_good(start, job_at, baseline):
  job = job_at(3)
  # Room for the logs and the settings, but not for a checkpoint.
  blocks = (job / 'model_params.txt').stat().st_size // 512 + 2
  ended = start(arguments(job), prefix=['sh', '-c', f'ulimit -f {blocks}; exec "$@"', '-']).ended()
  assert ended.status == 1
  assert ended.err.count('checkpoints: the disk is full') == 1
  assert saved_steps(job) == [3]

  launch(job)
  assert (metrics(job), harness.leftovers(job)) == (metrics(baseline), [])


@pytest.mark.parametrize(('library', 'complaints'), [('orbax', 0), ('other', 1)])
def test_a_write_that_orbax_abandons_does_not_complain_later(library, complaints, caplog):
  orbax()
  exec(compile('async def write(): raise OSError', f'{library}/files.py', 'exec'), made := {})
  with contextlib.closing(asyncio.new_event_loop()) as loop:
    loop.run_until_complete(asyncio.wait([loop.create_task(made['write']())]))
  gc.collect()
  assert caplog.text.count(f'{library}/files.py:1> exception') == complaints


@pytest.mark.slow
def test_a_torn_entry_of_the_compilation_cache_is_replaced_in_silence(start, tmp_path):
  environment = os.environ | {'PAXML_MOE_CACHE': str(tmp_path / 'cache')}
  assert start(arguments('first'), env=environment).ended()[::2] == (0, '')
  (entry,) = tmp_path.glob('cache/compiled/jit_train_step-*')
  os.truncate(entry, torn := entry.stat().st_size // 2)

  assert start(arguments('second'), env=environment).ended()[::2] == (0, '')
  assert metrics('second') == metrics('first')
  assert entry.stat().st_size > torn
