"""Gives every test eight CPU devices, a quick compiler and a cache folder of its own."""

import gc
import os
import tempfile

import pytest

from paxml_moe.system import host

gc.set_threshold(200_000, 20, 50)  # JAX's caches grow to millions of objects, which never die.
host.favor_compile_time()
host.start_cpu_devices(8)  # Now, so that no test's --cpu_devices can make them fewer.


@pytest.fixture(autouse=True, scope='session')
def cache_folder():
  with tempfile.TemporaryDirectory() as folder:
    os.environ['PAXML_MOE_CACHE'] = folder
    yield folder


@pytest.fixture(scope='session')
def oracle():
  """transformers, for the slow tests."""
  from tests.families import oracle

  return oracle
