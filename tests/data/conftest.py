"""Gives each test its own working folder, index cache and log."""

import pytest

from paxml_moe.data import cache, records


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
  (tmp_path / 'work').mkdir()
  monkeypatch.chdir(tmp_path / 'work')
  monkeypatch.setenv(cache.ENVIRONMENT_VARIABLE, str(tmp_path / 'cache'))
  records.notify.cache_clear()
