"""Simulated devices get threads enough that their collectives cannot deadlock."""

import json
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

from paxml_moe.inference.sampling import Sampler
from paxml_moe.inference.scoring import Scorer
from paxml_moe.jobs import checkpoint
from tests import tiny

ROOT = pathlib.Path(__file__).parents[2]
COUNT_THREADS = """
import glob, os, time
from paxml_moe.hardware import host
{start}
time.sleep(0.2)  # A thread names itself once it runs.
names = [open(file).read() for file in glob.glob('/proc/self/task/*/comm')]
print(sum('XLAEigen' in name for name in names), os.environ.get('PJRT_NPROC'))
"""
on_linux = pytest.mark.skipif(sys.platform != 'linux', reason='not run: it reads /proc')


def python(*arguments, **variables):
  inherited = {name: os.environ[name] for name in os.environ.keys() - {'PJRT_NPROC', 'XLA_FLAGS'}}
  command = [sys.executable, *arguments]
  return subprocess.check_output(command, cwd=ROOT, env=inherited | variables, text=True)


def pool_after(start, **variables):
  """The size of XLA's pool of threads, and the PJRT_NPROC that a child process would get."""
  threads, inherited = python('-c', COUNT_THREADS.format(start=start), **variables).split()
  return int(threads), inherited


@on_linux
def test_each_device_gets_several_threads_and_children_choose_their_own():
  threads, inherited = pool_after('host.start_cpu_devices(32)')
  assert threads >= 128 and inherited == 'None'


@on_linux
def test_the_users_number_of_threads_wins():
  assert pool_after('host.start_cpu_devices(8)', PJRT_NPROC='11') == (11, '11')


@on_linux
def test_one_device_keeps_xlas_own_pool():
  assert pool_after('host.start_cpu_devices(1)') == pool_after('import jax; jax.devices()')


@pytest.mark.slow
def test_a_step_with_independent_collectives_finishes(tmp_path):
  """With one thread for each device, this run nearly always hangs on a host of up to 8 cores."""
  config = json.loads((ROOT / 'tests/experiments/fixtures/deepseek_v3/config.json').read_text())
  config |= {
    'num_hidden_layers': 5,
    'first_k_dense_replace': 2,
    'num_nextn_predict_layers': 0,
    'n_routed_experts': 16,
    'num_attention_heads': 4,
    'num_key_value_heads': 4,
    'hidden_size': 64,
    'intermediate_size': 128,
    'moe_intermediate_size': 32,
    'vocab_size': 512,
  }
  (tmp_path / 'config.json').write_text(json.dumps(config))
  knobs = {
    'HF_MODEL': tmp_path / 'config.json',
    'ICI_MESH_SHAPE': {'data': 2, 'expert': 4},
    'ZERO1': True,
    'GRADIENT_ACCUMULATION_STEPS': 2,
    'GLOBAL_BATCH_SIZE': 16,
    'MAX_SEQ_LEN': 64,
    'NUM_TRAIN_STEPS': 30,
    'TRAIN_DATA': 'synthetic',
  }
  flags = ['--exp=HuggingFace', '--cpu_devices=8', f'--job_log_dir={tmp_path / "job"}']
  flags += [f'--fdl.{name}={value}' for name, value in knobs.items()]
  assert 'step 30/30:' in python('main.py', '--noenable_summary_writer', *flags)


def test_a_step_on_several_cpu_devices_gets_the_ordered_schedule_whoever_started_them():
  flags = tiny.program_of(ICI_MESH_SHAPE={'data': 2}).xla_flags
  assert flags == {'xla_cpu_scheduler_type': 'CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED'}
  assert not tiny.plain_program().xla_flags


REPEAT_A_STEP = """
from paxml_moe.hardware import host
host.favor_compile_time()
host.start_cpu_devices(8)
from paxml_moe.config.job import Overrides
from paxml_moe.experiments.families.llama import Mixtral8x7B
from paxml_moe.sweep import compare, runs, subject
checks = runs.RunChecks(subject.Subject(Mixtral8x7B, Overrides()))
run, expected = checks.make(['expert', 'names', 'offload', 'mhc', 'mtp', 'gspo'])
program = run.program
batch = program.put_batch(run.batch, program.batch_size)
for _ in range(40):
  state = program.new_state(run.variant.put(expected.weights[0]))
  scalars = program.step_scalars(state)
  run.gradients[0] = dict(program.train_step_with_gradients(state, batch, scalars)[2])
  print(max(compare.gradient_errors(run, expected).values()))
"""


@pytest.mark.slow
def test_the_collectives_of_independent_loops_are_not_mixed_up():
  """Under XLA's usual schedule, the head's and the further block's nearly always are."""
  errors = list(map(float, python('-c', REPEAT_A_STEP).split()))
  assert len(errors) == 40 and max(errors) < 1e-4


def test_every_other_function_on_several_cpu_devices_gets_the_ordered_schedule_too(monkeypatch):
  from jax._src import compiler

  class Compiling(Exception):
    pass

  def stop(backend, computation, devices, options, *_, **__):
    raise Compiling(dict(options.env_option_overrides))

  program = tiny.program_of(ICI_MESH_SHAPE={'fsdp': 2, 'data': 3}, GLOBAL_BATCH_SIZE=6)
  weights = jax.device_put(tiny.first_weights(), program.shardings.weights)
  ids = np.ones((6, 2), np.int32)
  monkeypatch.setattr(compiler, 'compile_or_get_cached', stop)
  for call in (
    program.initial_weights,
    lambda: program.new_state(weights),
    lambda: Scorer(program)(weights, ids),
    lambda: Sampler(program)(weights, ids),
    lambda: checkpoint.describe_arrays(weights),
  ):
    with pytest.raises(Compiling, match='CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED'):
      call()
