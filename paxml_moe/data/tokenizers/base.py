"""What every tokenizer does."""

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
    from paxml_moe.data.tokenizers.seqio_vocabulary import TokenizerVocabulary

    return TokenizerVocabulary(self)

  def _no_chat_template(self) -> errors.UserError:
    return errors.UserError(
      f'messages need a chat template, and the tokenizer {self.name} has none. Set TOKENIZER to '
      'the Hugging Face folder or name of a chat model.'
    )


def digest(content: bytes) -> str:
  return hashlib.sha256(content).hexdigest()[:16]
