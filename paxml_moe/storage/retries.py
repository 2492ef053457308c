"""Retries requests that fail with a transient error, for a bounded time."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

from paxml_moe.errors import RunError, UserError, one_line
from paxml_moe.hardware import host

_log = logging.getLogger(__name__)
_VARIABLE, _DEFAULT_SECONDS = 'PAXML_MOE_RETRY_SECONDS', 300
_TRIES_BEFORE_A_WARNING = 6
TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


class StorageError(RunError):
  """A service did not answer. That says nothing about the files in it."""


class RefusedError(UserError, PermissionError):
  """A request failed for a reason that no retry can fix, such as a missing permission."""


def policy(what: str, is_transient: Callable[[BaseException], bool]) -> dict[str, Any]:
  """The arguments of tenacity's `Retrying` or `AsyncRetrying`."""
  import tenacity

  seconds = host.number_in(_VARIABLE, _DEFAULT_SECONDS, 'a number of seconds')

  def warn(state: Any) -> None:
    if state.attempt_number == _TRIES_BEFORE_A_WARNING:
      cause = one_line(state.outcome.exception())
      _log.warning('%s does not answer (%s). Trying for up to %g s.', what, cause, seconds)

  def give_up(state: Any) -> NoReturn:
    raise StorageError(
      f'{what} has failed for {state.seconds_since_start:.0f} s '
      f'({one_line(state.outcome.exception())}). Run the same command again, or raise {_VARIABLE}.'
    ) from None

  return {
    'retry': tenacity.retry_if_exception(is_transient),
    'wait': tenacity.wait_random_exponential(0.2, max=min(30, seconds / 4)),
    'stop': tenacity.stop_after_delay(seconds),
    'before_sleep': warn,
    'retry_error_callback': give_up,
  }
