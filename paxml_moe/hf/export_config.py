"""Builds an export's config.json from the job's knobs, and from its base model's config if any."""

import contextlib
import json
import logging
import re
from typing import Any

import fiddle as fdl
from fiddle import daglish

from paxml_moe.config import knobs, tree
from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job
from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf import formats
from paxml_moe.hf.published import METADATA, ModelConfig

_log = logging.getLogger('paxml_moe.hf')

# Base-model fields that an export drops, because it is dequantized and ships no modeling code.
_DROPPED_FIELDS = frozenset(
  {'quantization_config', 'expert_dtype', 'auto_map', 'name_or_path', '_name_or_path'}
)


class ExportConfig:
  """The config.json for a job. Raises if transformers would build a different model from it.

  Attributes:
    format: The format that the job is exported in.
    depths: How many of the model's multi-token-prediction layers that format can store.
    fields: The config, without the tokenizer's fields and the multi-token-prediction fields.
    parsed: `fields`, parsed as they would be when the export is imported again.
  """

  def __init__(self, job: Job) -> None:
    self._experiment = experiment = job.experiment
    self.format = kind = formats.for_experiment(experiment)
    published = getattr(experiment, 'published', None)
    self._source: ModelConfig | None = published and published.config
    self.depths = min(len(getattr(job.task.model, 'mtp_tpls', ())), kind.prediction.most)
    with prefixed(f'{job.name} cannot be exported as {kind.architecture}.'):
      written = kind.write(experiment)
      self.fields: dict[str, Any] = self._with_source_fields(written) | {
        'architectures': [kind.architecture],
        'model_type': kind.known_as or kind.model_type,
      }
      self.parsed = ModelConfig(json.loads(json.dumps(self.fields)))
      self._check_same_computation(job.config.task.model)

  def prediction_fields(self, depths: int) -> dict[str, Any]:
    """The config fields that describe an export with `depths` multi-token-prediction layers."""
    if not (layout := self.format.prediction).fields:
      return {}
    fields = dict(self._source.prediction_fields) if self._source else {}
    for name, value in fields.items():
      if isinstance(value, bool):  # A boolean, such as `use_mtp`, turns MTP on or off.
        fields[name] = value and depths > 0
      elif isinstance(value, list):  # A list has an entry for each MTP layer.
        fields[name] = value[:depths]
    return self.with_aliases(fields | {layout.fields[0]: depths})

  def _with_source_fields(self, written: dict[str, Any]) -> dict[str, Any]:
    """Adds to `written` the base model's config fields that still hold, or can be updated."""
    kind, source = self.format, self._source
    fields = kind.fixed | written
    if source is None:
      return fields
    left_out = _DROPPED_FIELDS | source.tokenizer_fields.keys() | source.prediction_fields.keys()
    theirs = {name: value for name, value in source.settings.given.items() if name not in left_out}
    updated = kind.other_spellings(fields, source.settings.given)
    if source.format is not kind:  # An upcycled model loads with another transformers class.
      kept = {name for name in theirs if name in kind.inert or METADATA.fullmatch(name)}
      kept = {name for name in kept if not re.fullmatch(r'base_model_\w+_plan', name)}
    elif written == kind.write(knobs.with_values(kind.family, source.knobs, 'HF_MODEL')()):
      kept = set(theirs)  # No knob has changed the base model, so all its fields still hold.
      updated = {name: value for name, value in updated.items() if name in fields}
    else:
      unset = {name for name, value in theirs.items() if value is None}
      kept = unset | kind.inert | source.settings.unread.keys()
    return self.with_aliases(
      {name: value for name, value in theirs.items() if name in kept}
      | fields
      | {name: value for name, value in updated.items() if name in theirs}
    )

  def with_aliases(self, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields, and each again under any other name that the base model's config has for it."""
    used = self._source.aliases if self._source and self._source.format is self.format else {}
    return fields | {alias: fields[name] for alias, name in used.items() if name in fields}

  def _check_same_computation(self, model: fdl.Config[Any]) -> None:
    values = self.parsed.knobs | ({'MTP_DEPTH': self.depths} if self.depths else {})
    rebuilt: Any = knobs.with_values(self.format.family, values, 'the written config')()
    wanted = self._computation(rebuilt.model())
    if not (changes := tree.differences(self._computation(model), wanted)):
      return
    culprits = self._knobs_to_blame(rebuilt, wanted)
    raise UserError(
      (f'That class cannot express {" or ".join(culprits)}. ' if culprits else '')
      + f'It would compute something else, from {changes[0]}'
      + (f' (and {len(changes) - 1} more).' if len(changes) > 1 else '.')
    )

  def _knobs_to_blame(self, rebuilt: Any, wanted: dict[str, str]) -> list[str]:
    """The knobs that the format cannot express, as `NAME=value`, for the error message.

    A knob is blamed if taking its value from `rebuilt`, the experiment that the exported config
    describes, leaves the job's model with fewer differences from `wanted`.
    """

    def distance(settings: dict[str, Any]) -> int:
      changed: Any = knobs.with_values(type(self._experiment), settings, 'the written config')
      model = changed(self._experiment._count_devices).model()
      return len(tree.differences(self._computation(model), wanted))

    culprits, before = [], distance({})
    shared = rebuilt._knobs_read & set(knobs.names(type(self._experiment)))
    for name in sorted(shared):
      if (ours := getattr(self._experiment, name)) != (theirs := getattr(rebuilt, name)):
        # Trying one knob's value from `rebuilt` raises if it conflicts with the job's other knobs.
        with contextlib.suppress(UserError):
          if distance({name: theirs}) < before:
            culprits.append(f'{name}={ours!r}')
    return culprits

  def _computation(self, model: fdl.Config[Any]) -> dict[str, str]:
    """The settings that affect the logits, by path. LoRA and unexported MTP layers are ignored."""
    tree.fill_defaults(model := tree.unshared(model))
    for node, _ in list(daglish.iterate(model)):
      if isinstance(node, fdl.Buildable) and fdl.ordered_arguments(node).get('lora_tpl'):
        node.lora_tpl = None
    if further := getattr(model, 'mtp_tpls', ()):
      model.mtp_tpls = further[: self.depths]
    if not hasattr(getattr(model, 'stack_tpl', None), 'stage_tpls'):
      return model_identity(model)  # A user's own model or stack has no list of layers.
    # Compare layer by layer, since the grouping into scans also depends on training-only settings.
    stages = model.stack_tpl.stage_tpls
    layers = [block for stage in stages for block in list(stage.block_tpls) * stage.times]
    settings = model_identity(fdl.copy_with(model, stack_tpl=layers))
    return {path.replace('task.model.stack_tpl', 'layers'): text for path, text in settings.items()}


def warn_if_not_exportable(job: Job) -> None:
  """Warns before training if a fine-tuned or upcycled model could not be exported afterwards."""
  if getattr(job.experiment, 'published', None) or getattr(job.experiment, 'UPCYCLE_EXPERTS', 0):
    try:
      ExportConfig(job)
    except UserError as error:
      _log.warning('--mode=export will refuse the model that this run trains. %s', error)
