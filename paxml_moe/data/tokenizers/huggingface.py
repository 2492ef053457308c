"""Hugging Face tokenizers, read from their files with the `tokenizers` library alone."""

import functools
import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import chat, files
from paxml_moe.data.tokenizers.base import Tokenizer, digest
from paxml_moe.system import nesting

DEFINITION = 'tokenizer.json'
FileReader = Callable[[str], bytes | None]

_HUB_NAME = re.compile(r'(?!.*\.(json|model)$)\w[\w.-]*(/[\w.-]+)?')
# A lone tokenizer.json does not say which of its tokens ends a document.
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
# The library takes about a hundred times a text's size, so a huge one is cut between two words.
_CHUNK_CHARS = 1 << 20
_BETWEEN_WORDS = re.compile(r'(?<=\w) (?=\w)')


def file_reader(name: str) -> FileReader:
  """A function that gives the content of the tokenizer's files by their usual names."""
  fs, path = files.locate(name)

  def in_folder(folder: str, file: str) -> bytes | None:
    return fs.cat_file(f'{folder}/{file}') if fs.isfile(f'{folder}/{file}') else None

  if fs.isdir(path):
    return functools.partial(in_folder, path)
  if fs.isfile(path):
    if posixpath.basename(path) == DEFINITION:
      return functools.partial(in_folder, posixpath.dirname(path))
    return {DEFINITION if path.endswith('.json') else 'tokenizer.model': fs.cat_file(path)}.get
  if not _HUB_NAME.fullmatch(name):
    raise _not_found(name, 'There is no such file or folder.')
  return functools.partial(_from_hub, name)


def _from_hub(name: str, file: str) -> bytes | None:
  import huggingface_hub

  try:
    with open(huggingface_hub.hf_hub_download(name, file), 'rb') as stream:
      return stream.read()
  except huggingface_hub.errors.RemoteEntryNotFoundError:
    return None
  except Exception as error:  # The client raises many kinds.
    if file == DEFINITION or not isinstance(error, huggingface_hub.errors.EntryNotFoundError):
      raise _not_found(name, f'The hub said: {str(error).strip().splitlines()[0]}') from None
    return None  # Offline, and an optional file is not in the cache.


def _not_found(name: str, reason: str) -> errors.UserError:
  return errors.UserError(
    f'Cannot find TOKENIZER {name!r}. Give bytes, a SentencePiece .model, a tokenizer.json, or a '
    f'Hugging Face folder or name. {reason}'
  )


class HuggingFaceTokenizer(Tokenizer):
  """A tokenizer.json, with the settings and the chat template that lie beside it."""

  def __init__(self, name: str, content: bytes, read: FileReader) -> None:
    import tokenizers as library

    self.name = name
    try:
      original = library.Tokenizer.from_buffer(content)
      config = nesting.parse_json(read('special_tokens_map.json') or '{}')
      config |= nesting.parse_json(read('tokenizer_config.json') or '{}')
    except (ValueError, TypeError) as error:
      raise errors.UserError(f'TOKENIZER {name} is not a valid tokenizer: {error}') from None
    original.no_padding()
    original.no_truncation()
    vocabulary = original.get_vocab()
    self.vocab_size = max(vocabulary.values()) + 1
    self.vocabulary_digest = digest(json.dumps(sorted(vocabulary.items())).encode())
    self._named = _named_tokens(config)
    # As in transformers, a token that the settings name is special even if this file forgot it.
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
    self._template_source = _template_source(read('chat_template.jinja'), config)
    self._decoder = original
    definition = _with_marked_specials(json.loads(original.to_str()), self._special)
    self._encoder = library.Tokenizer.from_str(json.dumps(definition))

  @property
  def fingerprint(self) -> str:
    source = self._template_source
    template = f', chat template {digest(source.encode())}' if source else ''
    return super().fingerprint + template

  def encode(self, text: str) -> np.ndarray:
    chunks = _chunks(text.replace(chat.SPECIAL, ''))
    return np.concatenate([np.array(self._encoder.encode(part).ids, np.int32) for part in chunks])

  def decode(self, ids: Iterable[int]) -> str:
    return self._decoder.decode([int(token) for token in ids if 0 <= token < self.vocab_size])

  def chat_template(self) -> chat.ChatTemplate:
    return self._template

  def encode_conversation(self, conversation: chat.Conversation) -> tuple[np.ndarray, np.ndarray]:
    encoding = self._encoder.encode(conversation.text)
    starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
    in_reply = np.zeros(len(starts), bool)
    for start, end in conversation.replies:
      in_reply |= (ends > start) & (starts < end)
    return np.array(encoding.ids, np.int32), in_reply

  @functools.cached_property
  def _template(self) -> chat.ChatTemplate:
    if not self._template_source:
      raise self._no_chat_template()
    return chat.ChatTemplate(self._template_source, self._special, self._named)


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
  """The spellings of bos_token, eos_token and their like."""
  values = {key: value for key, value in config.items() if key.endswith('_token')}
  named = {key: v.get('content') if isinstance(v, dict) else v for key, v in values.items()}
  return {key: value for key, value in named.items() if isinstance(value, str)}


def _template_source(file: bytes | None, config: dict[str, Any]) -> str | None:
  source = file.decode() if file else config.get('chat_template')
  if isinstance(source, list):
    return {entry['name']: entry['template'] for entry in source}.get('default')
  return source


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
    model['dropout'] = None  # Every host must cut a text alike.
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
