"""`python -m benchmarks.gpu`: its refusals, its tables and its whole rehearsal."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import machine, report
from benchmarks.gpu.runner import Outcome, Stage
from benchmarks.gpu.stages import all_stages
from paxml_moe.system import host

SIDES = ['granite-ours', 'granite-transformers', 'qwen3-ours', 'qwen3-transformers']
STAGES = ['selfcheck', 'sweep', 'quickstart', *SIDES]


@pytest.mark.parametrize(
  'argv, words',
  [
    ([], 'This host has no GPU. To rehearse on the CPU, add --toy.'),
    (['--toy', 'granit'], 'Did you mean granite'),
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


def test_stages_keep_their_order_and_a_model_stands_for_both_sides():
  stages = [Stage(name, [], 1, str) for name in STAGES]
  assert command.choose(stages, []) == STAGES
  assert command.choose(stages, ['qwen3', 'granite-ours', 'sweep']) == [
    'sweep',
    'granite-ours',
    *SIDES[2:],
  ]


def test_both_sides_get_the_same_settings_and_transformers_its_own_python(tmp_path):
  (python := tmp_path / 'python').symlink_to(sys.executable)
  flags = command.parse(['--rows=3', '--remat', f'--transformers_python={python}'])
  ours, theirs = (stage.command for stage in all_stages(flags, tmp_path)[-2:])
  assert (ours[0], theirs[0]) == (sys.executable, str(python)) and '--device=cuda' in theirs
  assert ours[3] == theirs[3]
  settings = json.loads((tmp_path / ours[3]).read_text())
  assert (settings['GLOBAL_BATCH_SIZE'], settings['CHECKPOINT_POLICY']) == (3, 'save_nothing')


def timed(seconds, **more):
  figures = {'step_seconds': seconds, 'tokens_per_second': 1000 / seconds, 'compile_seconds': 9}
  return Outcome('passed', '', 1, figures | {'peak_bytes': 2**31, 'losses': [7], **more})


@pytest.mark.parametrize('not_tuned', [[], ['experts: plain']])
def test_the_tables_give_the_ratio_and_flag_a_path_that_is_not_tuned(not_tuned):
  outcomes = {
    'granite-ours': timed(0.1, mfu=0.25, kernels=['experts: some path'], not_tuned=not_tuned),
    'granite-transformers': timed(0.4, kernels=[]),
    'qwen3-ours': timed(0.2, mfu=None, kernels=[], not_tuned=[]),
    'qwen3-transformers': Outcome('failed', 'out of memory', 1),
  }
  assert report.ratios(outcomes) == {'granite': 0.25}
  text = report.render({'machine': {'device': 'H100'}, 'rehearsal': False}, outcomes)
  rows = [' '.join(line.split()) for line in text.splitlines()]
  assert 'granite ours 0.1 10,000 25.0% 2.00 GiB 9.0 7.000 0.25' in rows
  assert 'qwen3 ours 0.2 5,000 - 2.00 GiB 9.0 7.000 -' in rows
  assert 'granite, ours: experts: some path' in rows and 'REHEARSAL' not in text
  assert ('NOT ON THE TUNED PATH' in text) == bool(not_tuned)


@pytest.mark.slow
def test_the_whole_rehearsal(tmp_path):
  pytest.importorskip('transformers')
  argv = [sys.executable, '-m', 'benchmarks.gpu', '--toy', '--profile', f'--output={tmp_path}']
  ended = subprocess.run(argv, cwd=machine.ROOT, capture_output=True, text=True)
  assert ended.returncode == 0, ended.stdout + ended.stderr
  saved = json.loads((tmp_path / 'results.json').read_text())
  assert saved['rehearsal'] and 'REHEARSAL' in ended.stdout
  assert [name for name, one in saved['stages'].items() if one['status'] == 'passed'] == STAGES
  assert all((tmp_path / f'{name}.log').read_text() for name in STAGES)
  for model in ('granite', 'qwen3'):
    ours, theirs = (
      saved['stages'][f'{model}-{side}']['result'] for side in ('ours', 'transformers')
    )
    assert saved['ratios'][model] == ours['step_seconds'] / theirs['step_seconds']
    assert (ours['parameters'], ours['tokens']) == (theirs['parameters'], theirs['tokens'])
    assert ours['losses'] == pytest.approx(theirs['losses'], rel=0.02)
    assert ours['mfu'] is None and ours['kernels']
    assert list((tmp_path / f'{model}-profile').rglob('*.xplane.pb'))
