"""Tuned kernels are compared with the plain path before a run, once."""

import dataclasses

import pytest

from paxml_moe.errors import RunError
from paxml_moe.kernels import backend, mosaic_gpu, proof
from paxml_moe.launcher.main import main
from tests import tiny
from tests.gpu import stand_ins

SIZES = {'MODEL_DIMS': 64, 'EXPERT_DIMS': 64, 'FPROP_DTYPE': 'bfloat16'}


@pytest.fixture(autouse=True)
def _small_trials_and_no_verdicts(monkeypatch, tmp_path):
  monkeypatch.setattr('paxml_moe.kernels.attention.choice._TRIAL_LENGTH', 256)
  monkeypatch.setattr('paxml_moe.kernels.experts.choice._TRIAL_TOKENS', 60)
  monkeypatch.setenv('PAXML_MOE_CACHE', str(tmp_path / 'cache'))


def program_on(target, **settings):
  with backend.use(target):
    return tiny.program_of(**SIZES, **settings)


def test_a_verdict_is_kept_until_the_flags_the_device_or_jax_change(monkeypatch):
  target, ran = stand_ins.install(monkeypatch, 'formulas'), []
  program_on(target).prove_kernels()

  def tried(target, **settings):
    ran.clear()
    program_on(target, **settings).prove_kernels()
    return sorted(ran)

  monkeypatch.setattr(proof.Trial, 'run', lambda trial: ran.append(trial.path.kernel))
  both = ['attention', 'experts']
  assert tried(target) == tried(target, NUM_LAYERS=3) == []
  assert tried(target, DIMS_PER_HEAD=32) == ['attention']
  assert tried(target, XLA_FLAGS={'xla_cpu_enable_fast_min_max': True}) == both
  assert tried(dataclasses.replace(target, device_kind='another')) == both
  monkeypatch.setattr(proof, '_software', lambda: [('jax', '0.99')])
  assert tried(target, PLAIN_KERNELS='attention') == ['experts']


def test_a_wrong_kernel_stops_the_run_and_the_flag_that_it_names_lets_it_go_on(
  monkeypatch, tmp_path, capsys
):
  def drops_a_row(kind, x, *rest):
    return stand_ins.grouped_matmul(kind, x.at[0].set(0), *rest)

  target = dataclasses.replace(stand_ins.install(monkeypatch, 'formulas'), device_kind='wrong')
  monkeypatch.setattr(mosaic_gpu, 'grouped_matmul', drops_a_row)
  argv = [f'--exp={tiny.__file__}:Tiny', f'--job_log_dir={tmp_path}/job', '--cpu_devices=1']
  argv += ['--fdl.NUM_TRAIN_STEPS=0', '--fdl.EVAL_DATA=None']
  argv += ['--noenable_summary_writer', *(f'--fdl.{k}={v}' for k, v in SIZES.items())]
  with backend.use(target):
    assert main(argv) == 1 and not (tmp_path / 'job').exists()
    message = capsys.readouterr().err
    assert 'differs from the plain path' in message
    assert main([*argv, message.split()[-1].rstrip('.')]) == 0
  log = capsys.readouterr().out
  assert 'experts: plain tiles' in log and "attention: tokamax's flash attention" in log


def test_one_wrong_row_among_thousands_is_a_mismatch(monkeypatch):
  def slips(*arguments):
    mixed, statistics = stand_ins.attention(*arguments)
    return mixed.at[1, 100, 0].multiply(0.5), statistics

  target = dataclasses.replace(stand_ins.install(monkeypatch, 'formulas'), device_kind='slips')
  monkeypatch.setattr(mosaic_gpu, 'attention', slips)
  with pytest.raises(RunError, match='in one row'):
    program_on(target).prove_kernels()


def test_a_kernel_that_crashes_is_a_mismatch_too(monkeypatch):
  def crashes(*_):
    raise ValueError('too little shared memory')

  target = dataclasses.replace(stand_ins.install(monkeypatch, 'formulas'), device_kind='crashes')
  monkeypatch.setattr(mosaic_gpu, 'attention', crashes)
  with pytest.raises(RunError, match=r'too little shared memory.*PLAIN_KERNELS=attention'):
    program_on(target).prove_kernels()


def test_a_tpus_kernels_are_proved_too():
  target = backend.Backend('tpu', 'TPU v5', interpret=True)
  trials = program_on(target, MOE_TOKEN_DTYPE='float8_e4m3fn').kernel_trials()
  assert [(trial.path.name, trial.run()) for trial in trials] == [
    ('splash kernel', None),
    ('Pallas grouped matmul', None),
  ]
