"""A branch goes on from its trunk's checkpoint, in a folder of its own."""

import json
import pathlib
import shutil

import numpy as np
import pytest

from paxml_moe.launcher import main
from tests.jobs.harness import (
  HERE,
  checkpoint,
  contents,
  launch,
  metrics,
  saved_steps,
  steps_logged,
)


def test_a_branch_with_no_change_repeats_its_trunk(baseline):
  before = contents(baseline)
  flags = ['--job_log_dir=branch', f'--branch_from={checkpoint(baseline, 3)}']
  assert main.main([*flags, '--noenable_summary_writer', '--cpu_devices=1']) == 0
  assert metrics('branch') == metrics(baseline)
  assert [row['tokens_seen'] for row in metrics('branch')] == [8 * 16 * n for n in range(1, 10)]
  assert contents(baseline) == before and not pathlib.Path('branch/config_changes.txt').exists()
  assert json.loads(pathlib.Path('branch/trunk.json').read_text())['step'] == 3


@pytest.mark.slow
def test_a_cooldown_equals_a_run_that_was_planned_so(baseline):
  shutil.copytree(baseline, 'trunk')
  knobs = {'LR_SCHEDULE': 'wsd', 'DECAY_STEPS': 4, 'MIN_LR': 0.0004, 'NUM_TOKENS': 10 * 8 * 16}
  branching = f'--branch_from={checkpoint("trunk", 6)}'
  assert 'jumps' not in launch('cooled', branching, **knobs).err
  launch('planned', **knobs)
  assert metrics('cooled') == metrics('planned')
  rates = [row['learning_rate'] for row in metrics('cooled')[5:]]
  np.testing.assert_allclose(rates, [0.002, 0.0016, 0.0012, 0.0008, 0.0004], rtol=1e-6)
  assert 'rate jumps' in launch('abrupt', branching, **knobs | {'DECAY_STEPS': 6}).err

  shutil.rmtree('trunk')
  assert 'Nothing is left to train' in launch('cooled', branching, **knobs).out
  launch('cooled', **knobs | {'NUM_TOKENS': 11 * 8 * 16})
  assert saved_steps('cooled')[-1] == 11


@pytest.mark.slow
def test_a_branch_skips_the_batches_that_its_trunk_skips(baseline):
  shutil.copytree(baseline, 'trunk')
  launch('trunk', '--skip_batches=7-8')
  launch('branch', f'--branch_from={checkpoint("trunk", 3)}')
  assert metrics('branch')[6:] == metrics('trunk')[6:] != metrics(baseline)[6:]


@pytest.mark.slow
def test_a_branch_has_its_own_identity_for_metric_writers():
  noting = f'--exp={HERE / "tiny.py"}:Noting'
  launch('trunk', noting, NUM_TRAIN_STEPS=3)
  launch('branch', noting, '--branch_from=trunk', NUM_TRAIN_STEPS=5)
  notes = [json.loads(line) for line in pathlib.Path('notebook.jsonl').read_text().splitlines()]
  trunk, branch = (value for key, value in notes if key == 'run')
  assert trunk != branch
  hparams = [value for key, value in notes if key == 'hparams'][1]
  assert (hparams['trunk_run_id'], hparams['trunk_step']) == (trunk, 3)


@pytest.mark.slow
def test_a_wrong_branch_is_refused_and_loses_nothing(baseline):
  shutil.copytree(baseline, 'other')
  before, third = contents('other'), f'--branch_from={checkpoint(baseline, 3)}'
  assert 'holds a job already' in launch('other', third, status=2).err
  assert 'holds a job already' in launch('other', '--branch_from=other', status=2).err
  assert contents('other') == before
  gone = f'--branch_from={checkpoint(baseline, 4)}'
  assert 'steps 3, 6, 9' in launch('branch', gone, status=2).err
  assert 'would have no steps' in launch('branch', f'--branch_from={baseline}', status=2).err
  refusal = launch('branch', third, status=2, NUM_EXPERTS=2).err
  assert f'{checkpoint(baseline, 3)} was trained with another model' in refusal
  assert not saved_steps('branch') and not steps_logged('branch')
  launch('branch', third)
  assert metrics('branch') == metrics(baseline)
  assert 'is a branch of' in launch('branch', '--branch_from=other', status=2).err
