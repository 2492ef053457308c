"""Experiments: recipes that choose templates and sizes. They hold no maths of their own."""

import importlib
import pkgutil


def register_all() -> None:
  """Imports every module here, and so registers the built-in experiments."""
  for module in pkgutil.walk_packages(__path__, f'{__name__}.'):
    importlib.import_module(module.name)
