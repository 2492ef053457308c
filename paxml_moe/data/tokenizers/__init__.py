"""The tokenizers that TOKENIZER can name. None of them needs TensorFlow or torch."""

from paxml_moe import errors
from paxml_moe.data.tokenizers import huggingface
from paxml_moe.data.tokenizers.base import Tokenizer, digest
from paxml_moe.data.tokenizers.simple import ByteTokenizer, SentencePieceTokenizer

__all__ = ['Tokenizer', 'digest', 'load']


def load(name: str) -> Tokenizer:
  """'bytes', a SentencePiece .model, a tokenizer.json, or a Hugging Face folder or name."""
  if name == ByteTokenizer.name:
    return ByteTokenizer()
  read = huggingface.file_reader(name)
  if content := read(huggingface.DEFINITION):
    return huggingface.load(name, content, read)
  if content := read('tokenizer.model') or read('spiece.model'):
    return SentencePieceTokenizer(name, content)
  raise errors.UserError(f'TOKENIZER {name} has no tokenizer.json and no SentencePiece model.')
