"""A repository on the Hugging Face hub, pinned to the revision that this process first saw."""

import errno
import functools
import logging
import os
import pathlib
import re
from http import HTTPStatus

from paxml_moe.errors import RunError, UserError, one_line, prefixed
from paxml_moe.storage import retries
from paxml_moe.storage.paths import Path

_log = logging.getLogger(__name__)
NAME = re.compile(r'(?!.*\.(json|model)$)\w[\w.-]*(/[\w.-]+)?')
_FIRST_CONTACT_SECONDS = 2
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)
_revisions: dict[str, str] = {}


class NotOnHubError(UserError):
  """The repository does not exist, this user may not read it, or the hub is unreachable."""


def revision(repository: str) -> str | None:
  return _revisions.get(repository)


def find(knob: str, name: str, file: str, forms: str) -> Path | None:
  """`download`, for a knob whose value `name` is no local path. `forms` are the values it takes."""
  problem = f'Cannot find {knob} {name!r}. Give {forms}. There is no such file or folder.'
  if not NAME.fullmatch(name):
    raise UserError(problem)
  with prefixed(f'{problem} As for the hub:', NotOnHubError):
    return download(name, file)


@functools.cache
def download(repository: str, file: str) -> Path | None:
  """A file's local path. None only if the repository is known not to have it."""
  import huggingface_hub
  import tenacity

  if repository not in _revisions:
    _check_reachable(repository, file)
  what = f'The hub, for {repository},'
  try:
    path = tenacity.Retrying(**retries.policy(what, _is_transient))(_download, repository, file)
  except retries.StorageError:
    raise
  except Exception as error:  # huggingface_hub's errors have no common base class.
    if _is_local(error):
      raise RunError(
        f'Cannot download {file} of {repository} to {huggingface_hub.constants.HF_HUB_CACHE}: '
        f'{one_line(error)}. HF_HOME can name another folder.'
      ) from None
    # A gated repository raises RepositoryNotFoundError too.
    is_refusal = isinstance(error, huggingface_hub.errors.RepositoryNotFoundError)
    if repository in _revisions and not is_refusal:
      raise RunError(f'Cannot download {file} of {repository}: {one_line(error)}') from None
    raise NotOnHubError(str(error).strip().splitlines()[0]) from None
  if path is not None:
    _revisions.setdefault(repository, pathlib.Path(path).parents[file.count('/')].name)
  return None if path is None else Path.of(path)


def _download(repository: str, file: str) -> str | None:
  import huggingface_hub

  pinned = revision(repository)
  cached = pinned and huggingface_hub.try_to_load_from_cache(repository, file, revision=pinned)
  if cached and not isinstance(cached, str):
    return None  # The file is cached as absent, but hf_hub_download would ask the hub again.
  try:
    return huggingface_hub.hf_hub_download(repository, file, revision=pinned)
  except huggingface_hub.errors.RemoteEntryNotFoundError:
    return None
  except huggingface_hub.errors.LocalEntryNotFoundError as error:
    if pinned and _status_of(error) == HTTPStatus.NOT_FOUND:
      return None  # A mirror's plain 404 is about the file, since the repository was found before.
    if huggingface_hub.try_to_load_from_cache(repository, file, revision=pinned):
      return None  # The file is cached as absent.
    if not (pinned and huggingface_hub.constants.HF_HUB_OFFLINE):
      raise
    _log.warning('%s of %s is not in the offline cache, and counts as absent.', file, repository)
    return None


def _check_reachable(repository: str, file: str) -> None:
  """Fails fast if the file is not cached and the hub is unreachable. The client takes 30 s.

  On a host with no network, the repository's name is probably a mistyped or moved local folder.
  """
  import huggingface_hub
  import tenacity

  tries = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_is_unanswered),
    wait=tenacity.wait_fixed(_FIRST_CONTACT_SECONDS / 4),
    stop=tenacity.stop_after_delay(_FIRST_CONTACT_SECONDS),
    reraise=True,
  )
  try:
    if not huggingface_hub.try_to_load_from_cache(repository, file):
      tries(huggingface_hub.get_hf_file_metadata, huggingface_hub.hf_hub_url(repository, file))
  except Exception as error:  # If the hub answered with an error, the download will report it.
    if _is_unanswered(error):
      raise NotOnHubError(f'It cannot be reached ({one_line(error)}).') from None


def _status_of(error: BaseException) -> int | None:
  return getattr(getattr(error.__cause__ or error, 'response', None), 'status_code', None)


def _is_unanswered(error: BaseException) -> bool:
  library = type(error.__cause__ or error).__module__
  return library.startswith(('httpx', 'httpcore', 'requests')) and _status_of(error) is None


def _is_local(error: BaseException) -> bool:
  """Whether the cache cannot be written. The Xet downloader gives errno only as text."""
  return _status_of(error) is None and any(os.strerror(code) in str(error) for code in _UNWRITABLE)


def _is_transient(error: BaseException) -> bool:
  """Whether to retry. Unknown errors count, since the Xet downloader raises generic types."""
  from huggingface_hub import errors

  if (status := _status_of(error)) is not None:
    return status in retries.TRANSIENT_STATUSES
  is_final = isinstance(error, errors.LocalEntryNotFoundError | errors.HFValidationError)
  return _is_unanswered(error) or not (is_final or _is_local(error))
