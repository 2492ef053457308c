"""An experiment in whose process a collective is faulty, if the variable PLANTED says how."""

import os
import threading

import jax
from jax.experimental import io_callback, multihost_utils

from tests.jobs.tiny import Tiny

_psum_scatter = jax.lax.psum_scatter


def _never_starts(x, *args, **options):
  x = io_callback(lambda x: threading.Event().wait() and x, x, x)
  return _psum_scatter(x, *args, **options)


match os.environ.get('PLANTED'):
  case 'wrong':
    jax.lax.psum_scatter = lambda *args, **options: _psum_scatter(*args, **options).at[0, 0].add(1)
  case 'hang':
    jax.lax.psum_scatter = _never_starts
  case 'no network':
    multihost_utils.process_allgather = lambda _: threading.Event().wait()


class Faulty(Tiny):
  ICI_MESH_SHAPE = {'fsdp': -1}
