"""Captures a JAX profile of chosen steps."""

import contextlib
import logging
from collections.abc import Iterator

import jax
from etils import epath

from paxml_moe.errors import UserError
from paxml_moe.trainer.monitor import Monitor

_log = logging.getLogger(__name__)


class Profiler(contextlib.ExitStack):
  """Profiles those of `steps` that are still `to_run`. Leaving it ends a profile that is open."""

  def __init__(self, steps: range | None, to_run: range, folder: epath.Path) -> None:
    super().__init__()
    self._folder, self._steps = folder, range(0)
    if steps is not None:
      if steps.stop > to_run.stop:
        raise UserError(
          f'--profile_steps goes to step {steps.stop - 1}, but the last is {to_run.stop - 1}.'
        )
      self._steps = range(max(steps.start, to_run.start), steps.stop)
      if not self._steps:
        _log.warning('Nothing is profiled: the run is already past --profile_steps.')

  @contextlib.contextmanager
  def around(self, step: int, monitor: Monitor) -> Iterator[None]:
    if step not in self._steps:
      yield
      return
    if step == self._steps[0]:
      with monitor.paused():
        self._start()
    with jax.profiler.StepTraceAnnotation('train', step_num=step):
      yield
    if step == self._steps[-1]:
      with monitor.paused():
        self.close()

  def _start(self) -> None:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host, and bury the devices' work.
    self.callback(_log.info, 'The profile is in %s.', self._folder / 'plugins' / 'profile')
    self.enter_context(jax.profiler.trace(str(self._folder), profiler_options=options))
