"""What works, and what is refused, where libtpu is not installed."""

import fiddle as fdl
import jax
import pytest

from paxml_moe.config.job import Job, Overrides
from paxml_moe.hardware import host
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.sweep import results
from tests import tiny
from tests.sweep.designs import check_experiment

SIZES = {'MODEL_DIMS': 128, 'NUM_HEADS': 1, 'NUM_KV_HEADS': 1, 'MAX_SEQ_LEN': 128}
KNOBS = SIZES | {'TOPOLOGY': 'v5p-8', 'ICI_MESH_SHAPE': {'fsdp': 2, 'expert': 2}}
ON_V5P = [f'--fdl.{name}={value}' for name, value in KNOBS.items()]


class PrintingNorm(RmsNorm):
  def __call__(self, x):
    jax.debug.print('{}', x.sum())
    return super().__call__(x)


class Printing(tiny.Tiny):
  def norm(self):
    return fdl.Config(PrintingNorm)


@pytest.fixture(autouse=True)
def _no_libtpu(monkeypatch):
  monkeypatch.setattr(host, 'has_tpu_library', lambda: False)
  monkeypatch.setattr(host, 'has_gpu', lambda: False)  # A GPU host would train by default.


def test_the_step_is_lowered_and_its_memory_estimated(launch):
  status, result, printed = launch(*ON_V5P)
  assert status == 0 and result['compiled'] is False and 'peak_hbm_bytes' not in result
  assert result['estimated_peak_hbm_bytes'] > result['state_bytes_per_device']
  assert 'Nothing was compiled' in printed and '--mini' in printed and '.[tpu]' in printed


@pytest.mark.parametrize('topology', ['v5p-8', 'h100-4'])
def test_a_debug_print_for_absent_devices_is_refused_with_its_place(launch, topology):
  flags = [*ON_V5P, f'--fdl.TOPOLOGY={topology}', '--mode=lower']
  status, _, printed = launch(*flags, exp=f'{__file__}:Printing')
  assert status == 2 and __file__ in (line := printed.splitlines()[-1]) and 'debug.print' in line


def test_the_lowered_step_has_the_tpus_kernels():
  job = Job.create(tiny.Tiny, Overrides(KNOBS))
  text = job.program(4).lower().as_text()
  assert 'splash_mha' in text and 'grouped_matmul' in text


@pytest.mark.slow
def test_a_hybrid_lowers_for_its_tpus_at_full_size(launch):
  status, result, printed = launch('--mode=lower', exp='Qwen35Dense')
  assert status == 0 and result['estimated_peak_hbm_bytes'] < 32e9  # A v6e's memory.
  assert 'XLA, in chunks' in printed


@pytest.mark.parametrize('flags', [['--mode=compile'], ['--mode=plan', '--top=1']])
def test_asking_for_a_compilation_is_an_error_of_one_line(launch, flags):
  status, _, printed = launch(*ON_V5P, *flags)
  assert status == 1 and '.[tpu]' in printed and len(printed.splitlines()) == 1


def test_plan_ranks_by_estimate(launch):
  status, rows, printed = launch('--mode=plan', '--fdl.TOPOLOGY=v5p-8')
  assert status == 0 and 'by estimate alone' in printed and {row['fits'] for row in rows} == {None}


def test_a_check_that_needs_the_compiler_is_neither_passed_nor_failed():
  found = list(check_experiment(tiny.Tiny, 'compile', Overrides(KNOBS)))
  assert [(one.check, one.passed) for one in found] == [
    ('config', True),
    ('trace', True),
    ('fits', None),
  ]
  assert 'not run' in results.table(found) and results.summary(found) == 'not run: fits'
  assert '<skipped' in results.junit(found) and 'failures="0"' in results.junit(found)


def test_a_host_with_tpus_does_not_train_on_its_cpu(launch, monkeypatch):
  monkeypatch.setattr(host, 'has_tpu', lambda: True)
  monkeypatch.delenv('JAX_PLATFORMS')
  monkeypatch.setattr(type(jax.config), 'values', jax.config.values | {'jax_platforms': None})
  # One host by decree, so that not even a broken guard would look for a cluster.
  status, _, printed = launch('--num_hosts=1')
  assert status == 2 and 'This host has TPUs' in printed
