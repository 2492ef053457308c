"""LoRA, for any model that is made of the shared layers."""

from collections.abc import Iterator
from typing import Any

import fiddle as fdl

from paxml_moe.config import tree
from paxml_moe.config.values import Amount
from paxml_moe.errors import UserError, check_choice
from paxml_moe.experiments.training import LanguageModelExperiment, as_list
from paxml_moe.hf import formats, peft
from paxml_moe.jobs.warm_start import CheckpointWeights
from paxml_moe.layers.attention.indexer import Indexer
from paxml_moe.layers.combinators import Gated
from paxml_moe.layers.feed_forward import GatedMlp
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.lora import ExpertLora, Lora
from paxml_moe.layers.moe.mixture import MixtureOfExperts

_TARGETS = ('attention', 'mlp', 'experts')


class LoraTraining(LanguageModelExperiment):
  """The mixin that LORA_RANK or LORA_FROM adds to an experiment."""

  LORA_ALPHA: Amount = 8.0  # A LoRA update is scaled by LORA_ALPHA / LORA_RANK.
  LORA_TARGETS: list[str] | str = list(_TARGETS)  # attention, mlp (shared experts too), experts.

  def task(self) -> fdl.Config[Any]:
    task = super().task()
    task.model = self.with_adapters(task.model)
    task.train.initial_adapters, task.frozen_dtype = self.initial_adapters(), self.FROZEN_DTYPE
    return task

  def with_adapters(self, model: fdl.Config[Any]) -> fdl.Config[Any]:
    targets = as_list(self.LORA_TARGETS)
    for target in targets:
      check_choice('entry of LORA_TARGETS', target, _TARGETS)
    tree.fill_defaults(model := tree.unshared(model))
    model = tree.unshared(model)  # `fill_defaults` may give several layers the same template.
    places = [(kind, node) for kind, node in _places(model.stack_tpl) if kind in targets]
    lacking = [target for target in targets if target not in dict(places)]
    if not places or (lacking and set(targets) != set(_TARGETS)):
      raise UserError(f'LORA_TARGETS is {targets}, and the model has no {lacking} to adapt.')
    if not (self.LORA_RANK or peft.is_adapter(self.LORA_FROM or '')):
      raise UserError(f'LORA_FROM={self.LORA_FROM} is not a PEFT folder, so LORA_RANK must be set.')
    rank = self.LORA_RANK or peft.AdapterFolder(self.LORA_FROM or '').rank
    for kind, node in places:
      adapter = ExpertLora if kind == 'experts' else Lora
      node.lora_tpl = fdl.Config(adapter, rank=rank, alpha=self.LORA_ALPHA)
    return model

  def initial_adapters(self) -> fdl.Config[Any] | None:
    if self.LORA_FROM is None:
      return None
    if peft.is_adapter(self.LORA_FROM):
      model_type = formats.for_experiment(self).model_type
      return fdl.Config(peft.PeftAdapters, self.LORA_FROM, model_type, seed=self.SEED)
    return fdl.Config(CheckpointWeights, path=self.LORA_FROM)

  def mini(self) -> dict[str, Any]:
    return super().mini() | {'LORA_FROM': None, 'LORA_RANK': min(self.LORA_RANK or 4, 4)}


def _places(node: Any, kind: str | None = None) -> Iterator[tuple[str, Any]]:
  """Yields (LORA_TARGETS entry, template) for each layer to adapt, skipping routers and gates."""

  def is_a(layer: type) -> bool:
    built = fdl.get_callable(node) if isinstance(node, fdl.Buildable) else None
    return isinstance(built, type) and issubclass(built, layer)

  if is_a(Linear) and kind:
    yield kind, node
  if is_a(MixtureOfExperts):
    yield 'experts', node
  kind = 'mlp' if is_a(GatedMlp) else kind
  for step, child in () if is_a(Indexer) else tree.children(node):
    is_router = step == '.router_tpl' or (is_a(Gated) and step == '.linear_tpl')
    if not is_router:
      yield from _places(child, 'attention' if step == '.mixer_tpl' else kind)
