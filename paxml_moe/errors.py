"""Errors that the launcher reports as a short message instead of a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
  """A mistake in a flag, a config or an input file. The launcher exits with status 2."""


class RunError(Exception):
  """A failure with a known cause that is not the user's mistake. The launcher exits with 1."""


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
