"""`python -m benchmarks.gpu`: its refusals, its tables and its whole rehearsal."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import machine, report
from benchmarks.gpu.runner import Outcome, Stage
from benchmarks.gpu.stages import all_stages, choose
from paxml_moe.hardware import host


def sides_of(workload):
  return [f'{workload}-{side}' for side in ('ours', 'transformers', 'compiled')]


CHECKS = ['selfcheck', 'sweep', 'quickstart']
KERNELS = ['kernels-experts', 'kernels-attention', 'kernels-recurrence']
WORKLOADS = ['granite', 'qwen3', 'granite-packed', 'qwen3-packed', 'granite-lora', 'qwen3-lora']
SAMPLING = ['decode-granite', 'decode-qwen3', 'grpo-granite', 'grpo-qwen3']
STAGES = [*CHECKS, *(side for name in WORKLOADS for side in sides_of(name)), *KERNELS, *SAMPLING]


@pytest.mark.parametrize(
  'argv, words',
  [
    ([], 'This host has no GPU. To rehearse on the CPU, add --toy.'),
    (['--toy', 'granit'], 'Did you mean granite'),
    (['--gpus=64'], '--gpus=64, but this host shows only'),
    (['--toy', '--rows=0'], '--rows must be above 0'),
    (['--toy', '--transformers_python=absent-python'], 'there is no program absent-python'),
  ],
)
def test_it_refuses_in_one_line(monkeypatch, capsys, tmp_path, argv, words):
  monkeypatch.setattr(host, 'has_gpu', lambda: False)
  assert command.main([*argv, f'--output={tmp_path / "out"}']) == 2
  (line,) = capsys.readouterr().err.splitlines()
  assert words in line and not (tmp_path / 'out').exists()


def test_it_refuses_to_time_the_cpu_beside_a_gpu(monkeypatch, capsys, tmp_path):
  monkeypatch.setattr(host, 'has_gpu', lambda: True)
  monkeypatch.setenv('JAX_PLATFORMS', 'cpu')
  assert command.main([f'--output={tmp_path}']) == 2
  assert "JAX does not use this host's GPU" in capsys.readouterr().err


def test_a_stage_that_does_not_pass_fails_the_command_whose_results_then_stay(
  monkeypatch, capsys, tmp_path
):
  monkeypatch.setattr(machine, 'probe', lambda *_: {'device': 'cpu'})
  argv = ['--toy', 'sweep', '--limit=0.01', f'--output={tmp_path}']
  assert command.main(argv) == 1
  saved = (tmp_path / 'results.json').read_text()
  found = {name: one['status'] for name, one in json.loads(saved)['stages'].items()}
  assert found == dict.fromkeys(STAGES, 'not run') | {'sweep': 'overran'}
  assert command.main(argv) == 2 and 'results of another run' in capsys.readouterr().err
  assert (tmp_path / 'results.json').read_text() == saved


@pytest.mark.parametrize(
  'words, chosen',
  [
    ([], [*CHECKS, *sides_of('granite'), *sides_of('qwen3')]),
    (['qwen3', 'granite-ours', 'sweep'], ['sweep', 'granite-ours', *sides_of('qwen3')]),
    (['kernels', 'qwen3-lora'], [*sides_of('qwen3-lora'), *KERNELS]),
    (['grpo-qwen3', 'decode'], ['decode-granite', 'decode-qwen3', 'grpo-qwen3']),
    (['all'], STAGES),
  ],
)
def test_stages_keep_their_order_and_a_workload_stands_for_its_sides(words, chosen):
  assert choose([Stage(name, [], 1, str) for name in STAGES], words) == chosen


@pytest.mark.parametrize('remat, policy', [([], None), (['--remat'], 'save_nothing')])
def test_all_sides_get_the_same_settings_and_transformers_its_own_python(tmp_path, remat, policy):
  (python := tmp_path / 'python').symlink_to(sys.executable)
  flags = command.parse(['--rows=3', *remat, f'--transformers_python={python}'])
  commands = {stage.name: stage.command for stage in all_stages(flags, tmp_path)}
  ours, theirs, compiled = map(commands.get, sides_of('qwen3-lora'))
  assert (ours[0], theirs[0]) == (sys.executable, str(python)) and '--device=cuda' in theirs
  assert ours[3] == theirs[3] and compiled == [*theirs, '--compile']
  settings = json.loads((tmp_path / ours[3]).read_text())
  assert (settings['GLOBAL_BATCH_SIZE'], settings['LORA_RANK']) == (3, 16)
  assert settings.get('CHECKPOINT_POLICY') == policy


def test_sharded_steps_and_the_selfcheck_see_every_gpu_and_the_other_stages_one(
  monkeypatch, tmp_path
):
  monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '7,6,5,4,3,2')
  stages = {stage.name: stage for stage in all_stages(command.parse([]), tmp_path)}
  shown = {
    name: (machine.environment(toy=False) | stages[name].environment)['CUDA_VISIBLE_DEVICES']
    for name in choose(list(stages.values()), [])
  }
  sharded = [f'{model}-{side}' for model in ('granite', 'qwen3') for side in ('fsdp', 'ep')]
  on_one = [*CHECKS, *sides_of('granite'), *sides_of('qwen3')]
  assert shown == dict.fromkeys(on_one, '7') | dict.fromkeys(['selfcheck', *sharded], '7,6,5,4,3,2')
  *_, file, mesh = stages['qwen3-ep'].command
  assert mesh == '--mesh={"data": 3, "expert": 2}'
  assert json.loads((tmp_path / file).read_text())['GLOBAL_BATCH_SIZE'] == 12


@pytest.mark.slow
def test_a_rehearsal_on_simulated_devices_prints_each_estimate(capsys, tmp_path):
  assert command.main(['--toy', '--gpus=4', 'qwen3-fsdp', 'qwen3-ep', f'--output={tmp_path}']) == 0
  saved = json.loads((tmp_path / 'results.json').read_text())
  fsdp, ep = (saved['stages'][f'qwen3-{side}']['result'] for side in ('fsdp', 'ep'))
  assert saved['machine']['devices'] == fsdp['devices'] == ep['devices'] == 4
  assert fsdp['tokens'] == 4 * 2 * 64 and fsdp['losses'] == pytest.approx(ep['losses'], rel=0.01)
  assert fsdp['estimated_step_seconds'] != ep['estimated_step_seconds']
  assert f'{ep["estimated_step_seconds"]:.3g} (' in capsys.readouterr().out


def timed(seconds, **more):
  figures = {'step_seconds': seconds, 'tokens_per_second': 1000 / seconds, 'compile_seconds': 9}
  return Outcome('passed', '', 1, figures | {'peak_bytes': 2**31, 'losses': [7], **more})


@pytest.mark.parametrize('fallbacks', [[], ['experts: plain']])
def test_the_tables_give_the_ratios_and_flag_a_fallback(fallbacks):
  kernel = {'seconds': 1e-3, 'launches': 2.0, 'flops_per_second': 6e14}
  case = {'case': 'small', 'seconds': 2e-3, 'flops_per_second': 3e14, 'kernels': []}
  decoded = {'model': 'granite', 'rows': 64, 'positions': [128, 512], 'token_seconds': 0.002}
  estimate = {'estimated_step_seconds': 0.11, 'estimated_step_seconds_range': [0.09, 0.2]}
  outcomes = {
    'decode-granite': Outcome('passed', '', 1, [decoded | {'live_share': 0.9, 'kernels': []}]),
    'granite-ours': timed(0.1, mfu=0.25, kernels=['experts: some path'], fallbacks=fallbacks),
    'granite-transformers': timed(0.4, kernels=[]),
    'granite-compiled': timed(0.2, kernels=[]),
    'granite-fsdp': timed(0.125, kernels=[], devices=8, **estimate),
    'qwen3-ours': timed(0.2, mfu=None, kernels=[], fallbacks=[]),
    'qwen3-transformers': Outcome('failed', 'out of memory', 1),
    'qwen3-lora-compiled': timed(0.5, kernels=[]),
    'kernels-experts': Outcome('overran', '', 1, [case | {'by_kernel': {'down': kernel}}]),
  }
  assert report.ratios(outcomes) == {'granite': 0.25, 'granite-compiled': 0.5, 'granite-fsdp': 0.8}
  text = report.render({'machine': {'device': 'H100'}, 'rehearsal': False}, outcomes)
  assert {' '.join(line.split()) for line in text.splitlines()} >= {
    'granite fsdp 8 0.125 0.11 (0.09 to 0.2) 1,000 - 2.00 GiB 9.0 7.000 0.80',
    'granite ours 1 0.1 - 10,000 25.0% 2.00 GiB 9.0 7.000 -',
    'granite compiled 1 0.2 - 5,000 - 2.00 GiB 9.0 7.000 0.50',
    'qwen3-lora compiled 1 0.5 - 2,000 - 2.00 GiB 9.0 7.000 -',
    'granite, ours: experts: some path',
    'small 2.000 - 300',
    'down 1.000 2 600',
    'granite 64 128 to 512 0.002 90.0%',
  }
  assert ('FALLBACK' in text) == bool(fallbacks) and 'REHEARSAL' not in text


@pytest.mark.slow
def test_the_whole_rehearsal(tmp_path):
  pytest.importorskip('torch')
  pytest.importorskip('peft')
  argv = [sys.executable, '-m', 'benchmarks.gpu', '--toy', 'all', '--profile']
  ended = subprocess.run(
    [*argv, f'--output={tmp_path}'], cwd=machine.ROOT, capture_output=True, text=True
  )
  assert ended.returncode == 0, ended.stdout + ended.stderr
  saved = json.loads((tmp_path / 'results.json').read_text())
  assert saved['rehearsal'] and 'REHEARSAL' in ended.stdout
  assert [name for name, one in saved['stages'].items() if one['status'] == 'passed'] == STAGES
  assert all((tmp_path / f'{name}.log').read_text() for name in STAGES)
  for name in WORKLOADS:
    ours, theirs, compiled = (saved['stages'][side]['result'] for side in sides_of(name))
    assert saved['ratios'][f'{name}-compiled'] == ours['step_seconds'] / compiled['step_seconds']
    assert ours['tokens'] == theirs['tokens'] and ours['mfu'] is None and ours['kernels']
    assert ours['documents_per_row'] == theirs['documents_per_row'] == 1 + 6 * ('packed' in name)
    assert all(ours[count] == theirs[count] for count in ('parameters', 'trained_parameters'))
    assert (ours['trained_parameters'] < ours['parameters']) == ('lora' in name)
    assert ours['losses'] == pytest.approx(theirs['losses'], rel=0.02)
    assert compiled['losses'] == pytest.approx(theirs['losses'], rel=0.002)
    assert list((tmp_path / f'{name}-profile').rglob('*.xplane.pb'))
