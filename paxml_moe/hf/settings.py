"""The fields of a config.json, read so that none goes unnoticed."""

from collections.abc import Mapping
from typing import Any, cast

from paxml_moe.config import values
from paxml_moe.errors import UserError


class Settings:
  """A config's fields over their defaults. It remembers which were asked for."""

  def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    self.given, self.defaults = given, defaults
    self._asked: set[str] = set()

  def get(self, name: str, kind: Any = Any) -> Any:
    """The field as the annotation `kind`. One with no default is None when it is left out."""
    self._asked.add(name)
    return values.convert(name, self.given.get(name, self.defaults.get(name)), kind)

  def size(self, name: str, otherwise: int | None = None) -> int:
    """A positive integer. With `otherwise`, the field may be null."""
    value = self.get(name, values.Size if otherwise is None else values.Size | None)
    return value or cast(int, otherwise)

  def require(self, name: str, *implemented: Any) -> None:
    """Refuses a field that is set to anything else."""
    if (value := self.get(name)) is not None and value not in implemented:
      raise UserError(
        f'{name}={value!r} is not implemented, only {" or ".join(map(repr, implemented))}.'
      )

  @property
  def unread(self) -> dict[str, Any]:
    return {name: value for name, value in self.given.items() if name not in self._asked}
