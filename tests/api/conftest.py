import contextlib

import pytest

import paxml_moe
from tests.api.small import RECORDS, Small


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


@pytest.fixture(scope='session')
def trained(tmp_path_factory):
  """A run of six steps on records in memory, and what its callback was given."""
  rows = []
  with contextlib.chdir(tmp_path_factory.mktemp('api')):
    knobs = {'TRAIN_DATA': RECORDS, 'EVAL_SPLIT': 0.2}
    return paxml_moe.train(Small, 'job', callbacks=[rows.append], cpu_devices=1, **knobs), rows
