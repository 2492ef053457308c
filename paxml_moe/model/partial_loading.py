"""Loads a few of a model's weights, such as its tables, without reading the others."""

import contextlib
import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jax.sharding import NamedSharding

from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import WeightSource
from paxml_moe.model.model import Weights


def load_only(
  paths: Collection[str],
  source: WeightSource | None,
  blueprint: Blueprint,
  shardings: Mapping[str, NamedSharding],
) -> Weights | None:
  """These weights of the source. None if it can load only whole models, or if there is none."""
  if (source := _ignoring_unused(source)) is None:
    return None
  wanted = dataclasses.replace(blueprint.without(blueprint.weights.keys() - paths), mtp_prefixes=())
  with _quietly():  # The source would report all the weights that this does not read.
    return source.load(wanted, {path: shardings[path] for path in wanted.weights})


def _ignoring_unused(source: Any) -> Any:
  """The source, with its check for unused weights turned off. None if it has no such switch."""
  if hasattr(source, 'allow_unused'):
    return dataclasses.replace(source, allow_unused=['*'])
  inner = hasattr(source, 'source') and _ignoring_unused(source.source)
  return dataclasses.replace(source, source=inner) if inner else None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
  before = logging.root.manager.disable
  logging.disable(max(before, logging.WARNING))
  try:
    yield
  finally:
    logging.disable(before)
