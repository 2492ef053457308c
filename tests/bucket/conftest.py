"""These tests use gs://, so they run only where nothing but the loopback address can be reached."""

import os
import pathlib
import uuid

import pytest

from tests.bucket.service import BUCKET, Service
from tests.jobs.conftest import _in_a_folder_with_data, baseline, start, start_two  # noqa: F401


@pytest.fixture(scope='session')
def _service():
  routes = pathlib.Path('/proc/net/route')
  if not os.environ.get('PAXML_MOE_LOOPBACK_ONLY') or len(routes.read_text().splitlines()) > 1:
    pytest.skip('not run: it needs the network namespace that `make test-bucket` makes')
  with Service() as service:
    os.environ['STORAGE_EMULATOR_HOST'] = service.address
    yield service


@pytest.fixture(autouse=True)
def bucket(_service):
  _service.faults, _service.requests = [], []
  return _service


@pytest.fixture
def url():
  """Of a folder that is this test's own."""
  return f'gs://{BUCKET}/{uuid.uuid4().hex[:8]}'
