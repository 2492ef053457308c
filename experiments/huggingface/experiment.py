"""The experiment that takes its architecture, weights and tokenizer from HF_MODEL."""

import contextlib
import functools
import logging
from typing import Any, ClassVar

import fiddle as fdl

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import knobs
from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError
from paxml_moe.experiment_registry import register
from paxml_moe.experiments.training import LanguageModelExperiment
from paxml_moe.hardware import host
from paxml_moe.hf.published import ModelConfig, PublishedFormats, PublishedModel, PublishedWeights

_log = logging.getLogger('paxml_moe.hf')

_MAX_DEFAULT_SEQ_LEN = 1024
_HASH_KNOBS = ('NGRAM_SEED', 'NGRAM_HEAD_ROWS')  # They only initialize buffers of Qwen4's n-grams.
# The HF_MODEL and the config that --mini and the sweep use when HF_MODEL is not set.
_BUILT_IN, _STAND_IN = '(built in)', {'model_type': 'qwen3_moe', 'norm_topk_prob': True}


@register(tags=['huggingface', 'laptop'])
class HuggingFace(LanguageModelExperiment):
  """The Hugging Face model that HF_MODEL names, with all the knobs of its family.

  Its config.json sets the knobs' defaults. A subclass or the command line can override them.
  Auxiliary losses and router bias updates are off unless set.
  """

  HF_MODEL: str | None = None  # A hub name, a model's folder, or a config .json for fresh weights.
  HF_WEIGHTS: bool = True  # Starts from the weights of HF_MODEL. False starts from random ones.
  HF_IGNORED_FIELDS: list[str] = []  # Fields of HF_MODEL's config.json to treat as absent.

  published: ClassVar[PublishedModel | None] = None

  def specialized(self) -> type[BaseExperiment]:
    name = None if self.HF_MODEL == _BUILT_IN else self.HF_MODEL
    published = PublishedModel(name, self.HF_IGNORED_FIELDS) if name else None
    config = published.config if published else ModelConfig(_STAND_IN)
    if config.nested:
      _log.warning('%s is multimodal. Only its text model is built.', self.HF_MODEL)
    values = config.knobs | (_run_defaults(published) if published else {})
    family = knobs.with_values(config.format.family, values, 'HF_MODEL')
    members = {'published': published, '__module__': type(self).__module__, '_origin': 'HF_MODEL'}
    return type(type(self).__name__, (type(self), family), members)

  def task(self) -> fdl.Config[Any]:
    if not self.HF_MODEL:
      raise UserError(
        f'{type(self).__name__} needs HF_MODEL: a hub name, a folder or a config .json file, as in '
        '--fdl.HF_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct.'
      )
    task = super().task()
    if self.published and knobs.origin_of_value(type(self), 'STOP_TOKENS') == 'HF_MODEL':
      task.decode.published_stops = self.STOP_TOKENS
    return task

  def initial_weights(self) -> fdl.Config[Any] | None:
    published, wanted = self.published, self.HF_WEIGHTS and self.INIT_FROM is None
    if not wanted or published is None or published.folder.config_only:
      # This look does not count as a use, so the knob is still reported if nothing is frozen.
      keeps_formats = object.__getattribute__(self, 'FROZEN_DTYPE') == 'published'
      if published and self.INIT_FROM is None and keeps_formats:
        return fdl.Config(PublishedFormats, self.HF_MODEL, self.HF_IGNORED_FIELDS, self.SEED)
      return super().initial_weights()
    streams = published.config.knobs.get('MHC_EXPANSION_RATE', 1)
    if streams != self.MHC_EXPANSION_RATE:
      has = f'{streams} mHC streams' if streams > 1 else 'no mHC'
      raise UserError(
        f'The weights of {self.HF_MODEL} have {has}, so they cannot be loaded with '
        f'MHC_EXPANSION_RATE={self.MHC_EXPANSION_RATE}. Set HF_WEIGHTS=False to train this '
        'architecture from fresh weights.'
      )
    for knob in _HASH_KNOBS if published.config.knobs.get('NGRAM_LAYERS') else ():
      if getattr(self, knob) != published.config.knobs[knob]:
        raise UserError(
          f'{knob} cannot change the weights of {self.HF_MODEL}, which hold their own hash. Leave '
          'it out, or set HF_WEIGHTS=False to train from fresh weights.'
        )
    weights = fdl.Config(PublishedWeights, self.HF_MODEL, self.HF_IGNORED_FIELDS)
    weights = self.with_allowances(weights)
    return fdl.copy_with(weights, seed=self.SEED) if self.MTP_DEPTH else weights

  def mini(self) -> dict[str, Any]:
    return super().mini() | self.stand_ins() | {'HF_WEIGHTS': False}

  def stand_ins(self) -> dict[str, Any]:
    return {} if self.HF_MODEL else {'HF_MODEL': _BUILT_IN}


def _run_defaults(published: PublishedModel) -> dict[str, Any]:
  longest = published.config.settings.size('max_position_embeddings')
  stop_tokens = functools.cache(functools.partial(_stop_tokens, published))
  values: dict[str, Any] = {
    'MAX_SEQ_LEN': min(longest, _MAX_DEFAULT_SEQ_LEN),
    # Another chat template ends its turns with other tokens than the published ones.
    'STOP_TOKENS': property(
      lambda self: None if self.CHAT_TEMPLATE else stop_tokens(self.TOKENIZER)
    ),
    'FPROP_DTYPE': property(_fastest_dtype),
  }
  if not published.folder.config_only:
    # Do not fall back to the `bytes` tokenizer: its ids mean nothing to pretrained weights.
    files = map(published.folder.find, ('tokenizer.json', 'tokenizer.model', 'spiece.model'))
    values['TOKENIZER'] = published.folder.name if any(files) else None
  return values


def _stop_tokens(published: PublishedModel, name: str | None) -> list[int] | None:
  """The model's stop ids, and the end-of-turn ids that a base model learns from chats."""
  stops = published.stop_tokens
  if stops and name not in (None, 'bytes'):
    # A broken tokenizer is reported later, by the input pipeline.
    with contextlib.suppress(UserError):
      tokenizer, size = tokenizers.load(name), published.config.knobs['VOCAB_SIZE']
      if tokenizer.has_chat_template or name != published.folder.name:
        stops = [token for token in dict.fromkeys(stops + tokenizer.stop_ids) if token < size]
  return stops


def _fastest_dtype(experiment: HuggingFace) -> str:
  return 'bfloat16' if experiment.TOPOLOGY or host.has_tpu() or host.has_gpu() else 'float32'
