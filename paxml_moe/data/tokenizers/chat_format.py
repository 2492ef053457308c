"""What CHAT_TEMPLATE names: Jinja templates, and the special tokens that they write."""

import dataclasses
import datetime
import json
import os
import re
from collections.abc import Collection
from typing import Any, Self

from paxml_moe import errors
from paxml_moe.data import chat, records
from paxml_moe.data.tokenizers import huggingface
from paxml_moe.data.tokenizers.base import digest
from paxml_moe.storage import Path
from paxml_moe.utils import nesting

_FORMS = 'a Jinja file, or the Hugging Face folder or name of a chat model'
# How published templates spell special tokens. Tags such as <think> are text.
_USUAL_SPELLING = r'<[|｜][^\s<>]*>|<[^\s<>]*[|｜]>|<\w+_of_\w+>|</?s>|\[/?[A-Z_]{4,}\]'


@dataclasses.dataclass(frozen=True)
class ChatFormat:
  """A chat template with all that it needs from its source, so that a checkpoint can keep it.

  Attributes:
    name: The file or the model that it came from.
    templates: The Jinja sources: 'default', and perhaps 'tool_use'.
    tokens: The special tokens that they write, in the order in which new ones get their ids.
    response_template: How transformers parses a reply, if the model says.
  """

  name: str
  templates: dict[str, str]
  tokens: list[str]
  response_template: Any = None

  @classmethod
  def read(cls, name: str) -> Self:
    path, config, special = Path.of(name), dict[str, Any](), list[str]()
    with errors.prefixed(f'CHAT_TEMPLATE {name} cannot be read:', ValueError, TypeError, KeyError):
      if path.is_file() and not path.name.endswith('.json'):
        templates = {'default': path.read_bytes().decode('utf-8-sig')}
      else:
        templates, config, special = _of_model(str(path.parent) if path.is_file() else name)
    if 'default' not in templates:
      raise errors.UserError(f'CHAT_TEMPLATE {name} has no chat template. Give {_FORMS}.')
    with errors.prefixed(f'CHAT_TEMPLATE {name}:'):
      tokens = _tokens_written(templates, special)
    return cls(name, templates, tokens, config.get('response_template'))

  @classmethod
  def from_json(cls, text: str) -> Self:
    return cls(**json.loads(text))

  def to_json(self) -> str:
    return json.dumps(dataclasses.asdict(self))

  @property
  def digest(self) -> str:
    return digest(dataclasses.replace(self, name='').to_json().encode())

  def replaced_by(self, name: str) -> Self:
    """The format that `name` holds now. This one's tokens come first, and so keep their ids."""
    new = self.read(name)
    return dataclasses.replace(new, tokens=list(dict.fromkeys(self.tokens + new.tokens)))


def resolve(name: str | None, kept: str | None, rereads: bool = False) -> ChatFormat | None:
  """The format for CHAT_TEMPLATE=`name`, in a job whose checkpoint has `kept` its own as JSON.

  The job's copy stands for a file or model of the same base name, which may have moved or changed
  since. With `rereads`, a local one that is still there wins.
  """
  if kept is None:
    return None if name is None else ChatFormat.read(name)
  own = ChatFormat.from_json(kept)
  if name is None:
    return own
  is_namesake = Path.of(name).name == Path.of(own.name).name
  if not is_namesake or (rereads and os.path.exists(name)):
    return own.replaced_by(name)
  if os.path.exists(name) and not _still_holds(name, own):
    records.notify(
      f'CHAT_TEMPLATE {name} is not the template that this job has trained with, and the job keeps '
      'its own. To train on with the new one, add --new_phase.'
    )
  return own


def _still_holds(name: str, own: ChatFormat) -> bool:
  try:
    return own.replaced_by(name).digest == own.digest
  except errors.UserError:
    return False


def _of_model(name: str) -> tuple[dict[str, str], dict[str, Any], list[str]]:
  """A model's templates, its tokenizer's settings, and its special tokens."""
  read = huggingface.file_reader(name, 'CHAT_TEMPLATE', _FORMS)
  config, templates = huggingface.parse_settings(*map(read, huggingface.SETTINGS))
  added = nesting.parse_json(read(huggingface.DEFINITION) or '{}').get('added_tokens', [])
  added += (config.get('added_tokens_decoder') or {}).values()
  return templates, config, [token['content'] for token in added if token.get('special')]


def _tokens_written(templates: dict[str, str], special: Collection[str]) -> list[str]:
  """The special tokens in some rendered chats. The source may only hold their parts."""
  pattern = re.compile(f'{chat.SpecialTokens(special).pattern}|{_USUAL_SPELLING}')
  ends, day = {'bos_token': '', 'eos_token': ''}, datetime.date(2000, 1, 1)
  texts = (
    text
    for source in templates.values()
    for text in chat.ChatTemplate(source, (), ends, day).examples()
  )
  return list(dict.fromkeys(token for text in texts for token in pattern.findall(text)))
