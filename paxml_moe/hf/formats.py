"""`Format`, which maps a model family to its Hugging Face files, and the registry of formats."""

import abc
import importlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config.saved import SavedExperiment
from paxml_moe.errors import UserError, suggest
from paxml_moe.hf.adapter_layout import AdapterLayout
from paxml_moe.hf.mapping import EMBEDDING, Rule
from paxml_moe.hf.prediction_layout import PredictionLayout
from paxml_moe.hf.settings import Settings
from paxml_moe.hf.stored_layout import StoredLayout


class Format(abc.ABC):
  """The config fields and tensor names of one transformers `model_type`.

  Attributes:
    model_type: The `model_type` of the text model.
    known_as: The `model_type` to write in exports, if transformers lacks `model_type` itself.
    architecture: The name of the transformers class that runs the model.
    family: The experiment class whose knobs the config sets.
    fallback_for: A base class. Its subclasses that belong to no family export in this format.
    multimodal_type: The `model_type` of a multimodal config that nests this one as `text_config`.
    ties_outside: Whether `tie_word_embeddings` is read from that outer config.
    defaults: The values that transformers uses for fields that a config leaves out.
    aliases: Maps each alternative name of a field to its main name.
    inert: Fields that do not affect the model's output. An export keeps them.
    fixed: Fields for which only the given value is implemented. Every export writes them.
    embedding: The name of the embedding's tensor in a loaded transformers model.
    stored_prefixes: Maps the start of a name in `tensors` to the one that checkpoints have instead.
    prediction: The names of its multi-token-prediction tensors, if the family publishes any.
    peft_turns_experts: Whether PEFT stores the experts' LoRA factors swapped and transposed.
    adapters: How else PEFT and the serving engines treat its LoRA adapters.
    upcycled_as: The `model_type` to export as, once this dense model is upcycled to an MoE.
    forces_tokenizer: Whether `AutoTokenizer` ignores the class that the tokenizer's files name,
      and uses its own class for this `model_type`.
    stored: The tensors that its files hold in another form than the one that `tensors` maps.
    hashes_eos: Whether the text config's first `eos_token_id` can affect the model's output. It
      then yields neither to the outer config's nor, if `write` gives one, to the tokenizer's.
  """

  model_type: ClassVar[str]
  known_as: ClassVar[str | None] = None
  architecture: ClassVar[str]
  family: ClassVar[type[BaseExperiment]]
  fallback_for: ClassVar[type[BaseExperiment] | None] = None
  multimodal_type: ClassVar[str | None] = None
  ties_outside: ClassVar[bool] = True
  defaults: ClassVar[dict[str, Any]] = {}
  aliases: ClassVar[dict[str, str]] = {}
  inert: ClassVar[frozenset[str]] = frozenset()
  fixed: ClassVar[dict[str, Any]] = {}
  embedding: ClassVar[str] = EMBEDDING
  stored_prefixes: ClassVar[dict[str, str]] = {}
  prediction: ClassVar[PredictionLayout] = PredictionLayout(fields=())
  peft_turns_experts: ClassVar[bool] = False
  adapters: ClassVar[AdapterLayout] = AdapterLayout()
  upcycled_as: ClassVar[str | None] = None
  forces_tokenizer: ClassVar[bool] = False
  stored: ClassVar[StoredLayout] = StoredLayout()
  hashes_eos: ClassVar[bool] = False

  @abc.abstractmethod
  def read(self, config: Settings) -> dict[str, Any]:
    """Converts a config to knob values. A field that is neither read nor `inert` is an error."""

  @abc.abstractmethod
  def write(self, experiment: Any) -> dict[str, Any]:
    """Converts an experiment to config fields. The export checks that they give the same model."""

  def other_spellings(self, fields: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    """Redundant config fields, such as older spellings, with values that agree with `fields`.

    An export writes those that the base model's config, `source`, also had. Any other field that
    `read` uses and `write` omits could be out of date, so it is dropped if the model has changed.
    """
    return {}

  @abc.abstractmethod
  def tensors(self) -> Sequence[Rule]:
    """The rules that say which published tensor holds each of our weights."""

  def stored_name(self, name: str) -> str:
    """The name in a checkpoint, for a name in `tensors`."""
    return _with_new_prefix(name, self.stored_prefixes.items())

  def rule_name(self, name: str) -> str:
    """The name in `tensors`, for a name in a checkpoint."""
    return _with_new_prefix(name, ((new, old) for old, new in self.stored_prefixes.items()))

  def module_tensors(self) -> Sequence[Rule]:
    """The rules for a loaded transformers model, whose experts are fused. PEFT uses its names."""
    return [
      rule
      for rule in self.tensors()
      if '.experts.' not in rule.weights[0] or re.search(r'\.experts\.\w+$', rule.name)
    ]


def _with_new_prefix(name: str, changes: Iterable[tuple[str, str]]) -> str:
  return next((new + name.removeprefix(old) for old, new in changes if name.startswith(old)), name)


_F = TypeVar('_F', bound=type[Format])
_formats: dict[str, Format] = {}


def register(cls: _F) -> _F:
  """A class decorator that makes a format available for import and export."""
  if cls.model_type in _formats:
    raise UserError(f'The format of {cls.model_type} is registered twice.')
  _formats[cls.model_type] = cls()
  return cls


def registered() -> list[Format]:
  """All the formats, even if a script has imported only a family's templates."""
  importlib.import_module('paxml_moe.experiments').register_all()
  return list(_formats.values())


def for_model_type(model_type: Any) -> Format:
  for found in registered():
    if model_type is not None and model_type in (found.model_type, found.multimodal_type):
      return found
  raise UserError(f'Unknown model_type {model_type!r}. {suggest(model_type, _formats)}')


def for_experiment(experiment: BaseExperiment) -> Format:
  """The format of the nearest family among an experiment's parents."""
  for parent in type(experiment).__mro__:
    for found in registered():
      if parent in (found.family, found.fallback_for):
        is_upcycled = bool(getattr(experiment, 'UPCYCLE_EXPERTS', 0)) and found.upcycled_as
        return for_model_type(found.upcycled_as) if is_upcycled else found
  if isinstance(experiment, SavedExperiment):
    raise UserError("An export is described by a family's knobs, so --exp must name the class.")
  raise UserError(
    f'{type(experiment).__name__} belongs to no family that transformers supports. Those are '
    f'{", ".join(sorted(found.family.__name__ for found in registered()))}.'
  )
