"""Hugging Face tokenizers, read from their files with the `tokenizers` library alone."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import chat, records
from paxml_moe.data.tokenizers.base import Tokenizer, digest
from paxml_moe.data.tokenizers.reply_parser import ReplyParser
from paxml_moe.storage import Path, hub
from paxml_moe.utils import nesting

DEFINITION, CONFIG = 'tokenizer.json', 'tokenizer_config.json'
TOOL_TEMPLATE = 'additional_chat_templates/tool_use.jinja'
TEMPLATE_FILES = {'default': 'chat_template.jinja', 'tool_use': TOOL_TEMPLATE}
SETTINGS = ('special_tokens_map.json', CONFIG, *TEMPLATE_FILES.values())
_FORMS = 'bytes, a SentencePiece .model, a tokenizer.json, or a Hugging Face folder or name'

# Guesses at the end-of-text token, for a tokenizer.json that comes without settings to name it.
_USUAL_EOS = (
  '<|endoftext|>',
  '<|end_of_text|>',
  '</s>',
  '<eos>',
  '<|eos|>',
  '[eos]',
  '[sep]',
  '<|im_end|>',
)
_NAMED_IN_ORDER = [f'{name}_token' for name in ('bos', 'eos', 'unk', 'sep', 'pad', 'cls', 'mask')]
_TOKEN_OPTIONS = {'special', 'normalized', 'lstrip', 'rstrip', 'single_word'}
# Tokenizing needs about 100 times a text's size in memory, so a huge text is split between words.
_CHUNK_CHARS = 1 << 20
_BETWEEN_WORDS = re.compile(r'(?<=\w) (?=\w)')


def file_reader(
  name: str, knob: str = 'TOKENIZER', forms: str = _FORMS
) -> Callable[[str], bytes | None]:
  """A function that gives the content of the tokenizer's files by their usual names.

  If there is no such tokenizer, the error names the `knob` and the `forms` of value that it takes.
  """
  path = Path.of(name)

  def in_folder(folder: Path, file: str) -> bytes | None:
    return (folder / file).read_bytes() if (folder / file).is_file() else None

  if path.is_dir():
    return functools.partial(in_folder, path)
  if path.is_file():
    if path.name == DEFINITION:
      return functools.partial(in_folder, path.parent)
    return {DEFINITION if path.name.endswith('.json') else 'tokenizer.model': path.read_bytes()}.get
  return functools.partial(_from_hub, knob, forms, name)


def _from_hub(knob: str, forms: str, name: str, file: str) -> bytes | None:
  return path.read_bytes() if (path := hub.find(knob, name, file, forms)) else None


def parse_settings(*settings: bytes | None) -> tuple[dict[str, Any], dict[str, str]]:
  """The config and the chat templates by name, from the contents of the `SETTINGS` files."""
  tokens_map, config_file, *template_files = settings
  config = nesting.parse_json(tokens_map or '{}') | nesting.parse_json(config_file or '{}')
  return config, _template_sources(template_files, config)


class HuggingFaceTokenizer(Tokenizer):
  """A tokenizer.json, and the contents of the `SETTINGS` files beside it, or None for each."""

  _can_parse_special_tokens = True

  def __init__(
    self, name: str, with_declared: bool, content: bytes, *settings: bytes | None
  ) -> None:
    import tokenizers as library

    self.name = name
    try:
      original = library.Tokenizer.from_buffer(content)
      config, self.templates = parse_settings(*settings)
      self._config, self._named = config, _named_tokens(config)
      templates = ''.join(self.templates.values())
      declared = _declared_tokens(original, config, templates)
    except (ValueError, TypeError, AttributeError, KeyError) as error:
      raise errors.UserError(f'TOKENIZER {name} is not a valid tokenizer: {error}') from None
    original.no_padding()
    original.no_truncation()
    vocabulary = original.get_vocab()
    # The digest omits tokens that only the settings declare, as they change no other token's id.
    self.vocabulary_digest = digest(json.dumps(sorted(vocabulary.items())).encode())
    if not with_declared:
      lacking = (token.content for token in declared if token.content not in vocabulary)
      self.split_template_token = next((token for token in lacking if token in templates), None)
    elif declared:
      original.add_tokens(declared)
      vocabulary = original.get_vocab()
    self.vocab_size = max(vocabulary.values()) + 1
    # As in transformers, a token that the settings name is special, whatever tokenizer.json says.
    added = original.get_added_tokens_decoder().values()
    self._special = {token.content for token in added if token.special}
    bracketed = {token for token in self._named.values() if token.startswith(('<', '['))}
    forgotten = (bracketed & vocabulary.keys()) - self._special
    original.add_special_tokens(sorted(forgotten))
    self._special |= forgotten

    probe = original.encode('a')
    self.adds_bos = len(probe.ids) > 1 and probe.sequence_ids[0] is None
    self.bos_id = (
      probe.ids[0] if self.adds_bos else vocabulary.get(self._named.get('bos_token', ''))
    )
    by_lowercase = {token.lower(): token for token in sorted(self._special)}
    usual_eos = next((by_lowercase[token] for token in _USUAL_EOS if token in by_lowercase), '')
    self.eos_id = vocabulary.get(self._named.get('eos_token', usual_eos))
    self.config_adds_bos = config.get('add_bos_token') is True and self.bos_id is not None
    self.has_chat_template = 'default' in self.templates
    self.reads_date = 'strftime_now' in templates
    self.chat_date = datetime.datetime.now(datetime.UTC).date()
    self._spellings = chat.SpecialTokens(self._special)
    self._special_by_id = {vocabulary[token]: token for token in self._special}
    self.added_tokens = {at: one.content for at, one in original.get_added_tokens_decoder().items()}
    self.template_ids = frozenset(at for at, text in self.added_tokens.items() if text in templates)
    self._replies = ReplyParser(
      config.get('response_template'),
      self._spellings,
      lambda tag: tag in vocabulary or tag in templates,
    )
    self._templates: dict[object, chat.ChatTemplate] = {}
    self._decoder = original
    definition = _with_marked_specials(json.loads(original.to_str()), self._special)
    self._encoder = library.Tokenizer.from_str(json.dumps(definition))

  def has_tokens_of(self, other: Tokenizer) -> bool:
    return (
      isinstance(other, HuggingFaceTokenizer)
      and other._decoder.get_vocab().items() <= self._decoder.get_vocab().items()
    )

  @property
  def fingerprint(self) -> str:
    source = self.templates.get('default')
    template = f', chat template {digest(source.encode())}' if source else ''
    return super().fingerprint + template

  @property
  def stop_ids(self) -> list[int]:
    try:
      ends = self.chat_template().turn_ends if self.has_chat_template else []
    except errors.UserError as error:  # A broken template must not stop sampling from plain text.
      records.notify(f'Only the end of text stops a sample, because {error}')
      ends = []
    ids = [token for end in ends if (token := self._decoder.token_to_id(end)) is not None]
    return list(dict.fromkeys(super().stop_ids + ids))

  def encode(self, text: str) -> np.ndarray:
    text = text.replace(chat.SPECIAL, '')
    chunks = _chunks(self._spellings.mark(text) if self.parses_special_tokens else text)
    return np.concatenate([np.array(self._ids(part), np.int32) for part in chunks])

  def decode(self, ids: Iterable[int]) -> str:
    return self._decoder.decode([int(token) for token in ids if 0 <= token < self.vocab_size])

  def spell(self, ids: Iterable[int]) -> str:
    return self._decoder.decode([int(token) for token in ids if token < self.vocab_size], False)

  def reply_text(self, ids: Iterable[int]) -> str:
    return self._replies.plain(self._escaped(ids))

  def parse_reply(
    self, ids: Iterable[int], prompt: Iterable[int] = (), tools: Any = None
  ) -> dict[str, Any]:
    return self._replies.message(self._escaped(ids), self._escaped(prompt), tools)

  def _escaped(self, ids: Iterable[int]) -> str:
    runs = itertools.groupby(map(int, ids), self._special_by_id.get)
    return ''.join(
      name * len(list(run)) if name else self._replies.escaped(self.decode(run))
      for name, run in runs
    )

  def special_token_in(self, text: str) -> str | None:
    return None if self.parses_special_tokens else self._spellings.first_in(text)

  def chat_template(self, has_tools: bool = False) -> chat.ChatTemplate:
    name = 'tool_use' if has_tools and 'tool_use' in self.templates else 'default'
    key = (name, self.chat_date, self.parses_special_tokens)
    if key not in self._templates:
      if not (source := self.templates.get(name)):
        return super().chat_template()
      self._templates[key] = chat.ChatTemplate(source, self._special, self._named, *key[1:])
    return self._templates[key]

  def as_huggingface(self) -> tuple[str, dict[str, Any]]:
    usual = self.usual_config(self._decoder)
    lacking = {key: value for key, value in usual.items() if not self._config.get(key)}
    return self._decoder.to_str(), self._config | lacking

  def count_tokens(self, text: str) -> int:
    return len(self._ids(text))

  def _ids(self, text: str) -> list[int]:
    """The ids alone, which is faster than working out their offsets too."""
    return self._encoder.encode_batch_fast([text])[0].ids

  def encode_chat(self, rendering: chat.Rendering) -> tuple[np.ndarray, np.ndarray]:
    encoding = self._encoder.encode(rendering.text)
    starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
    in_reply = np.zeros(len(starts), bool)
    for start, end in rendering.find_replies():
      in_reply |= (ends > start) & (starts < end)
    return np.array(encoding.ids, np.int32), in_reply


# A run asks for its tokenizer many times, and a large one parses slowly.
load = functools.lru_cache(2)(HuggingFaceTokenizer)


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
  """The spellings of bos_token, eos_token and their like."""
  values = {key: value for key, value in config.items() if key.endswith('_token')}
  named = {key: v.get('content') if isinstance(v, dict) else v for key, v in values.items()}
  return {key: value for key, value in named.items() if isinstance(value, str)}


def _declared_tokens(tokenizer: Any, config: dict[str, Any], templates: str) -> list[Any]:
  """The `AddedToken`s that the settings have and tokenizer.json lacks, in transformers' order."""
  import tokenizers as library

  by_id = sorted((config.get('added_tokens_decoder') or {}).items(), key=lambda item: int(item[0]))
  declared = {
    entry['content']: {key: entry[key] for key in entry.keys() & _TOKEN_OPTIONS}
    for _, entry in by_id
  }
  named = _named_tokens(config)
  extra = config.get('extra_special_tokens') or config.get('additional_special_tokens') or []
  extra = extra.values() if isinstance(extra, dict) else extra
  special = [named[key] for key in _NAMED_IN_ORDER if key in named]
  special += [token['content'] if isinstance(token, dict) else token for token in extra]
  unknown = [
    token
    for token in special
    if token and token not in declared and tokenizer.token_to_id(token) is None
  ]
  # Many configs name a pad token that has no embedding. Add such tokens only if one is in use.
  if any(token in templates or token == named.get('eos_token') for token in unknown):
    declared |= {token: {'special': True} for token in unknown}
  present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
  return [
    library.AddedToken(token, **how) for token, how in declared.items() if token not in present
  ]


def _template_sources(files: Iterable[bytes | None], config: dict[str, Any]) -> dict[str, str]:
  """The chat templates by name: those in .jinja files, or else those in the config."""
  named = zip(TEMPLATE_FILES, files, strict=True)
  if found := {name: content.decode() for name, content in named if content}:
    return found
  if isinstance(source := config.get('chat_template'), list):
    return {entry['name']: entry['template'] for entry in source}
  return {'default': source} if source else {}


def _with_marked_specials(definition: dict[str, Any], special: Collection[str]) -> dict[str, Any]:
  """Respells each special token with a mark in front, so that no plain text can produce it."""

  def respell(token: str) -> str:
    return chat.SPECIAL + token if token in special else token

  for token in definition['added_tokens']:
    if token['content'] in special:
      token.update(content=respell(token['content']), normalized=False)
  model = definition['model']
  if isinstance(model['vocab'], dict):
    model['vocab'] = {respell(token): number for token, number in model['vocab'].items()}
  else:
    model['vocab'] = [(respell(token), score) for token, score in model['vocab']]
  if model.get('unk_token'):
    model['unk_token'] = respell(model['unk_token'])
  if 'merges' in model:
    model['dropout'] = None  # BPE dropout is random, and all hosts must tokenize alike.
    model['merges'] = [
      (a, b) for a, b in model['merges'] if not (a in special or b in special or a + b in special)
    ]
  return definition | {'post_processor': None}


def _chunks(text: str) -> Iterator[str]:
  start = 0
  while len(text) - start > 2 * _CHUNK_CHARS:
    cut = _BETWEEN_WORDS.search(text, start + _CHUNK_CHARS, start + 2 * _CHUNK_CHARS)
    end = cut.start() if cut else start + 2 * _CHUNK_CHARS
    yield text[start:end]
    start = end
  yield text[start:]
