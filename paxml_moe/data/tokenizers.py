"""The tokenizers that TOKENIZER can name. None of them needs TensorFlow or torch."""

import abc
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import chat


class Tokenizer(abc.ABC):
  """Turns text into int32 ids and back. The spelling of a special token in text stays text."""

  name: str
  vocab_size: int
  vocabulary_digest: str  # The same for tokenizers that give each id the same meaning.
  bos_id: int | None = None
  eos_id: int | None = None
  adds_bos: bool = False  # Whether the model expects `bos_id` before every document.

  @abc.abstractmethod
  def encode(self, text: str) -> np.ndarray:
    """The ids of `text`, with no special token added."""

  @abc.abstractmethod
  def decode(self, ids: Iterable[int]) -> str:
    """The text of `ids`. Special tokens, and ids beyond the vocabulary, are left out."""

  @property
  def fingerprint(self) -> str:
    """A readable identity that does not depend on where the tokenizer is stored."""
    ends = f'BOS {self.bos_id if self.adds_bos else None}, EOS {self.eos_id}'
    return f'{self.vocab_size:,} tokens, {ends}, vocabulary {self.vocabulary_digest}'

  def encode_prompt(self, text: str) -> np.ndarray:
    """The ids of a text that is to be continued: BOS if the model expects it, and no EOS."""
    ids = self.encode(text)
    return np.concatenate([np.array([self.bos_id], np.int32), ids]) if self.adds_bos else ids

  def encode_document(self, text: str) -> np.ndarray:
    """The ids of a whole document, closed by EOS."""
    ids = self.encode_prompt(text)
    return ids if self.eos_id is None else np.concatenate([ids, np.array([self.eos_id], np.int32)])

  def chat_template(self) -> chat.ChatTemplate:
    raise self._no_chat_template()

  def encode_conversation(self, conversation: chat.Conversation) -> tuple[np.ndarray, np.ndarray]:
    """The ids of a rendered conversation, and which of them are in a reply."""
    raise self._no_chat_template()

  def seqio_vocabulary(self) -> Any:
    """This tokenizer as a `seqio.Vocabulary`. Imports TensorFlow."""
    from paxml_moe.data import seqio_support

    return seqio_support.TokenizerVocabulary(self)

  def _no_chat_template(self) -> errors.UserError:
    return errors.UserError(
      f'messages need a chat template, and the tokenizer {self.name} has none. Set TOKENIZER to '
      'the Hugging Face folder or name of a chat model.'
    )


def load(name: str) -> Tokenizer:
  """'bytes', a SentencePiece .model, a tokenizer.json, or a Hugging Face folder or name."""
  if name == _Bytes.name:
    return _Bytes()
  from paxml_moe.data import hf_tokenizer

  read = hf_tokenizer.file_reader(name)
  if content := read(hf_tokenizer.DEFINITION):
    return hf_tokenizer.HuggingFaceTokenizer(name, content, read)
  if content := read('tokenizer.model') or read('spiece.model'):
    return _SentencePiece(name, content)
  raise errors.UserError(f'TOKENIZER {name} has no tokenizer.json and no SentencePiece model.')


def digest(content: bytes) -> str:
  return hashlib.sha256(content).hexdigest()[:16]


class _Bytes(Tokenizer):
  """UTF-8 bytes with the ids of `seqio.ByteVocabulary`: padding, EOS and unknown come first."""

  name = vocabulary_digest = 'bytes'
  _FIRST_BYTE = 3
  vocab_size = _FIRST_BYTE + 256
  eos_id = 1

  def encode(self, text: str) -> np.ndarray:
    return np.add(np.frombuffer(text.encode(), np.uint8), self._FIRST_BYTE, dtype=np.int32)

  def decode(self, ids: Iterable[int]) -> str:
    values = (int(token) - self._FIRST_BYTE for token in ids)
    return bytes(value for value in values if 0 <= value < 256).decode(errors='replace')

  def seqio_vocabulary(self) -> Any:
    from paxml_moe.data import seqio_support

    return seqio_support.seqio.ByteVocabulary()


class _SentencePiece(Tokenizer):
  def __init__(self, name: str, model: bytes) -> None:
    import sentencepiece

    self._processor = sentencepiece.SentencePieceProcessor()
    try:
      self._processor.LoadFromSerializedProto(model)
    except (RuntimeError, ValueError):
      raise errors.UserError(f'TOKENIZER {name} is not a SentencePiece model.') from None
    self.name, self.vocabulary_digest = name, digest(model)
    self.vocab_size = self._processor.vocab_size()
    bos, eos = self._processor.bos_id(), self._processor.eos_id()
    self.bos_id, self.eos_id = (bos if bos >= 0 else None), (eos if eos >= 0 else None)
    self.adds_bos = self.bos_id is not None

  def encode(self, text: str) -> np.ndarray:
    return np.array(self._processor.encode(text), np.int32)

  def decode(self, ids: Iterable[int]) -> str:
    return self._processor.decode([int(token) for token in ids if 0 <= token < self.vocab_size])
