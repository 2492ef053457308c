"""Experiments: classes whose upper-case knobs configure a model, its data and its training."""

import functools
import importlib
import pkgutil


@functools.cache
def register_all() -> None:
  """Imports every module here, and so registers the built-in experiments."""
  for module in pkgutil.walk_packages(__path__, f'{__name__}.'):
    importlib.import_module(module.name)
