"""Two real processes on the loopback interface."""

import os
import pathlib
import signal
import socket

import pytest

from tests.jobs import harness
from tests.jobs.harness import ENDLESS, launch, metrics, saved_steps, steps_logged


def assert_both_stopped_and_saved(processes):
  for ended in [process.ended() for process in processes]:
    assert ended.status == 1
    assert f'Stopped on request, and saved step {steps_logged("job")} ' in ended.err
  assert saved_steps('job')[-1] == steps_logged('job')


def test_two_processes_train_as_one_and_both_stop_when_one_is_told_to(start_two, job_at):
  job = job_at(3)
  first, second = start_two(job, NUM_TRAIN_STEPS=ENDLESS)
  first.wait_for(lambda: 6 in saved_steps(job))
  second.terminate()
  assert_both_stopped_and_saved([first, second])
  pieces = harness.checkpoint(job, 6).glob('weights/ocdbt.process_*')
  assert len(list(pieces)) == 2

  # The run went from one host to two, and now goes back to one.
  harness.assert_same_training(*harness.resume_beside_an_unbroken_run(job))


@pytest.mark.parametrize('victim', [1, 0])
@pytest.mark.slow
def test_when_one_process_dies_the_other_exits(start_two, victim):
  processes = start_two('job', NUM_TRAIN_STEPS=ENDLESS, SAVE_INTERVAL_STEPS=ENDLESS, EVAL_DATA=None)
  processes[0].wait_for(lambda: steps_logged('job') >= 2)
  processes[victim].kill()
  assert processes[1 - victim].ended().status != 0


@pytest.mark.slow
@pytest.mark.parametrize('victim', [0, 1])
def test_a_kill_of_one_process_in_mid_save_loses_nothing(start_two, victim):
  processes = start_two('job', NUM_TRAIN_STEPS=ENDLESS)
  processes[victim].freeze_when(lambda: saved_steps('job') and harness.is_saving('job'))
  processes[victim].kill()
  assert processes[1 - victim].ended().status != 0
  harness.assert_same_training(*harness.resume_beside_an_unbroken_run('job'))


@pytest.mark.slow
@pytest.mark.parametrize(
  'knobs',
  [
    {'ICI_MESH_SHAPE': {'data': 2, 'expert': 2}, 'ZERO1': True, 'MOE_DISPATCH': 'ring'},
    {'ICI_MESH_SHAPE': {'context': 2, 'tensor': 2}},  # Both hosts hold every row.
  ],
  ids=str,
)
def test_two_processes_give_the_losses_of_one_from_start_to_end(start_two, baseline, knobs):
  first, second = (process.ended() for process in start_two('job', '--cpu_devices=2', **knobs))
  assert (first.status, first.err, second.status, second.err) == (0, '', 0, '')
  assert 'step 9' in first.out
  assert 'step 9' not in second.out
  harness.assert_same_training(metrics('job'), metrics(baseline))


@pytest.mark.slow
@pytest.mark.parametrize('receivers', [[0], [1], [0, 1]], ids=str)
def test_ctrl_c_saves_and_stops_both(start_two, receivers):
  processes = start_two('job', NUM_TRAIN_STEPS=ENDLESS, SAVE_INTERVAL_STEPS=ENDLESS)
  processes[0].wait_for(lambda: steps_logged('job') >= 2)
  for index in receivers:
    processes[index].send_signal(signal.SIGINT)
  assert_both_stopped_and_saved(processes)


@pytest.mark.slow
def test_a_sigterm_before_the_first_step_of_a_resumed_run_is_not_lost(start_two, job_at):
  processes = start_two(job_at(9), NUM_TRAIN_STEPS=ENDLESS)
  processes[0].wait_for(lambda: 'Training on' in pathlib.Path('process_0.out').read_text())
  processes[0].terminate()
  assert_both_stopped_and_saved(processes)


@pytest.mark.slow
def test_damage_that_only_one_process_reads_sends_both_to_the_checkpoint_before(
  start_two, baseline
):
  assert [process.ended().status for process in start_two('job')] == [0, 0]
  for path in harness.checkpoint('job', 9).glob('weights/ocdbt.process_1/d/*'):
    path.unlink()
  for ended in [process.ended() for process in start_two('job')]:
    assert ended.status == 0
    assert 'checkpoint_00000009 IS DAMAGED' in ended.err
  harness.assert_same_training(metrics('job'), metrics(baseline))


@pytest.mark.slow
@pytest.mark.parametrize(
  ('flag', 'message'),
  [
    ('--fdl.LEARNING_RATE=0.02', 'learning_rate: 0.002 -> 0.02'),
    ('--fdl.TRAIN_DATA=eval.jsonl', 'corpus: '),
    ('--job_log_dir=elsewhere', 'Process 1 does not see the job folder'),
  ],
)
def test_processes_that_were_started_differently_are_refused(start_two, flag, message):
  for ended in [process.ended() for process in start_two('job', only_second=[flag])]:
    assert ended.status == 2
    assert message in ended.err


@pytest.mark.parametrize(
  ('flags', 'message'),
  [
    (['--num_hosts=2'], 'need --server_addr and --host_idx'),
    (['--num_hosts=2', '--host_idx=2', '--server_addr=127.0.0.1:1'], 'from 0 to 1, not 2'),
    (['--num_hosts=2', '--host_idx=0', '--server_addr=127.0.0.1'], 'must be HOST:PORT'),
  ],
)
def test_flags_that_cannot_join_processes_are_refused(flags, message):
  assert message in launch('job', *flags, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize('is_shared', [True, False])
def test_compiled_programs_are_kept_only_where_every_process_finds_them(start_two, is_shared):
  caches = [pathlib.Path(name).absolute() for name in ('a', 'a' if is_shared else 'b')]
  each = [{'PAXML_MOE_CACHE': str(cache)} for cache in caches]
  first, second = (one.ended() for one in start_two('job', variables=each, NUM_TRAIN_STEPS=1))
  assert (first.status, second.status) == (0, 0)
  assert ('Compiled programs are not kept' in first.out) != is_shared
  assert [any(cache.glob('compiled/*step*')) for cache in caches] == [is_shared] * 2


@pytest.mark.slow
def test_processes_of_mpirun_train_as_one_and_are_warned_of_a_stream(start):
  with socket.create_server(('127.0.0.1', 0)) as free:
    address = f'--server_addr=127.0.0.1:{free.getsockname()[1]}'
  common = harness.arguments(
    'job', address, f'--exp={harness.HERE}/tiny.py:Streaming', NUM_TRAIN_STEPS=2
  )
  places = [
    {'PMI_SIZE': '2', 'PMI_RANK': rank, 'MPI_LOCALNRANKS': '2', 'MPI_LOCALRANKID': rank}
    for rank in '01'
  ]
  processes = [start(common, env=os.environ | place) for place in places]
  first, second = (process.ended() for process in processes)
  assert (first.status, second.status, '2 devices' in first.out) == (0, 0, True)
  assert 'each of the 2 hosts tokenizes the global batch' in first.err
  assert '--mode=tokenize' in first.err
