"""Reads config.json fields with type checks, and tracks the unread ones so none is ignored."""

from collections.abc import Mapping
from typing import Any, cast

from paxml_moe.config import values
from paxml_moe.errors import UserError


class Settings:
  """A config's fields, with defaults. `unread` has the fields that no caller has asked for."""

  def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    self.given, self.defaults = given, defaults
    self._asked: set[str] = set()

  def get(self, name: str, kind: Any = Any) -> Any:
    """The field's value, checked against the type `kind`. None if absent and without a default."""
    self._asked.add(name)
    return values.convert(name, self.given.get(name, self.defaults.get(name)), kind)

  def size(self, name: str, otherwise: int | None = None) -> int:
    """A field that must be a positive integer. If `otherwise` is given, it replaces a null."""
    value = self.get(name, values.Size if otherwise is None else values.Size | None)
    return value or cast(int, otherwise)

  def require(self, name: str, *implemented: Any) -> None:
    """Raises unless the field is null or has one of the `implemented` values."""
    if (value := self.get(name)) is not None and value not in implemented:
      raise UserError(
        f'{name}={value!r} is not implemented, only {" or ".join(map(repr, implemented))}.'
      )

  @property
  def asked(self) -> set[str]:
    """The names that callers have asked for, whether or not the config has them."""
    return set(self._asked)

  @property
  def unread(self) -> dict[str, Any]:
    return {name: value for name, value in self.given.items() if name not in self._asked}
