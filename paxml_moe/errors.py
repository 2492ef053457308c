"""Errors that the launcher reports as a short message instead of a traceback."""

import contextlib
import difflib
import operator
from collections.abc import Iterable, Iterator

MAX_INT32 = 2**31 - 1  # The bound on sizes and steps, which devices hold as int32.
_FULL_DISK_SIGNS = ('No space left on device', 'Disk quota exceeded', 'File too large')


class UserError(Exception):
  """A mistake in a flag, a config or an input file. The launcher exits with status 2."""


class RunError(Exception):
  """A failure with a known cause that is not the user's mistake. The launcher exits with 1.

  Attributes:
    result: Any partial result, which `--json` still writes.
  """

  def __init__(self, message: str, result: object = None) -> None:
    super().__init__(message)
    self.result = result


class StoppedError(RunError):
  """A run was told to stop by a signal, and has saved."""


@contextlib.contextmanager
def prefixed(prefix: str, *kinds: type[Exception]) -> Iterator[None]:
  """Turns an error from this block into a `UserError` whose message begins with `prefix`.

  It catches errors of these `kinds`, or by default a `UserError`.
  """
  caught: tuple[type[Exception], ...] = kinds or (UserError,)
  try:
    yield
  except caught as error:
    reason = str(error).removeprefix(f'[Errno {getattr(error, "errno", None)}] ')
    raise UserError(f'{prefix} {reason}') from (error if kinds else None)


@contextlib.contextmanager
def explaining_write_errors(path: object, *kinds: type[Exception]) -> Iterator[None]:
  """Turns an `OSError`, or a library's error of these `kinds`, into a one-line `RunError`."""
  caught: tuple[type[Exception], ...] = (OSError, *kinds)
  try:
    yield
  except caught as error:
    text = f'{error} {error.__cause__ or ""}'.strip()
    sign = next((sign for sign in _FULL_DISK_SIGNS if sign in text), None)
    cause = f'the disk is full ({sign})' if sign else text.partition('\n')[0][:300]
    raise RunError(
      f'Cannot write {path}: {cause}. Every finished checkpoint is intact. Once that is fixed, '
      'the same command resumes.'
    ) from error


def root_cause(error: BaseException) -> BaseException:
  return error if error.__cause__ is None else root_cause(error.__cause__)


def one_line(error: BaseException) -> str:
  """The error's root cause as one line, without the advice that libraries wrap it in."""
  return ' '.join(str(cause := root_cause(error)).split())[:200] or type(cause).__name__


def suggest(word: str, choices: Iterable[str]) -> str:
  """A sentence that names the choices nearest to `word`, or all of them if none is near."""
  by_lowercase = {str(choice).lower(): str(choice) for choice in choices}
  nearest = difflib.get_close_matches(str(word).lower(), by_lowercase, n=3)
  if nearest:
    return f'Did you mean {" or ".join(by_lowercase[match] for match in nearest)}?'
  return f'Choose from: {", ".join(sorted(by_lowercase.values()))}.'


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
  """Raises a `UserError` unless `value` is one of `choices`."""
  choices = list(choices)
  if value not in choices:
    raise UserError(f'Unknown {what} {value!r}. {suggest(str(value), map(str, choices))}')


def check_range(
  what: str,
  value: float | None,
  *,
  above: float | None = None,
  at_least: float | None = None,
  at_most: float | None = None,
) -> None:
  """Raises a `UserError` unless `value` is None or within the bounds."""
  bounds = [
    ('above', above, operator.gt),
    ('at least', at_least, operator.ge),
    ('at most', at_most, operator.le),
  ]
  for words, bound, holds in bounds:
    if value is not None and bound is not None and not holds(value, bound):
      raise UserError(f'{what} must be {words} {bound}, not {value}.')
