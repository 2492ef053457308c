"""Walks a model's tree of templates, whose nodes are configs or modules that are already built."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import fiddle as fdl
from flax import linen as nn

from paxml_moe.templates import Template
from paxml_moe.utils.scopes import Scoped

reused = Scoped[list[Template] | None](None)
"""Receives the templates that layers share, which cannot be seen once the layers are stacked."""


def builder_of(tpl: Template) -> Any:
  """The class or function that a template calls, or the class of a module that is built."""
  return fdl.get_callable(tpl) if isinstance(tpl, fdl.Buildable) else type(tpl)


def walk(node: Any) -> Iterator[Template]:
  """Every config and every module in a tree, parents first."""
  if _is_template(node):
    yield node
  for child in _children(node).values():
    yield from walk(child)


def with_settings(node: Any, settings: Mapping[str, Any]) -> Any:
  """Copies a tree, and sets every field that `settings` names, at any depth, to the given value."""
  if not (children := _children(node)):
    return node
  children = {
    name: settings[name] if name in settings else with_settings(child, settings)
    for name, child in children.items()
  }
  if isinstance(node, fdl.Buildable):
    return fdl.copy_with(node, **children)
  if _is_template(node):
    return dataclasses.replace(node, **children)
  return children if isinstance(node, dict) else type(node)(children.values())


def note_reuse(blocks: Sequence[Template]) -> None:
  """Adds to `reused` each template object that several of these blocks share."""
  earlier: set[int] = set()

  def shared(node: Any) -> list[Template]:
    if _is_template(node) and id(node) in earlier:
      return [node]
    return [tpl for child in _children(node).values() for tpl in shared(child)]

  if (found := reused.get()) is not None:
    for block in blocks:
      found += shared(block)
      earlier.update(map(id, walk(block)))


def _is_template(node: Any) -> bool:
  return isinstance(node, fdl.Buildable | nn.Module)


def _children(node: Any) -> dict[Any, Any]:
  if isinstance(node, fdl.Buildable):
    return {name: x for name, x in fdl.ordered_arguments(node).items() if isinstance(name, str)}
  if _is_template(node):
    names = (field.name for field in dataclasses.fields(node) if field.init)
    return {name: getattr(node, name) for name in names if name != 'parent'}
  if type(node) in (list, tuple):
    return dict(enumerate(node))
  return node if type(node) is dict else {}
