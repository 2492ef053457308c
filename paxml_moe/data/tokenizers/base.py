"""What every tokenizer does."""

import abc
import copy
import datetime
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from paxml_moe import errors
from paxml_moe.data import chat

GENERIC_CLASS = 'PreTrainedTokenizerFast'  # transformers' class that uses tokenizer.json as it is.
AddBos = bool | Literal['config'] | None


class Tokenizer(abc.ABC):
  """Turns text into int32 ids and back. The spelling of a special token in text stays text."""

  name: str
  vocab_size: int
  vocabulary_digest: str  # Equal for two tokenizers that give each id the same meaning.
  bos_id: int | None = None
  eos_id: int | None = None
  adds_bos: bool = False  # Whether the model expects `bos_id` before every document.
  config_adds_bos: bool = False  # Whether tokenizer_config.json has `add_bos_token: true`.
  overlooks_config_bos: bool = False  # True if `config_adds_bos` is ignored, as ADD_BOS is unset.
  parses_special_tokens: bool = False  # Whether a special token's spelling becomes that token.
  has_chat_template: bool = False
  templates: Mapping[str, str] = {}  # The Jinja source of each chat template, by its name.
  template_digest: str | None = None  # Identifies the template, if CHAT_TEMPLATE gave it.
  new_tokens: Sequence[str] = ()  # The special tokens that CHAT_TEMPLATE added, as the last ids.
  reads_date: bool = False  # Whether the chat template writes today's date.
  chat_date: datetime.date | None = None  # The date that the chat template is given as today's.
  split_template_token: str | None = None  # A token that the template writes and `encode` lacks.
  added_tokens: dict[int, str] = {}  # Special tokens and other markers, such as <think>, by id.
  template_ids: frozenset[int] = frozenset()  # Those of them that the chat template spells.
  _can_parse_special_tokens = False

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
    template = f', CHAT_TEMPLATE {self.template_digest}' if self.template_digest else ''
    return f'{self.vocab_size:,} tokens, {ends}, vocabulary {self.vocabulary_digest}{template}'

  def has_tokens_of(self, other: 'Tokenizer') -> bool:
    """Whether each of the other's ids has the same meaning here. This one may have more."""
    return self.vocabulary_digest == other.vocabulary_digest

  def check_fits(self, vocab_size: int) -> None:
    """Raises if a model with this many embeddings has none for some of the ids."""
    if (lacking := self.vocab_size - vocab_size) <= 0:
      return
    if lacking <= len(self.new_tokens):
      raise errors.UserError(
        f'CHAT_TEMPLATE adds {" ".join(self.new_tokens)} to the tokenizer, and the model has no '
        f'room for {lacking} of them. Set VOCAB_SIZE={self.vocab_size}, and for pretrained weights '
        f'of {vocab_size} tokens also ADDED_TOKENS={lacking}.'
      )
    raise errors.UserError(
      f"the tokenizer {self.name} has {self.vocab_size} tokens, more than the model's vocabulary "
      f'of {vocab_size}. Change VOCAB_SIZE or TOKENIZER.'
    )

  @property
  def stop_ids(self) -> list[int]:
    """The end of text, and the tokens that end a turn in a chat."""
    return [] if self.eos_id is None else [self.eos_id]

  def configured(
    self, add_bos: AddBos, parse_special_tokens: bool, chat_date: datetime.date | None
  ) -> Self:
    """A copy with a run's settings, which `PackedInput` explains."""
    other = copy.copy(self)
    other.parses_special_tokens = parse_special_tokens and self._can_parse_special_tokens
    other.chat_date = chat_date
    wanted = add_bos == 'config' and self.config_adds_bos
    if add_bos is True and self.bos_id is None:
      raise errors.UserError(f'ADD_BOS is True, but the tokenizer {self.name} has no BOS token.')
    other.adds_bos = add_bos if isinstance(add_bos, bool) else self.adds_bos or wanted
    other.overlooks_config_bos = add_bos is None and self.config_adds_bos and not self.adds_bos
    return other

  def spell(self, ids: Iterable[int]) -> str:
    """As `decode`, with the special tokens written out."""
    names = {self.bos_id: '<bos>', self.eos_id: '<eos>'}
    runs = itertools.groupby(map(int, ids), names.get)
    return ''.join(name * len(list(run)) if name else self.decode(run) for name, run in runs)

  def reply_text(self, ids: Iterable[int]) -> str:
    """As `decode`, but texts that a special token separates are kept apart by a newline."""
    return self.decode(ids)

  def parse_reply(
    self, ids: Iterable[int], prompt: Iterable[int] = (), tools: Any = None
  ) -> dict[str, Any]:
    """Sampled ids as a message with `role`, `content`, and any reasoning and `tool_calls`.

    The reasoning is in `reasoning_content`, unless the tokenizer's `response_template` has another
    name for it. A chat's `prompt` tells whether the template has begun the reasoning. The JSON
    schemas of `tools` give arguments their types.
    """
    return {'role': 'assistant', 'content': self.reply_text(ids)}

  def special_token_in(self, text: str) -> str | None:
    """The first special token that this text spells, if that spelling is to stay text."""
    return None

  def encode_prompt(self, text: str) -> np.ndarray:
    """The ids of a text that is to be continued: BOS if the model expects it, and no EOS."""
    ids = self.encode(text)
    if not self.adds_bos or (self.parses_special_tokens and self.bos_id in ids[:1]):
      return ids
    return np.concatenate([np.array([self.bos_id], np.int32), ids])

  def encode_document(self, text: str) -> np.ndarray:
    """The ids of a whole document, closed by EOS."""
    ids = self.encode_prompt(text)
    if self.eos_id is None or (self.parses_special_tokens and self.eos_id in ids[-1:]):
      return ids
    return np.concatenate([ids, np.array([self.eos_id], np.int32)])

  def encode_pair(self, prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids of both as one document, and which of them hold some of the completion or EOS."""
    ids, before = self.encode_document(prompt + completion), self.encode_prompt(prompt)
    shared = min(len(ids), len(before))
    start = np.append(ids[:shared] != before[:shared], True).argmax()
    return ids, np.arange(len(ids)) >= start

  def count_tokens(self, text: str) -> int:
    """The number of tokens in a text or a rendered chat."""
    return len(self.encode(text))

  def chat_template(self, has_tools: bool = False) -> chat.ChatTemplate:
    raise errors.UserError(
      f'messages need a chat template, and the tokenizer {self.name} has none. Set CHAT_TEMPLATE '
      'to a Jinja file, or to the Hugging Face folder or name of a chat model.'
    )

  def encode_chat(self, rendering: chat.Rendering) -> tuple[np.ndarray, np.ndarray]:
    """The [T] ids of what `chat_template` rendered, and [T] whether each has a loss."""
    raise NotImplementedError

  def as_huggingface(self) -> tuple[str, dict[str, Any]]:
    """A tokenizer.json that gives the same ids, and the content of its tokenizer_config.json."""
    raise NotImplementedError

  def usual_config(self, converted: Any) -> dict[str, Any]:
    """A tokenizer_config.json for this tokenizer in the form of a `tokenizers.Tokenizer`.

    Without one, transformers would use the tokenizer class of the model's family.
    """
    ends = {'bos_token': self.bos_id, 'eos_token': self.eos_id}
    named = {name: converted.id_to_token(end) for name, end in ends.items() if end is not None}
    return {'tokenizer_class': GENERIC_CLASS, **named}

  def seqio_vocabulary(self) -> Any:
    """This tokenizer as a `seqio.Vocabulary`. Imports TensorFlow."""
    from paxml_moe.data.tokenizers.seqio_vocabulary import TokenizerVocabulary

    return TokenizerVocabulary(self)


def digest(content: bytes) -> str:
  return hashlib.sha256(content).hexdigest()[:16]
