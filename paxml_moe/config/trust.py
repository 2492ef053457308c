"""The evidence on which the code that a job folder names may be imported.

A folder's config files are signed with a key that stays in its user's home folder. So a signature
shows that this user launched the job, and nobody else can forge one.
"""

import ast
import contextlib
import hashlib
import hmac
import json
import os
import pathlib
import secrets
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from paxml_moe.utils.scopes import Scoped

SIGNATURES = 'signatures'
is_granted = Scoped(False)


def granted(trust_code: bool) -> contextlib.AbstractContextManager[bool]:
  """With `trust_code`, trusts every job folder read in this block, including a teacher's."""
  return is_granted.set_to(trust_code or is_granted.get())


def signature(content: Mapping[str, Any]) -> str | None:
  """This user's signature of a file's JSON. None if there is no key, and none can be made."""
  try:
    return _signature(content, _key() or _new_key())
  except OSError:
    return None


def is_signed(content: Mapping[str, Any]) -> bool:
  key, listed = _key(), content.get(SIGNATURES)
  return bool(key) and isinstance(listed, list) and _signature(content, key) in listed


def running_script() -> str | None:
  return getattr(sys.modules['__main__'], '__file__', None)


def has_main_guard(script: str) -> bool:
  try:
    statements = ast.parse(pathlib.Path(script).read_bytes()).body
  except (OSError, SyntaxError):
    return True  # Importing an unreadable script fails too, and with a better error.
  tests = (ast.unparse(statement.test) for statement in statements if isinstance(statement, ast.If))
  return any('__name__' in test and "'__main__'" in test for test in tests)


def _signature(content: Mapping[str, Any], key: bytes) -> str:
  signed = {name: value for name, value in content.items() if name != SIGNATURES}
  return hmac.new(key, json.dumps(signed, sort_keys=True).encode(), hashlib.sha256).hexdigest()


def _key_file() -> pathlib.Path:
  # The signing key is not kept in the cache folder, which users may delete or share.
  home = os.environ.get('XDG_STATE_HOME') or os.path.expanduser('~/.local/state')
  return pathlib.Path(home, 'paxml_moe', 'signing_key')


def _key() -> bytes:
  try:
    return _key_file().read_bytes()
  except OSError:
    return b''


def _new_key() -> bytes:
  file = _key_file()
  file.parent.mkdir(parents=True, exist_ok=True)
  with tempfile.NamedTemporaryFile(dir=file.parent) as draft:  # Created readable only by its owner.
    draft.write(secrets.token_hex(32).encode())
    draft.flush()
    os.fsync(draft.fileno())
    with contextlib.suppress(FileExistsError):  # If launches race, the first one's key is kept.
      os.link(draft.name, file)
  if not (key := _key()):
    raise OSError(f'{file} is empty')
  return key
