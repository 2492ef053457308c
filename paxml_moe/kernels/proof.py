"""Verifies an accelerator's tuned kernels against the plain path, where they first run."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import logging
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.errors import RunError
from paxml_moe.kernels import backend, precision
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.paths import Path, Use
from paxml_moe.system import host, processes

_log = logging.getLogger(__name__)
# Relative L2 errors. Two sound kernels differ by a few roundings to bfloat16, of 0.002 each.
_TOLERANCES = {'overall': 0.02, 'in one row': 0.1}
_LIBRARIES = ('jax', 'libtpu', 'tokamax')  # And all whose names start so, such as JAX's plugins.


class Trial:
  """One use's tuned path beside its plain one, on a small job. Make it on the run's mesh."""

  def __init__(self, use: Use, target: Backend, xla_flags: Mapping[str, Any]) -> None:
    self._use, self._target, self._xla_flags = use, target, dict(xla_flags)
    self.path = use.path(target)
    self._plain = use.path(dataclasses.replace(target, plain=frozenset({self.path.kernel})))
    self._job, self.shapes = use.trial(target)

  @functools.cached_property
  def record(self) -> pathlib.Path:
    """The file that exists once this very trial has passed."""
    flags = sorted(self._xla_flags.items()), *map(os.environ.get, ('XLA_FLAGS', 'LIBTPU_INIT_ARGS'))
    devices = self._target.device_kind, self._target.interpret
    facts = repr((self._use, self.shapes, devices, flags, _software()))
    return host.cache_folder() / 'proved' / hashlib.sha256(facts.encode()).hexdigest()

  def run(self) -> str | None:
    """What is wrong with the tuned path, if anything is."""
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32) for shape in self.shapes]
    expected = self.jit(self._plain)(*inputs)
    try:
      actual = jax.device_get(self.jit(self.path)(*inputs))
    except Exception as error:  # Whatever a kernel or its compiler raises, the remedy is the same.
      return f'failed ({type(error).__name__}: {str(error).strip().splitlines()[0]})'
    errors = list(map(_errors, jax.tree.leaves(actual), jax.tree.leaves(expected)))
    for (where, tolerance), worst in zip(_TOLERANCES.items(), np.max(errors, axis=0), strict=True):
      if not worst <= tolerance:
        return f'differs from the plain path by {worst:.2g} {where}'
    return None

  def jit(self, path: Path) -> Any:
    def job(*inputs: jax.Array) -> Any:
      with backend.use(self._target), precision.true_float32(self._target):
        return self._job(path.code, *inputs)

    return jax.jit(job, compiler_options=self._xla_flags)


def prove(trials: Sequence[Trial]) -> None:
  """Runs the trials that have not passed here before. All processes must call this together."""
  for trial in trials:
    # All or none, since processes on GPUs share the work of compiling.
    if all(processes.gather(trial.record.exists())):
      continue
    _log.info('Checking the %s kernel against the plain path, once.', trial.path.kernel)
    if fault := next(filter(None, processes.gather(trial.run())), None):
      raise RunError(
        f'On these devices, the tuned {trial.path.kernel} kernel ({trial.path.name}) {fault}. '
        f'To run without it, add --fdl.PLAIN_KERNELS={trial.path.kernel}.'
      )
    try:
      trial.record.parent.mkdir(parents=True, exist_ok=True)
      trial.record.touch()
    except OSError as error:
      _log.warning('The check passed, but will be made again next time: %s', error)


def _errors(actual: Any, expected: Any) -> tuple[float, float]:
  """Relative L2 errors of the array and of its worst row. A small row counts as a typical one."""
  actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
  errors, sizes = (np.square(x).sum(-1, dtype=np.float64) for x in (actual - expected, expected))
  overall, worst = errors.sum() / sizes.sum(), np.max(errors / np.maximum(sizes, sizes.mean()))
  return overall**0.5, worst**0.5


@functools.cache
def _software() -> tuple[list[tuple[str, str]], str]:
  """The releases of JAX and its kernel libraries, and a digest of our own kernels."""
  installed = ((one.name or '', one.version) for one in importlib.metadata.distributions())
  sources = sorted(pathlib.Path(__file__).parent.rglob('*.py'))
  ours = hashlib.sha256(b''.join(map(pathlib.Path.read_bytes, sources))).hexdigest()
  return sorted(one for one in installed if one[0].startswith(_LIBRARIES)), ours
