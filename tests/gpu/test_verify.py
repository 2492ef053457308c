"""Tuned kernels are compared with their formulas before a run, and replaced if they fail."""

import atexit
import dataclasses
import itertools
import os
import threading

import jax
import numpy as np
import pytest

from paxml_moe.errors import RunError
from paxml_moe.kernels import backend, mosaic_gpu, verify
from paxml_moe.kernels.op_spec import Case
from paxml_moe.launcher.main import main
from tests import tiny
from tests.gpu import stand_ins

SIZES = {'MODEL_DIMS': 64, 'EXPERT_DIMS': 64, 'FPROP_DTYPE': 'bfloat16'}


@pytest.fixture(autouse=True)
def _small_cases_and_no_verdicts(monkeypatch, tmp_path):
  monkeypatch.setattr('paxml_moe.kernels.attention.choice._TRIAL_LENGTH', 256)
  monkeypatch.setattr('paxml_moe.kernels.expert_mlp.case.MAX_TOKENS', 60)
  monkeypatch.setenv('PAXML_MOE_CACHE', str(tmp_path / 'cache'))


def program_on(target, **settings):
  with backend.use(target):
    return tiny.program_of(**SIZES, **settings)


def fault_of(kernel):
  """Of a kernel, in NumPy, that is meant to double its input."""
  case = Case(
    op=lambda x: jax.pure_callback(lambda x: kernel(np.array(x)), x, x),
    formula=lambda x: 2 * x,
    make_inputs=lambda random: [random.standard_normal((2000, 16), np.float32)],
    precision='bfloat16',
  )
  return verify.check('doubling', case, backend.Backend('cpu')).fault


def test_a_sound_kernel_passes_and_a_wrong_one_does_not():
  assert fault_of(lambda x: 2.01 * x) is None
  assert 'formula by 0.03' in fault_of(lambda x: 2.06 * x)
  assert 'formula by nan' in fault_of(lambda x: np.nan * x)


def test_one_wrong_row_among_thousands_is_a_fault():
  def slips(x):
    x[100] /= 2
    return 2 * x

  assert 'in one row' in fault_of(slips)


def test_a_kernel_that_is_right_only_at_its_first_call_is_a_fault():
  results = []
  assert 'formula' in fault_of(lambda x: results.append(2 * x) or results[0])


def test_a_kernel_whose_bits_vary_from_call_to_call_is_a_fault():
  calls = itertools.count()
  assert 'different results' in fault_of(lambda x: (2 + 1e-6 * next(calls)) * x)


def test_a_kernel_that_hangs_is_an_error_and_the_process_will_not_wait_for_it(monkeypatch):
  released, at_exit, statuses = threading.Event(), [], []
  monkeypatch.setattr(verify, '_HANG_SECONDS', 0.2)
  monkeypatch.setattr(atexit, 'register', lambda *call: at_exit.append(call))
  monkeypatch.setattr(os, '_exit', statuses.append)
  try:
    with pytest.raises(RunError, match='doubling hangs'):
      fault_of(lambda x: released.wait() * 2 * x)
    ((hook, *arguments),) = at_exit
    hook(*arguments)
  finally:
    released.set()
  assert statuses == [1]


def test_a_pass_is_kept_until_the_flags_the_device_or_jax_change(monkeypatch):
  target, ran = stand_ins.install(monkeypatch, 'formulas'), []
  program_on(target).verify_kernels()

  def checked(target, **settings):
    ran.clear()
    program_on(target, **settings).verify_kernels()
    return sorted(ran)

  def check(name, *_):
    ran.append(name.split()[0])
    return verify.Result(name, 0, 0, None)

  monkeypatch.setattr(verify, 'check', check)
  both = ['attention', 'experts']
  assert checked(target) == checked(target, NUM_LAYERS=3) == []
  assert checked(target, DIMS_PER_HEAD=32) == ['attention']
  assert checked(target, XLA_FLAGS={'xla_cpu_enable_fast_min_max': True}) == both
  assert checked(dataclasses.replace(target, device_kind='another')) == both
  monkeypatch.setattr(verify, '_software', lambda: [('jax', '0.99')])
  assert checked(target, PLAIN_KERNELS='attention') == ['experts']


def test_a_run_goes_on_without_a_wrong_kernel_and_warns_at_its_start_and_its_end(
  monkeypatch, tmp_path, capsys
):
  def train(name, *flags):
    argv = [f'--exp={tiny.__file__}:Tiny', f'--job_log_dir={tmp_path / name}', '--cpu_devices=1']
    argv += ['--fdl.NUM_TRAIN_STEPS=1', '--fdl.EVAL_DATA=None', f'--json={tmp_path / name}.json']
    argv += ['--noenable_summary_writer', *(f'--fdl.{k}={v}' for k, v in SIZES.items())]
    with backend.use(target):
      assert main([*argv, *flags]) == 0
    return (tmp_path / f'{name}.json').read_text()

  target = dataclasses.replace(stand_ins.install(monkeypatch, 'formulas'), device_kind='wrong')
  monkeypatch.setattr(mosaic_gpu, 'grouped_matmul', lambda *all: -stand_ins.grouped_matmul(*all))
  result = train('replaced')
  warnings = [line for line in capsys.readouterr().err.splitlines() if 'failed its check' in line]
  assert len(warnings) == 2 and all('The experts kernel' in line for line in warnings)
  assert result == train('plain', '--fdl.PLAIN_KERNELS=experts')


def test_a_kernel_that_crashes_is_replaced_too(monkeypatch):
  def crashes(*_):
    raise ValueError('too little shared memory')

  target = dataclasses.replace(stand_ins.install(monkeypatch, 'formulas'), device_kind='crashes')
  monkeypatch.setattr(mosaic_gpu, 'attention', crashes)
  (program := program_on(target)).verify_kernels()
  assert 'too little shared memory' in program.kernel_failures[-1]
  assert [impl.kernel for impl in program.implementations if impl.is_tuned] == ['experts']


def test_a_kernel_that_fails_in_another_process_is_replaced_here_too(monkeypatch):
  def with_another_process(ours):
    return [ours, False if isinstance(ours, bool) else 'is wrong there']

  monkeypatch.setattr(verify, 'check', lambda name, *_: verify.Result(name, 0, 0, None))
  monkeypatch.setattr(verify.processes, 'gather', with_another_process)
  (program := program_on(stand_ins.install(monkeypatch, 'formulas'))).verify_kernels()
  assert not any(impl.is_tuned for impl in program.implementations)


def test_a_tpus_kernels_are_checked_too(monkeypatch):
  results, check = [], verify.check
  monkeypatch.setattr(verify, 'check', lambda *all: results.append(check(*all)) or results[-1])
  target = backend.Backend('tpu', 'TPU v5', interpret=True)
  program_on(target, MOE_TOKEN_DTYPE='float8_e4m3fn').verify_kernels()
  assert [(result.name, result.fault) for result in results] == [
    ('attention (splash kernel)', None),
    ('experts (Pallas grouped matmul)', None),
  ]
