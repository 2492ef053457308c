"""Builds the tokenizer files of an export, so that transformers can load the run's tokenizer."""

import json

from paxml_moe.data import tokenizers
from paxml_moe.data.tokenizers import huggingface

_SETTINGS = 'tokenizer_config.json'
_GENERIC_CLASS = 'PreTrainedTokenizerFast'  # The class that uses tokenizer.json unmodified.
_MODULE = 'tokenization_exported'
_MODULE_SOURCE = f'''"""Reads tokenizer.json as it is. Only trust_remote_code=True runs this."""

from transformers import {_GENERIC_CLASS}


class ExportedTokenizer({_GENERIC_CLASS}):
    pass
'''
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
  f'{_MODULE}.py',
)


def tokenizer_files(
  tokenizer: tokenizers.Tokenizer, is_class_forced: bool, is_the_bases: bool
) -> dict[str, bytes]:
  """The content of each of the tokenizer's files, by file name.

  For some Qwen model types (`is_class_forced`), `AutoTokenizer` applies Qwen's pre-tokenizer to any
  vocabulary, unless tokenizer_config.json has an `auto_map`. So any tokenizer gets one there, but
  for a Qwen tokenizer that the base model came with (`is_the_bases`).
  """
  if tokenizer.name == 'bytes':
    files = {huggingface.DEFINITION: _byte_definition()}
  else:
    read = huggingface.file_reader(tokenizer.name)
    files = {file: content for file in _FILES if (content := read(file))}
  if (definition := files.get(huggingface.DEFINITION)) is None:
    return files
  files[_SETTINGS] = files.get(_SETTINGS) or _settings(definition, tokenizer)
  if is_class_forced:
    settings = json.loads(files[_SETTINGS])
    if not (is_the_bases and str(settings.get('tokenizer_class')).startswith('Qwen')):
      settings['tokenizer_class'] = _GENERIC_CLASS
      settings['auto_map'] = {'AutoTokenizer': [None, f'{_MODULE}.ExportedTokenizer']}
      files[_SETTINGS] = json.dumps(settings, indent=2).encode()
      files[f'{_MODULE}.py'] = _MODULE_SOURCE.encode()
  return files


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
  return json.dumps({'tokenizer_class': _GENERIC_CLASS, **named}, indent=2).encode()
