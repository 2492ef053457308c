"""These tests use gs://, so they run only where nothing but the loopback address can be reached."""

import os
import pathlib
import uuid

import pytest

from paxml_moe.storage import locate
from tests.bucket.hierarchy import Folders
from tests.bucket.service import BUCKET, Service
from tests.jobs.conftest import _in_a_folder_with_data, baseline, start, start_two  # noqa: F401


@pytest.fixture(scope='session')
def _service():
  routes = pathlib.Path('/proc/net/route')
  if not os.environ.get('PAXML_MOE_LOOPBACK_ONLY') or len(routes.read_text().splitlines()) > 1:
    pytest.skip('not run: it needs the network namespace that `make test-bucket` makes')
  with Service() as service:
    os.environ['STORAGE_EMULATOR_HOST'] = service.address
    os.environ['GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT'] = 'true'  # As it is with no emulator.
    yield service


@pytest.fixture(autouse=True)
def bucket(_service):
  _service.faults, _service.requests = [], []
  return _service


@pytest.fixture
def hierarchy(bucket, monkeypatch):
  """Gives the bucket a hierarchical namespace, for this process."""
  client, folders = locate(f'gs://{BUCKET}').fs, Folders(bucket)
  monkeypatch.setattr(bucket, 'folders', folders)
  monkeypatch.setattr(client, '_serves_control_api', lambda: True)
  monkeypatch.setattr(client, '_storage_control_client', folders)
  client.invalidate_storage_layout_cache()
  yield folders
  client.invalidate_storage_layout_cache()


@pytest.fixture
def url():
  """Of a folder that is this test's own."""
  return f'gs://{BUCKET}/{uuid.uuid4().hex[:8]}'
