"""Templates: Fiddle configs that a layer holds for its children, and builds when it runs."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import fiddle as fdl

Template = Any
"""A config that builds a Linen module. A module that is already built does as well."""

_TEMPLATE_SUFFIXES = ('_tpl', '_tpls')


def template(builder: Callable[..., Any], **settings: Any) -> Any:
  """A field's default template. Every layer gets a config of its own."""
  return dataclasses.field(default_factory=lambda: fdl.Config(builder, **settings))


def added_field(**default: Any) -> Any:
  """A field that a released class gained later. `default` is as for `dataclasses.field`.

  It moves no positional argument. While it has its default it is left out of outlines and
  identities, so the golden files and checkpoints from before it still hold.
  """
  return dataclasses.field(**default, kw_only=True, metadata={'added': True})


def unused_additions(config: fdl.Buildable) -> set[str]:
  """The names of the config's `added_field`s that have their defaults."""
  builder, given = fdl.get_callable(config), fdl.ordered_arguments(config)
  return {
    field.name
    for field in (dataclasses.fields(builder) if dataclasses.is_dataclass(builder) else ())
    if field.metadata.get('added') and given.get(field.name) == _default_of(field)
  }


def _default_of(field: dataclasses.Field[Any]) -> Any:
  return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def instantiate(config: Any) -> Any:
  """Like `fdl.build`, but leaves the fields named `*_tpl` and `*_tpls` of dataclasses unbuilt."""
  if is_praxis(config):
    return sys.modules['praxis.pax_fiddle'].build(config)
  if isinstance(config, fdl.Config) and dataclasses.is_dataclass(fdl.get_callable(config)):
    arguments = {
      str(name): value if str(name).endswith(_TEMPLATE_SUFFIXES) else instantiate(value)
      for name, value in fdl.ordered_arguments(config).items()
    }
    return fdl.get_callable(config)(**arguments)
  if isinstance(config, fdl.Buildable):
    return fdl.build(config)
  if type(config) is dict:
    return {key: instantiate(value) for key, value in config.items()}
  return type(config)(map(instantiate, config)) if type(config) in (list, tuple) else config


def is_praxis(config: Any) -> bool:
  pax_fiddle = sys.modules.get('praxis.pax_fiddle')
  return pax_fiddle is not None and isinstance(config, pax_fiddle.Config)
