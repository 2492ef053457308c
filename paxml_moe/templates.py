"""Templates: Fiddle configs that a layer holds for its children, and builds when it runs."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import fiddle as fdl

Template = Any
"""A Fiddle config that builds a Linen module, or a module that is already built."""

_TEMPLATE_SUFFIXES = ('_tpl', '_tpls')
_IN_IDENTITY = 'in_identity'


def template(builder: Callable[..., Any], **settings: Any) -> Any:
  """Declares a field whose default is a config of `builder`, made anew for each instance."""
  return dataclasses.field(default_factory=lambda: fdl.Config(builder, **settings))


def run_setting(**default: Any) -> Any:
  """A field that does not affect what the weights mean, such as a tile size or an init std.

  A run may resume, and a model be exported, whatever its value. The arguments are those of
  `dataclasses.field`.
  """
  return dataclasses.field(**default, metadata={_IN_IDENTITY: False})


def model_setting(**default: Any) -> Any:
  """A field that may not change on a resume, even if a parent class calls it a `run_setting`."""
  return dataclasses.field(**default, metadata={_IN_IDENTITY: True})


def is_run_setting(config: fdl.Buildable, name: str) -> bool:
  """Whether a field of a config is a `run_setting`. A subclass overrides its parents."""
  for holder in filter(dataclasses.is_dataclass, getattr(fdl.get_callable(config), '__mro__', ())):
    if (field := holder.__dataclass_fields__.get(name)) is None:
      continue
    if _IN_IDENTITY in field.metadata:
      return not field.metadata[_IN_IDENTITY]
    if holder.__module__.startswith(('flax.', 'praxis.')):
      # Flax and Praxis fields cannot be declared with `run_setting`, so recognize by name the ones
      # that may change on a resume: initializers and the compute dtype.
      return name.endswith('_init') or name == 'fprop_dtype'
  return False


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


def is_built_in(thing: Any) -> bool:
  return getattr(thing, '__module__', '').startswith('paxml_moe.')
