"""Gives every test eight CPU devices, a quick compiler and a cache folder of its own."""

import os
import tempfile

import pytest

from paxml_moe import host  # Sets JAX's environment, so it comes first.

# isort: split
import jax

host.favor_compile_time()
jax.config.update('jax_num_cpu_devices', 8)
jax.devices()  # Starts the back end, so that no test's --cpu_devices can shrink it.


@pytest.fixture(autouse=True, scope='session')
def cache_folder():
  with tempfile.TemporaryDirectory() as folder:
    os.environ['PAXML_MOE_CACHE'] = folder
    yield folder
