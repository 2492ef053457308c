"""Builds the tokenizer files of an export, so that transformers can load the run's tokenizer."""

import json

from paxml_moe.data import tokenizers
from paxml_moe.data.tokenizers import huggingface
from paxml_moe.data.tokenizers.base import GENERIC_CLASS
from paxml_moe.data.tokenizers.templated import TemplatedTokenizer

_SETTINGS = huggingface.CONFIG
_MODULE = 'tokenization_exported'
_MODULE_SOURCE = f'''"""Reads tokenizer.json as it is. Only trust_remote_code=True runs this."""

from transformers import {GENERIC_CLASS}


class ExportedTokenizer({GENERIC_CLASS}):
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
  if isinstance(tokenizer, TemplatedTokenizer):
    files = dict(tokenizer.files)
  elif tokenizer.name == 'bytes':
    files = {huggingface.DEFINITION: tokenizer.as_huggingface()[0].encode()}
  else:
    read = huggingface.file_reader(tokenizer.name)
    files = {file: content for file in _FILES if (content := read(file))}
  if (definition := files.get(huggingface.DEFINITION)) is None:
    return files
  files[_SETTINGS] = files.get(_SETTINGS) or _settings(definition, tokenizer)
  if is_class_forced:
    settings = json.loads(files[_SETTINGS])
    if not (is_the_bases and str(settings.get('tokenizer_class')).startswith('Qwen')):
      settings['tokenizer_class'] = GENERIC_CLASS
      settings['auto_map'] = {'AutoTokenizer': [None, f'{_MODULE}.ExportedTokenizer']}
      files[_SETTINGS] = json.dumps(settings, indent=2).encode()
      files[f'{_MODULE}.py'] = _MODULE_SOURCE.encode()
  return files


def _settings(definition: bytes, tokenizer: tokenizers.Tokenizer) -> bytes:
  import tokenizers as library

  config = tokenizer.usual_config(library.Tokenizer.from_buffer(definition))
  return json.dumps(config, indent=2).encode()
