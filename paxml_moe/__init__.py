"""Mixture-of-experts language models in JAX, in the manner of Pax and Praxis."""

import importlib
import pathlib
from typing import TYPE_CHECKING, Any

from paxml_moe.hardware import host

if TYPE_CHECKING:
  from paxml_moe.api.loading import load
  from paxml_moe.api.model import Model
  from paxml_moe.api.training import Run, train

__all__ = ['Model', 'Run', 'load', 'train']
_MODULES = {'Model': 'model', 'load': 'loading', 'Run': 'training', 'train': 'training'}

# A checkout keeps layers/, tasks/ and experiments/ beside this package; a wheel has them inside.
_package = pathlib.Path(__file__).resolve().parent
if not (_package / 'layers').is_dir():
  __path__.append(str(_package.parent))

host.prepare_environment()


def __getattr__(name: str) -> Any:
  """Imports the Python interface on first use, so that the launcher starts without JAX."""
  if name == 'report':
    return importlib.import_module(f'{__name__}.report')
  if name not in _MODULES:
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
  return getattr(importlib.import_module(f'{__name__}.api.{_MODULES[name]}'), name)
