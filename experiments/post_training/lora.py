"""LoRA, for any model that is made of the shared layers."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import fiddle as fdl

from paxml_moe.config import knobs, tree
from paxml_moe.config.values import Amount
from paxml_moe.errors import UserError
from paxml_moe.experiments.post_training import lora_targets
from paxml_moe.experiments.post_training.lora_targets import DEFAULT_TARGETS, Targets
from paxml_moe.experiments.training import LanguageModelExperiment, as_list
from paxml_moe.hf import formats, peft
from paxml_moe.jobs import lora_tokens
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.warm_start import CheckpointWeights
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.templates import instantiate


class LoraTraining(LanguageModelExperiment):
  """The mixin that LORA_RANK or LORA_FROM adds to an experiment."""

  LORA_ALPHA: Amount = 8.0  # A LoRA update is scaled by LORA_ALPHA / LORA_RANK.
  # attention, mlp (shared experts too), experts, router, embeddings, or names such as q_proj.
  LORA_TARGETS: list[str] | str = list(DEFAULT_TARGETS)
  LORA_DROPOUT: Amount = 0.0  # In training, the share of each adapter's inputs that is zeroed.

  @property
  def LORA_TOKENS(self) -> list[int]:
    """Ids whose embedding and head rows train. By default, those of new or untrained tokens."""
    size, added = getattr(self, 'VOCAB_SIZE', 0), self.ADDED_TOKENS * (self.conventions > 2)
    loaded: Collection[int] = self._peft_folder.tokens if self._peft_folder else ()
    if self.LORA_FROM and not self._peft_folder:
      loaded = lora_tokens.recorded_at(JobFolder(self.LORA_FROM).path) or ()
    return sorted({*range(max(size - added, 0), size), *loaded})

  def task(self) -> fdl.Config[Any]:
    task = super().task()
    task.model = self.with_adapters(task.model)
    task.train.initial_adapters, task.frozen_dtype = self.initial_adapters(), self.FROZEN_DTYPE
    return task

  def validate(self) -> None:
    super().validate()
    if self.LORA_DROPOUT and self.OBJECTIVE in ('dpo', 'grpo', 'gspo'):
      raise UserError(
        f'OBJECTIVE={self.OBJECTIVE} compares log-probabilities with those of a reference or a '
        'sampler, which has no dropout, and would take the noise for learning. Set LORA_DROPOUT=0.'
      )

  def with_adapters(self, model: fdl.Config[Any]) -> fdl.Config[Any]:
    if not (self.LORA_RANK or self._peft_folder):
      raise UserError(f'LORA_FROM={self.LORA_FROM} is not a PEFT folder, so LORA_RANK must be set.')
    tree.fill_defaults(model := tree.unshared(model))
    model = tree.unshared(model)  # `fill_defaults` may give several layers the same template.
    # Tracing takes time, so only published names, which need the model's weights, ask for it.
    base = functools.cache(lambda: Blueprint.of(instantiate(model), self.MAX_SEQ_LEN))
    targets = Targets.named(
      as_list(self.LORA_TARGETS),
      model,
      lambda: peft.projections(formats.for_experiment(self), base()),
    )
    rank, named = self.LORA_RANK, targets.low_rank
    if self._peft_folder:
      needs = peft.needs_of(self._peft_folder, formats.for_experiment(self), base())
      rank = rank or needs.rank
      if knobs.is_default(type(self), 'LORA_TARGETS'):
        targets = dataclasses.replace(targets, low_rank=needs.low_rank, full_rank=needs.full_rank)
    if self.LORA_DROPOUT and not (targets.low_rank or targets.groups - {'embeddings'}):
      raise UserError('LORA_DROPOUT has no effect, as all of LORA_TARGETS train whole.')
    settings = {'rank': rank, 'alpha': self.LORA_ALPHA, 'dropout': self.LORA_DROPOUT}
    targets.add_to(model, settings)
    if named:
      lora_targets.check_adapted(named, Blueprint.of(instantiate(model), self.MAX_SEQ_LEN))
    if tables := lora_targets.frozen_tables(model):
      lora_targets.train_rows(tables, self.LORA_TOKENS)
    return model

  def initial_adapters(self) -> fdl.Config[Any] | None:
    if self.LORA_FROM is None:
      return None
    if self._peft_folder:
      model_type = formats.for_experiment(self).model_type
      return fdl.Config(peft.PeftAdapters, self.LORA_FROM, model_type, seed=self.SEED)
    return fdl.Config(CheckpointWeights, path=self.LORA_FROM)

  def earlier_job(self) -> str | None:
    return self.LORA_FROM if self.LORA_FROM and not self._peft_folder else super().earlier_job()

  def mini(self) -> dict[str, Any]:
    small = {'LORA_FROM': None, 'LORA_RANK': min(self.LORA_RANK or 4, 4)}
    return super().mini() | small | {'LORA_TOKENS': []}

  @functools.cached_property
  def _peft_folder(self) -> peft.AdapterFolder | None:
    name = self.LORA_FROM
    return peft.AdapterFolder(name) if name and peft.is_adapter(name) else None
