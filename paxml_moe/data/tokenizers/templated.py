"""Any tokenizer, with the chat template of CHAT_TEMPLATE and the special tokens that it writes."""

import functools
import json
import logging
import re
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import records
from paxml_moe.data.tokenizers import huggingface
from paxml_moe.data.tokenizers.base import Tokenizer
from paxml_moe.data.tokenizers.chat_format import ChatFormat


class TemplatedTokenizer(huggingface.HuggingFaceTokenizer):
  """Reads the very files that an export writes, so that transformers encodes chats alike.

  Tokens that `base` lacks get the ids after its last. No other id changes, so the two have one
  `vocabulary_digest`, and share their tokenized text.

  Attributes:
    files: The content of its Hugging Face files, by name.
  """

  def __init__(self, base: Tokenizer, chat_format: ChatFormat) -> None:
    import tokenizers as library

    definition, config = base.as_huggingface()
    extended = library.Tokenizer.from_str(definition)
    self.new_tokens = [token for token in chat_format.tokens if extended.token_to_id(token) is None]
    added = extended.get_added_tokens_decoder().values()
    special = {token.content for token in added if token.special}
    extended.add_special_tokens([token for token in chat_format.tokens if token not in special])
    # The first is replaced by files, and tokenizer.json now has all the tokens of the second.
    stale = ('chat_template', 'added_tokens_decoder', 'response_template')
    config = {key: value for key, value in config.items() if key not in stale}
    if chat_format.response_template:
      config['response_template'] = chat_format.response_template
    texts = {
      huggingface.DEFINITION: extended.to_str(),
      huggingface.CONFIG: json.dumps(config, indent=2),
    } | {
      file: _with_ends_defined(source, config, chat_format.name)
      for kind, file in huggingface.TEMPLATE_FILES.items()
      if (source := chat_format.templates.get(kind))
    }
    self.files = {file: text.encode() for file, text in texts.items()}
    settings = map(self.files.get, huggingface.SETTINGS)
    super().__init__(base.name, False, self.files[huggingface.DEFINITION], *settings)
    self._base, self.vocabulary_digest = base, base.vocabulary_digest
    self.template_digest, self.split_template_token = chat_format.digest, None
    self._report(chat_format.name)

  def encode(self, text: str) -> np.ndarray:
    return super().encode(text) if self.parses_special_tokens else self._base.encode(text)

  def _report(self, name: str) -> None:
    if tokens := self.new_tokens:
      first = self.vocab_size - len(tokens)
      message = f'CHAT_TEMPLATE adds {" ".join(tokens)} to the tokenizer, from id {first} on.'
      records.notify(message, logging.INFO)
    if not self.chat_template().turn_ends:
      records.notify(
        f'CHAT_TEMPLATE {name} writes no special token after a reply, so the model will not learn '
        'to stop. End each reply with {{ eos_token }}, or with a token such as <|end|>.'
      )


@functools.lru_cache(2)
def load(base: Tokenizer, chat_format: str) -> TemplatedTokenizer:
  """`chat_format` is JSON. A run asks for its tokenizer many times."""
  return TemplatedTokenizer(base, ChatFormat.from_json(chat_format))


def _with_ends_defined(source: str, config: dict[str, Any], name: str) -> str:
  """The template, made to write nothing for a BOS token that the tokenizer does not have."""
  lacking = {end for end in re.findall(r'\b[be]os_token\b', source) if not config.get(end)}
  if 'eos_token' in lacking:
    raise errors.UserError(
      f'CHAT_TEMPLATE {name} writes eos_token, and TOKENIZER has none. Write a token such as '
      '<|end|> in its place.'
    )
  return "{% set bos_token = '' +%}" * bool(lacking) + source
