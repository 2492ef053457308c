"""The files that let transformers load a TOKENIZER."""

import json

from paxml_moe.data import tokenizers
from paxml_moe.data.tokenizers import huggingface

_SETTINGS = 'tokenizer_config.json'
_FILES = (
  huggingface.DEFINITION,
  _SETTINGS,
  'tokenizer.model',
  'spiece.model',
  'special_tokens_map.json',
  'added_tokens.json',
  'vocab.json',
  'merges.txt',
  'chat_template.jinja',
  huggingface.TOOL_TEMPLATE,
)


def tokenizer_files(tokenizer: tokenizers.Tokenizer) -> dict[str, bytes]:
  """The content of each file, by name."""
  if tokenizer.name == 'bytes':
    found = {huggingface.DEFINITION: _byte_definition()}
  else:
    read = huggingface.file_reader(tokenizer.name)
    found = {file: content for file in _FILES if (content := read(file))}
  if huggingface.DEFINITION in found and _SETTINGS not in found:
    found[_SETTINGS] = _settings(found[huggingface.DEFINITION], tokenizer)
  return found


def _byte_definition() -> bytes:
  """A tokenizer.json for `bytes`. With no merges and no characters, BPE falls back to bytes."""
  import tokenizers as library

  special = ['<pad>', '</s>', '<unk>']
  names = [*special, *(f'<0x{byte:02X}>' for byte in range(256))]
  vocabulary = {name: number for number, name in enumerate(names)}
  tokenizer = library.Tokenizer(library.models.BPE(vocabulary, [], byte_fallback=True))
  tokenizer.decoder = library.decoders.ByteFallback()
  tokenizer.add_special_tokens(special)
  return tokenizer.to_str().encode()


def _settings(definition: bytes, tokenizer: tokenizers.Tokenizer) -> bytes:
  """A tokenizer_config.json. Without one, transformers would use the family's tokenizer class."""
  import tokenizers as library

  spell = library.Tokenizer.from_buffer(definition).id_to_token
  ends = {'bos_token': tokenizer.bos_id, 'eos_token': tokenizer.eos_id}
  named = {name: spell(token) for name, token in ends.items() if token is not None}
  return json.dumps({'tokenizer_class': 'PreTrainedTokenizerFast', **named}, indent=2).encode()
