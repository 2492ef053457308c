import json
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock
from xml.etree import ElementTree

import fiddle as fdl
import pytest

from paxml_moe.config.job import Overrides
from paxml_moe.experiments.transformer import DenseTransformer
from paxml_moe.layers.attention.rope import Rope
from paxml_moe.sweep.families import family_of
from paxml_moe.sweep.features import feature
from paxml_moe.sweep.features.declaration import FEATURES
from paxml_moe.sweep.runs import RunChecks, assert_agrees
from paxml_moe.sweep.subject import Subject
from tests.sweep import planted, traces
from tests.sweep.designs import check_experiment

ROOT = pathlib.Path(__file__).parents[2]
NO_GOLDENS = Overrides({'SEED': 1})


def failures(experiment, tier='quick', overrides=None, **options):
  results = check_experiment(experiment, tier, overrides, **options)
  return {result.check: result.detail for result in results if not result.passed}


def test_a_doubled_expert_gradient_is_caught():
  found = failures(planted.DoubledExpertGradient, overrides=NO_GOLDENS)
  assert list(found) == ['losses'] and 'experts.down: off by 1.0e+00' in found['losses']


@pytest.mark.parametrize(
  'beside, tolerance', [([], 0.1), pytest.param(['fp8_matmuls'], 1, marks=pytest.mark.slow)]
)
def test_a_negated_gradient_of_one_expert_fails_a_bfloat16_run(beside, tolerance):
  checks = RunChecks(Subject(planted.NegatedExpertGradient, Overrides()))
  outcome = checks.check(['ring', 'expert', 'bfloat16', *beside])
  blamed = re.findall(r'^(\S+): off by', outcome.detail, re.M)
  assert not outcome.passed and blamed == [f'layers.{n}.ffn.experts.down[7]' for n in (0, 1)]
  assert float(re.findall(r'more than (\S+):', outcome.detail)[0]) <= tolerance


@pytest.mark.slow
def test_a_lost_auxiliary_loss_is_caught():
  found = failures(planted.LostAuxLoss, overrides=NO_GOLDENS)
  assert list(found) == ['losses'] and 'router.kernel' in found['losses']


def test_an_unused_weight_is_caught():
  found = failures(planted.UnusedWeight, overrides=NO_GOLDENS)
  assert list(found) == ['connected'] and 'layers.1.ffn_norm.spare' in found['connected']


@pytest.mark.slow
def test_a_changed_default_is_caught_in_the_config_and_in_the_losses(tmp_path, monkeypatch):
  assert not failures(planted.Sound, goldens=str(tmp_path), update_goldens=True)
  monkeypatch.setattr(planted.Sound, 'ROPE_THETA', 100.0, raising=False)
  found = failures(planted.Sound, goldens=str(tmp_path))
  assert set(found) == {'config', 'losses'}
  assert f'{Rope.__name__}(theta=10000.0' in found['config'] and '(theta=100.0' in found['config']


def only(*names):
  return mock.patch.dict(FEATURES, {name: FEATURES[name] for name in names}, clear=True)


def test_a_feature_that_an_experiment_cannot_take_fails_alone():
  class OnlyAdam(DenseTransformer):
    def optimizer(self):
      return fdl.copy_with(super().optimizer(), beta2=0.99)

  subject = Subject(OnlyAdam, NO_GOLDENS)
  with only('adafactor', 'upcycling', 'ring', 'expert'):
    assert {'adafactor', 'ring'} <= family_of(subject, '').features.keys()
    outcome = RunChecks(subject).check(['adafactor'])
  assert not outcome.passed and 'beta2' in outcome.detail


@pytest.mark.slow
def test_the_full_tier_cuts_a_failed_run_down_to_find_the_feature():
  with only('ring', 'ring_3d', 'overflow', 'fsdp', 'expert', 'tensor', 'auto', 'accumulation'):
    results = list(check_experiment(planted.DoubledExpertGradient, 'full', NO_GOLDENS))
  found = {result.check: result.detail for result in results if not result.passed}
  assert set(found) == {'losses', 'ring'} and 'run has ring, expert.' in found['ring']
  assert {'ring_3d', 'overflow', 'tensor'} <= {result.check for result in results}


@pytest.mark.parametrize(
  'ignored',
  [
    ('rounding', 'zero1', 'remat', 'unrolled', 'overflow', 'token_chunks', 'expert_chunks'),
    pytest.param(('names', 'offload', 'prefetch', 'fp8_matmuls'), marks=pytest.mark.slow),
    pytest.param(('int8_matmuls',), marks=pytest.mark.slow),
  ],
  ids=','.join,
)
def test_a_setting_that_is_ignored_is_caught_although_the_results_are_right(ignored):
  checks = RunChecks(Subject(planted.Deaf, Overrides()))
  run, expected = checks.make(names := ['data', 'expert', 'ring', 'bfloat16', *ignored])
  assert_agrees(names, run, expected)
  assert checks.without_effect(names, run).keys() == set(ignored)
  assert {name for name in names if not traces.has_acted(name, run)} == set(ignored)


@pytest.mark.slow
def test_a_feature_of_ones_own_joins_by_declaring_itself():
  with only('ring', 'fsdp', 'expert', 'tensor', 'auto'):  # Those that `modes` needs.

    @feature(other_result={'NORM_EPSILON': 0.5})
    def blunt_norms(run):
      """No run shows this."""
      return 'bluntness' in run.metrics

    found = failures(planted.Sound, 'full', NO_GOLDENS)
  assert list(found) == ['blunt_norms'] and found['blunt_norms'].endswith('No run shows this.')
  assert 'in a run of ring, fsdp, expert, tensor, auto, blunt_norms' in found['blunt_norms']


def sweep_command(folder, names):
  lines = ['from paxml_moe.experiment_registry import register', 'from tests.sweep import planted']
  lines += [f'@register\nclass {name}(planted.{parent}): pass' for name, parent in names.items()]
  (folder / 'mine.py').write_text('\n'.join(lines))
  files = ['--exp=mine.py', '--json=out.json', '--junit=out.xml']
  return [sys.executable, ROOT / 'main.py', '--mode=sweep', *files]


@pytest.mark.slow
def test_the_command_goes_on_after_crashes_and_writes_its_reports(tmp_path):
  command = sweep_command(tmp_path, {'A': 'Crashing', 'B': 'Raising', 'C': 'Raising'})
  done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
  results = json.loads((tmp_path / 'out.json').read_text())
  assert done.returncode == 1 and '| experiment | config' in done.stdout
  assert [row['detail'] for row in results if row['experiment'] == 'A'] == [
    'The process that was checking it died.'
  ]
  reported = ElementTree.parse(tmp_path / 'out.xml').findall('.//testcase[@classname="C"]/failure')
  assert reported and all('a <broken> task' in failure.text for failure in reported)


@pytest.mark.slow
def test_a_stopped_sweep_resumes(tmp_path):
  command = [*sweep_command(tmp_path, {'A': 'Raising', 'B': 'Sound'}), '--update_goldens']
  environment = os.environ | {'PYTHONUNBUFFERED': '1'}
  with subprocess.Popen(
    command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, env=environment
  ) as first:
    assert any(line.startswith('A: FAILED') for line in first.stdout)
    first.kill()
  done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
  assert 'A: done before' in done.stdout and 'B: ok' in done.stdout
  assert (tmp_path / 'goldens/B.txt').exists()
