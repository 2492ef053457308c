"""The files of a model, wherever HF_MODEL says that they are."""

import posixpath
import re
from typing import Any

from paxml_moe.data import files
from paxml_moe.errors import UserError
from paxml_moe.system import nesting

CONFIG = 'config.json'
GENERATION_CONFIG = 'generation_config.json'

_HUB_NAME = re.compile(r'(?!.*\.json$)\w[\w.-]*(/[\w.-]+)?')


class ModelFolder:
  """A folder, a repository on the hub, or a lone config file that stands for a folder's config."""

  def __init__(self, name: str) -> None:
    self.name = name
    self.fs, self._path = files.locate(name)
    self.config_only = self.fs.isfile(self._path)
    self.on_hub = not self.fs.exists(self._path)
    if self.on_hub and not _HUB_NAME.fullmatch(name):
      raise self._not_found('There is no such file or folder.')

  def find(self, file: str) -> str | None:
    """The path of one of its files on `fs`, or None. A file on the hub is downloaded first."""
    if self.config_only:
      return self._path if file == CONFIG else None
    if self.on_hub:
      return self._download(file)
    path = posixpath.join(self._path, file)
    return path if self.fs.isfile(path) else None

  def read_json(self, file: str) -> dict[str, Any] | None:
    if (path := self.find(file)) is None:
      return None
    try:
      content = nesting.parse_json(self.fs.cat_file(path))
    except (OSError, ValueError) as error:
      raise UserError(f'Cannot read {path} as JSON: {error}') from None
    if not isinstance(content, dict):
      raise UserError(f'{path} must hold a JSON object.')
    return content

  def _download(self, file: str) -> str | None:
    import huggingface_hub

    try:
      return huggingface_hub.hf_hub_download(self.name, file)
    except huggingface_hub.errors.RemoteEntryNotFoundError:
      return None
    except Exception as error:  # The client raises many kinds.
      uncached = isinstance(error, huggingface_hub.errors.EntryNotFoundError)
      if uncached and file != CONFIG:
        return None  # Offline, where the cache is all that there is.
      said = str(error).strip().splitlines()[0]
      raise self._not_found(f'There is no such folder, and the hub said: {said}') from None

  def _not_found(self, reason: str) -> UserError:
    return UserError(
      f'Cannot find HF_MODEL {self.name!r}. Give a hub name, a folder or a config .json file. '
      f'{reason}'
    )
