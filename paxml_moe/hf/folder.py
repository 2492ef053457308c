"""Finds a Hugging Face model's files, in a folder or on the hub."""

from typing import Any

from paxml_moe.errors import UserError, prefixed
from paxml_moe.storage import Path, hub
from paxml_moe.utils import nesting

CONFIG = 'config.json'
GENERATION_CONFIG = 'generation_config.json'


class ModelFolder:
  """A model given as a folder, as a repository on the hub, or as just a config .json file."""

  def __init__(self, name: str, knob: str = 'HF_MODEL') -> None:
    self.name, self._knob = name, knob
    self._path = Path.of(name)
    self.config_only = self._path.is_file()
    self.on_hub = not self._path.exists()

  @property
  def revision(self) -> str | None:
    """The hub commit that this process reads files from. None if the model is not on the hub."""
    return hub.revision(self.name) if self.on_hub else None

  def find(self, file: str) -> Path | None:
    """The path of one of the model's files, or None if it is absent. Hub files are downloaded."""
    if self.config_only:
      return self._path if file == CONFIG else None
    if not self.on_hub:
      return path if (path := self._path / file).is_file() else None
    return hub.find(self._knob, self.name, file, 'a hub name, a folder or a config .json file')

  def read_json(self, file: str) -> dict[str, Any] | None:
    if (path := self.find(file)) is None:
      return None
    with prefixed(f'Cannot read {path} as JSON:', OSError, ValueError):
      content = nesting.parse_json(path.read_bytes())
    if not isinstance(content, dict):
      raise UserError(f'{path} must hold a JSON object.')
    return content
