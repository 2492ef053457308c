"""The tokenizers that TOKENIZER can name. None of them needs TensorFlow or torch."""

from paxml_moe import errors
from paxml_moe.data.tokenizers import huggingface, templated
from paxml_moe.data.tokenizers.base import Tokenizer
from paxml_moe.data.tokenizers.chat_format import ChatFormat
from paxml_moe.data.tokenizers.simple import ByteTokenizer, SentencePieceTokenizer

__all__ = ['Tokenizer', 'load']

_BYTES = ByteTokenizer()


def load(
  name: str, with_declared_tokens: bool = True, chat_format: ChatFormat | None = None
) -> Tokenizer:
  """'bytes', a SentencePiece .model, a tokenizer.json, or a Hugging Face folder or name.

  `with_declared_tokens` adds the tokens that only tokenizer_config.json declares. It is False for
  jobs that release 0.1.0 or 0.2.0 began. A `chat_format` replaces the tokenizer's own template.
  """
  if chat_format:
    return templated.load(load(name, with_declared_tokens), chat_format.to_json())
  if name == ByteTokenizer.name:
    return _BYTES
  read = huggingface.file_reader(name)
  if content := read(huggingface.DEFINITION):
    return huggingface.load(name, with_declared_tokens, content, *map(read, huggingface.SETTINGS))
  if content := read('tokenizer.model') or read('spiece.model'):
    return SentencePieceTokenizer(name, content)
  raise errors.UserError(f'TOKENIZER {name} has no tokenizer.json and no SentencePiece model.')
