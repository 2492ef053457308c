"""Two processes, a job folder in a troubled bucket, and kills at random moments."""

import random
import time

import pytest

from tests.bucket.folders import download, strays
from tests.bucket.service import Fault
from tests.jobs.harness import metrics, saved_steps

KILLS, STEPS = 30, 600
KNOBS = {'NUM_TRAIN_STEPS': STEPS, 'SAVE_MAX_TO_KEEP': 2, 'SKIP_SPIKES': 2.5}
KNOBS |= {'EVAL_INTERVAL_STEPS': 20, 'SAVE_INTERVAL_STEPS': 4}


@pytest.mark.slow
def test_thirty_kills_and_storage_faults_leave_the_losses_of_an_unbroken_run(
  bucket, url, start_two
):
  draw = random.Random(0)
  bucket.faults = [Fault(what, chance=0.01) for what in (503, 429, 'cut', 'lost', 'half', 'delay')]
  for _ in range(KILLS):
    bucket.requests.clear()
    processes = start_two(url, **KNOBS)
    # By requests, so that on any machine kills fall in start-up, restores, saves and pruning.
    count = draw.randrange(5, 1200)
    processes[0].wait_for(lambda count=count: len(bucket.requests) >= count)
    time.sleep(draw.random() / 5)
    draw.shuffle(victims := list(processes))
    print(f'Killed after {len(bucket.requests)} requests, at {bucket.requests[-1]}')
    for victim in victims:  # As a scheduler would, a little after the first has died.
      victim.kill()
      time.sleep(draw.random())
    for ended in [process.ended() for process in processes]:
      assert 'DAMAGED' not in ended.err

  print('Saved by then:', saved_steps(download(bucket, url)))
  assert saved_steps(download(bucket, url))[-1] > 2 * KNOBS['SAVE_INTERVAL_STEPS']
  rarely = KNOBS | {'SAVE_INTERVAL_STEPS': STEPS // 2}
  for folder in url, 'unbroken':
    for ended in [process.ended() for process in start_two(folder, **rarely)]:
      assert ended.status == 0, ended.err
  print(bucket.faults)
  assert metrics(download(bucket, url)) == metrics('unbroken')
  assert metrics('unbroken')[-1]['skipped_spikes'] > 0
  assert strays(bucket, url, steps=[STEPS // 2, STEPS]) == []
