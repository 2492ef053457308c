"""Finds the layers that LORA_TARGETS names in a model's config, and gives them adapters."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import fiddle as fdl

from paxml_moe.config import tree
from paxml_moe.errors import UserError, check_choice, prefixed
from paxml_moe.hf.mapping import TensorLayout
from paxml_moe.hf.peft.names import is_low_rank
from paxml_moe.layers.attention.indexer import Indexer
from paxml_moe.layers.combinators import Gated
from paxml_moe.layers.embedding import Embedding, Head
from paxml_moe.layers.feed_forward import GatedMlp
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.lora import ExpertLora, Lora, TrainedRows
from paxml_moe.layers.moe.mixture import MixtureOfExperts
from paxml_moe.layers.moe.router import Router
from paxml_moe.layers.transformer import TransformerLm
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.weight_names import in_any_layer

DEFAULT_TARGETS = ('attention', 'mlp', 'experts')
_GROUPS = (*DEFAULT_TARGETS, 'router', 'embeddings')
_BY_NAME = 'by name'  # The group of the projections that only their published names select.


@dataclasses.dataclass(frozen=True)
class Targets:
  """What is to be adapted.

  Attributes:
    groups: Kinds of layer, such as 'attention', all of whose projections get LoRA.
    low_rank: The paths of further weights that get LoRA.
    full_rank: The paths of weights, such as tables and norms, that are trained in full.
  """

  groups: set[str]
  low_rank: set[str]
  full_rank: set[str]

  @classmethod
  def named(
    cls,
    entries: Sequence[str],
    model: fdl.Config[Any],
    published: Callable[[], Mapping[str, Sequence[TensorLayout]]],
  ) -> 'Targets':
    """Resolves the entries of LORA_TARGETS. `published` gives the model's tensors by name."""
    targets = cls({*entries} & {*_GROUPS}, set(), set())
    if names := [entry for entry in entries if entry not in _GROUPS]:
      with prefixed(f'LORA_TARGETS has {names[0]!r}, which is none of {", ".join(_GROUPS)}.'):
        tensors = published()
      for name in names:
        check_choice('entry of LORA_TARGETS', name, (*_GROUPS, *tensors))
        for tensor in _trainable(name, tensors[name]):
          paths = targets.low_rank if is_low_rank(tensor) else targets.full_rank
          paths.update(part.path for part in tensor.parts)
    present = {group for group, _ in _places(model.stack_tpl)}
    if 'embeddings' in entries and (tables := frozen_tables(model)):
      targets.full_rank.update(tables)
      present.add('embeddings')
    lacking = sorted(targets.groups - present)
    # A model need not have every default group, since those are there to suit all models.
    if targets.groups >= {*DEFAULT_TARGETS} and present & {*DEFAULT_TARGETS}:
      lacking = [group for group in lacking if group not in DEFAULT_TARGETS]
    if lacking or not entries:
      raise UserError(f'LORA_TARGETS is {list(entries)}, and the model has no {lacking} to adapt.')
    return targets

  def add_to(self, model: fdl.Config[Any], settings: Mapping[str, Any]) -> None:
    """Changes the model's config. `settings` are the fields of each LoRA template."""
    for group, node in _places(model.stack_tpl):
      if group in self.groups:
        node.lora_tpl = fdl.Config(ExpertLora if group == 'experts' else Lora, **settings)
    left = set(self.low_rank)
    for prefix, block in _blocks(model):
      left -= (paths := {path for path in left if path.startswith(prefix)})
      for group, node in _places(block):
        own = (path for path in paths if _may_hold(group, path))
        if (only := sorted(path.removeprefix(prefix) for path in own)) and group not in self.groups:
          adapter = ExpertLora if group == 'experts' else Lora
          node.lora_tpl = fdl.Config(adapter, only=tuple(only), **settings)
    if left or (self.full_rank and not _is_a(model, TransformerLm)):
      raise UserError(f'LoRA cannot reach {min(left or self.full_rank)} in this model.')
    if self.full_rank:
      model.full_rank = tuple(sorted({*map(in_any_layer, self.full_rank)}))


def _trainable(name: str, tensors: Sequence[TensorLayout]) -> list[TensorLayout]:
  """Those that the model does not itself keep from gradients, as it does buffers."""
  found = [one for one in tensors if all(part.spec.role == 'trained' for part in one.parts)]
  if not found:
    hint = ' An indexer learns only with INDEXER_LOSS_WEIGHT.' * ('indexer' in tensors[0].name)
    raise UserError(f'LORA_TARGETS has {name!r}, which gets no gradient in this model.{hint}')
  return found


def check_adapted(paths: Collection[str], adapted: Blueprint) -> None:
  """Raises for a matrix that a layer multiplies by on its own, with no `Linear` to take LoRA."""
  if left := sorted({*paths} - adapted.adapters.keys()):
    raise UserError(f'LoRA cannot reach {in_any_layer(left[0])}. Leave it out of LORA_TARGETS.')


def frozen_tables(model: fdl.Config[Any]) -> dict[str, fdl.Config[Any]]:
  """The templates of the embedding and of an untied head, by their table, unless it trains."""
  if not _is_a(model, TransformerLm):
    return {}
  tables = {'embedding.table': model.embedding_tpl} if _is_a(model.embedding_tpl, Embedding) else {}
  if _is_a(model.head_tpl, Head) and not model.head_tpl.tied:
    tables['head.table'] = model.head_tpl
  return {path: tpl for path, tpl in tables.items() if path not in model.full_rank}


def train_rows(tables: Mapping[str, fdl.Config[Any]], ids: Sequence[int]) -> None:
  for tpl in tables.values() if ids else ():
    tpl.lora_tpl = fdl.Config(TrainedRows, ids=tuple(sorted(set(ids))))


def _blocks(model: fdl.Config[Any]) -> Iterator[tuple[str, Any]]:
  """Yields each block's template, after the prefix of its weights' paths."""
  for stage, tpl in enumerate(getattr(model.stack_tpl, 'stage_tpls', ())):
    for block, block_tpl in enumerate(tpl.block_tpls):
      yield f'stack.stage_{stage}.block_{block}.', block_tpl


def _may_hold(group: str, path: str) -> bool:
  """Whether a layer of this group can own the weight. If not, its template is left alone."""
  marks = {'experts': '.experts.', 'router': '.router.', 'attention': '.mixer.'}
  if group in marks:
    return marks[group] in path
  return group == _BY_NAME or not any(mark in path for mark in marks.values())


def _is_a(node: Any, layer: type) -> bool:
  built = fdl.get_callable(node) if isinstance(node, fdl.Buildable) else None
  return isinstance(built, type) and issubclass(built, layer)


def _places(node: Any, group: str | None = None) -> Iterator[tuple[str, Any]]:
  """Yields (its group, its template) for each layer that can take LoRA."""
  if _is_a(node, Linear) and group:
    yield group, node
  if _is_a(node, MixtureOfExperts):
    yield 'experts', node
  if _is_a(node, Router):
    yield 'router', node
  group = 'mlp' if _is_a(node, GatedMlp) and group != _BY_NAME else group
  for step, child in tree.children(node):
    is_gate = _is_a(node, Gated) and step == '.linear_tpl'
    if is_gate or step == '.router_tpl' or _is_a(node, Indexer):
      yield from _places(child, _BY_NAME)
    else:
      yield from _places(child, 'attention' if step == '.mixer_tpl' else group)
