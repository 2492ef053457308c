"""Job folders that earlier releases wrote. make_old_job.py adds one."""

import json
import pathlib
import shutil

import pytest

from paxml_moe.jobs.checkpoint import FORMAT_VERSION
from paxml_moe.launcher import main
from tests.jobs import harness, make_old_job


@pytest.mark.parametrize('version', range(1, FORMAT_VERSION + 1))
def test_a_job_of_every_format_resumes_with_the_losses_it_would_have_had(version, capsys):
  shutil.copytree(harness.HERE / 'old_jobs' / f'format_{version}', '.', dirs_exist_ok=True)
  (step,) = harness.saved_steps('job')
  assert main.main(make_old_job.ARGUMENTS) == 0
  assert f'Resuming after step {step}.' in capsys.readouterr().out

  expected = json.loads(pathlib.Path('expected.json').read_text())
  for row, wanted in zip(harness.metrics('job'), expected, strict=True):
    assert {name: row[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)
