"""Makes the launcher's messages and errors speak of Python's arguments, and not of flags."""

import contextlib
import logging
import re
from collections.abc import Iterator

from paxml_moe.config import trust, values
from paxml_moe.errors import RunError, StoppedError, UserError
from paxml_moe.launcher import console, flags, main

_VALUE = r"""(?:=("[^"]*"|\[[^]]*\]|\{[^}]*\}|\S*[^\s.,;:)]))?"""
_FLAG = re.compile(rf'(?<![\w/-])--(fdl\.[\w.\[\]]*[\w\]]|[a-z_]+)(?![\w-]){_VALUE}')
_PHRASES = {
  'he same command': 'he same call',
  '--trust_code (in Python, trust_code=True)': '--trust_code',
}
_ARGUMENTS = {'exp': 'experiment', 'output': 'folder', 'output_dtype': 'dtype'}
_METHODS = {'train': 'train', 'eval': 'evaluate', 'decode': 'sample'}
_METHODS |= {name: name for name in ('chat', 'score', 'export', 'experts')}


@contextlib.contextmanager
def from_python(verbose: bool = False, trust_code: bool = False) -> Iterator[None]:
  """Surrounds each call. It shows warnings, and if `verbose` the launcher's whole log."""
  level = logging.INFO if verbose else logging.WARNING
  try:
    with console.borrowed(level, reworded), trust.granted(trust_code), main.explaining_crashes():
      yield
  except (UserError, RunError) as error:
    link: BaseException | None = error
    while link is not None:  # A traceback prints the errors that led to this one too.
      if isinstance(link, UserError | RunError):
        link.args = (reworded(str(link)),)
      link = link.__cause__ or link.__context__
    if isinstance(error, StoppedError):  # So that a loop over runs ends, whatever it catches.
      raise KeyboardInterrupt(str(error)) from None
    if isinstance(error, UserError):  # The package's own frames would only bury the message.
      raise UserError(str(error)) from error.__cause__
    raise


def reworded(message: str) -> str:
  """Spells each flag as an argument: --fdl.SEED=1 as SEED=1, and --mini as mini=True."""
  for theirs, ours in _PHRASES.items():
    message = message.replace(theirs, ours)
  return _FLAG.sub(_as_argument, message)


def _as_argument(match: re.Match[str]) -> str:
  name, text = match.groups()
  if name == 'mode' and text:
    return f'{_METHODS[text]}()' if text in _METHODS else f"the launcher's {text} mode"
  if not (name.startswith('fdl.') or flags.is_known(name)):
    return match[0]  # It is another program's flag, or a user's text.
  argument = _ARGUMENTS.get(name, name.removeprefix('fdl.'))
  if text is None:
    return f'{argument}=True' if flags.is_switch(name) else argument
  return f'{argument}={values.parse(text.strip(chr(34)))!r}'
