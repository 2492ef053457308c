"""The shapes that records come in. To support another, add a row to `SHAPES`."""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Literal

from paxml_moe.data import fields

# Why records are read: to train on them, to score them, or as prompts for decoding or RL.
Purpose = Literal['learn', 'score', 'prompt']


class Kind(enum.Enum):
  """What a record is. Each value lists the roles of the fields that it needs."""

  TOKENS = ('input_ids',)
  TEXT = ('text',)
  CHAT = ('messages',)
  PAIR = ('prompt', 'completion')
  PREFERENCE = ('prompt', 'chosen', 'rejected')
  PROMPT = ('prompt',)


# A record's optional fields. Each dict maps a field's standard name to the names accepted for it.
_BESIDE_TOKENS = {name: (name,) for name in fields.BESIDE_INPUT_IDS}
_BESIDE_CHATS = {
  'system': ('system', 'system_prompt'),
  'tools': ('tools', 'functions'),
  'documents': ('documents',),
  'chat_template_kwargs': ('chat_template_kwargs',),
}
_BESIDE_INSTRUCTIONS = {'input': ('input', 'context'), 'history': ('history',)}
LABEL_NAMES = ('label', 'kto_tag')


@dataclasses.dataclass(frozen=True)
class Shape:
  """A kind of record, and its name for each of that kind's roles. None is a role left out."""

  kind: Kind
  names: tuple[str | None, ...]

  @functools.cached_property
  def needs(self) -> Mapping[str, str]:
    pairs = zip(self.kind.value, self.names, strict=True)
    return {role: name for role, name in pairs if name is not None}

  @functools.cached_property
  def is_instruction(self) -> bool:
    """Whether a prompt of text is what a user says. TRL's `prompt` is text to be continued."""
    return self.needs.get('prompt', 'prompt') != 'prompt'

  @functools.cached_property
  def optional(self) -> Mapping[str, tuple[str, ...]]:
    if self.kind in (Kind.TOKENS, Kind.TEXT):
      return _BESIDE_TOKENS if self.kind is Kind.TOKENS else {}
    return (
      _BESIDE_CHATS
      | (_BESIDE_INSTRUCTIONS if self.is_instruction else {})
      | ({'label': LABEL_NAMES} if self.kind in (Kind.CHAT, Kind.PAIR) else {})
    )


# A record is read in the first of these formats that fits it and accounts for all of its fields.
SHAPES = (
  Shape(Kind.TOKENS, ('input_ids',)),
  Shape(Kind.CHAT, ('messages',)),  # Used by OpenAI, TRL and verl.
  Shape(Kind.TEXT, ('text',)),
  Shape(Kind.CHAT, ('conversations',)),  # Used by ShareGPT.
  Shape(Kind.CHAT, ('conversation',)),
  Shape(Kind.PREFERENCE, ('prompt', 'chosen', 'rejected')),  # Used by TRL.
  Shape(Kind.PREFERENCE, ('instruction', 'chosen', 'rejected')),  # Used by LlamaFactory.
  Shape(Kind.PREFERENCE, ('conversations', 'chosen', 'rejected')),  # Used by LlamaFactory.
  Shape(Kind.PREFERENCE, ('messages', 'chosen', 'rejected')),  # Used by axolotl.
  Shape(Kind.PREFERENCE, ('question', 'chosen', 'rejected')),  # Used by axolotl.
  Shape(Kind.PREFERENCE, ('input', 'chosen', 'rejected')),  # Used by axolotl.
  Shape(
    Kind.PREFERENCE, ('instruction', 'chosen_response', 'rejected_response')
  ),  # Used by axolotl.
  Shape(Kind.PREFERENCE, ('input', 'preferred_output', 'non_preferred_output')),  # Used by OpenAI.
  # TRL's implicit prompt, which `chosen` and `rejected` both begin with.
  Shape(Kind.PREFERENCE, (None, 'chosen', 'rejected')),
  Shape(Kind.PAIR, ('prompt', 'completion')),  # Used by OpenAI and TRL.
  Shape(Kind.PAIR, ('prompt', 'response')),
  Shape(Kind.PAIR, ('messages', 'completion')),
  Shape(Kind.PAIR, ('instruction', 'output')),  # Used by Alpaca.
  Shape(Kind.PAIR, ('instruction', 'response')),  # Used by axolotl and Dolly.
  Shape(Kind.PAIR, ('question', 'answer')),  # Used by axolotl and verl.
  Shape(Kind.PAIR, ('question', 'response')),  # Used by axolotl and OpenOrca.
  Shape(Kind.PAIR, ('problem', 'solution')),
  Shape(Kind.PAIR, ('input', 'output')),
  Shape(Kind.TEXT, ('content',)),  # Used by The Stack.
  Shape(Kind.PROMPT, ('prompt',)),  # Used by TRL and verl.
  Shape(Kind.PROMPT, ('instruction',)),
  Shape(Kind.PROMPT, ('question',)),
  Shape(Kind.PROMPT, ('problem',)),
  Shape(Kind.PROMPT, ('input',)),
)

# The commonest field names. A row of a CSV or TSV file that holds one is taken for the header.
KNOWN_NAMES = frozenset(
  {role for kind in Kind for role in kind.value} | {'conversations', 'instruction', 'output'}
)
# Every field name in any record format. Ignoring a field with one of these names is an error in
# training, unless its content is also in a field that is read.
ALL_NAMES = frozenset(
  name for shape in SHAPES for names in (shape.needs.values(), *shape.optional.values())
  for name in names
)  # fmt: skip


def shapes_for(purpose: Purpose, needs_preferences: bool) -> list[Shape]:
  """The shapes that can serve, in the order in which they are tried."""
  if purpose == 'prompt':
    # Kind.PAIR is omitted, since Kind.PROMPT matches those records too. Kind.TEXT is tried last,
    # because a record's `text` may include the answer.
    order = [Kind.TOKENS, Kind.CHAT, Kind.PROMPT, Kind.PREFERENCE, Kind.TEXT]
    return [shape for kind in order for shape in SHAPES if shape.kind is kind]
  if needs_preferences:
    return [shape for shape in SHAPES if shape.kind is Kind.PREFERENCE]
  return [shape for shape in SHAPES if shape.kind is not Kind.PROMPT or purpose == 'score']
