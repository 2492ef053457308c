"""A repository on the Hugging Face hub, at the one revision that this process first saw."""

import functools
import logging
import pathlib
import re
from http import HTTPStatus

from paxml_moe.errors import UserError
from paxml_moe.storage import retries
from paxml_moe.storage.paths import Path

_log = logging.getLogger(__name__)
NAME = re.compile(r'(?!.*\.(json|model)$)\w[\w.-]*(/[\w.-]+)?')
_revisions: dict[str, str] = {}


class NotOnHubError(UserError):
  """The hub could not give a file. The message is what the hub said."""


def revision(repository: str) -> str | None:
  return _revisions.get(repository)


def _status_of(error: BaseException) -> int | None:
  return getattr(getattr(error.__cause__ or error, 'response', None), 'status_code', None)


@functools.cache
def download(repository: str, file: str) -> Path | None:
  """A file's local path. None only if the hub has said, now or before, that it is absent."""
  import huggingface_hub
  import tenacity

  def is_transient(error: BaseException) -> bool:
    if (status := _status_of(error)) is not None:
      return status in retries.TRANSIENT_STATUSES
    cause = error.__cause__ or error
    # With no first answer, this is more likely a mistyped folder on a host with no network.
    is_transport = type(cause).__module__.startswith(('httpx', 'httpcore', 'requests'))
    return is_transport and repository in _revisions

  def attempt() -> str | None:
    pinned = revision(repository)
    try:
      return huggingface_hub.hf_hub_download(repository, file, revision=pinned)
    except huggingface_hub.errors.RemoteEntryNotFoundError:
      return None
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
      if pinned and _status_of(error) == HTTPStatus.NOT_FOUND:
        return None  # A mirror need not say whether the file or the repository is missing.
      if huggingface_hub.try_to_load_from_cache(repository, file, revision=pinned):
        return None  # The cache remembers that the hub had none.
      if not (pinned and huggingface_hub.constants.HF_HUB_OFFLINE):
        raise
      _log.warning('%s of %s is not in the offline cache, and counts as absent.', file, repository)
      return None

  try:
    path = tenacity.Retrying(**retries.policy(f'The hub, for {repository},', is_transient))(attempt)
  except retries.StorageError:
    raise
  except Exception as error:  # The client raises many kinds.
    raise NotOnHubError(str(error).strip().splitlines()[0]) from None
  if path is not None:
    _revisions.setdefault(repository, pathlib.Path(path).parents[file.count('/')].name)
  return None if path is None else Path.of(path)
