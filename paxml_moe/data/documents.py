"""Documents: records that are checked and rendered, but not yet tokenized.

Opening a corpus checks every record, which is cheap. Tokenizing is slow, and waits until a batch
needs the document.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paxml_moe.data import chat, records
from paxml_moe.data.chat import messages
from paxml_moe.data.shapes import pairs
from paxml_moe.data.tokenizers import Tokenizer


class Pair(NamedTuple):
  prompt: str
  completion: str


class Preference(NamedTuple):
  chosen: 'Content'
  rejected: 'Content'


Content = str | Pair | chat.Rendering | Preference | records.Example


class Document(NamedTuple):
  content: Content
  extras: dict[str, np.ndarray] | None = None  # The values of the task's `extra_fields`, by name.


def render(found: Mapping[str, Any], tokenizer: Tokenizer, purpose: str) -> chat.Rendering:
  """Renders the `messages` that `shapes.pairs` found, with the template's other inputs."""
  variables = messages.parsed(found.get('chat_template_kwargs')) or {}
  if not isinstance(variables, Mapping):
    raise records.BrokenRecordError('chat_template_kwargs must be an object.')
  variables = dict(variables)
  for name in ('tools', 'documents'):
    if (value := messages.parsed(found.get(name))) not in (None, ''):
      value = [value] if isinstance(value, Mapping) else value
      variables[name] = list(map(messages.parsed, value)) if isinstance(value, list) else value
  if not isinstance(variables.get('tools') or [], list):
    raise records.BrokenRecordError('tools must be a list of objects, or JSON of one.')
  given, is_prompt = found['messages'], purpose == 'prompt'
  continues = found.get(pairs.CONTINUES, False)
  if purpose == 'score':
    is_prompt = continues or messages.checked(given)[-1]['role'] != messages.ASSISTANT
  template = tokenizer.chat_template(has_tools=variables.get('tools') is not None)
  return template.render(given, variables, is_prompt, continues)


def encode(content: Content, tokenizer: Tokenizer | None, is_complete: bool) -> records.Example:
  """Tokenizes a document's content. Text ends with EOS if it `is_complete`."""
  if isinstance(content, records.Example):
    return content
  if isinstance(content, Preference):
    return preference_pair(*(encode(answer, tokenizer, is_complete) for answer in content))
  assert tokenizer is not None
  if isinstance(content, str):
    ids = tokenizer.encode_document(content) if is_complete else tokenizer.encode_prompt(content)
    return records.Example(ids, is_running_text=True)
  if isinstance(content, Pair):
    ids, has_loss = tokenizer.encode_pair(*content)
    return records.Example(ids, has_loss.astype(np.float32))
  ids, has_loss = tokenizer.encode_chat(content)
  return records.Example(ids, None if content.is_prompt else has_loss.astype(np.float32))


def preference_pair(chosen: records.Example, rejected: records.Example) -> records.Example:
  """Concatenates both sequences. The rejected one's first token gets no loss, as it starts anew."""
  ids, start = np.concatenate([chosen.input_ids, rejected.input_ids]), len(chosen.input_ids)
  masks = [
    np.ones(len(answer.input_ids)) if answer.loss_mask is None else answer.loss_mask
    for answer in (chosen, rejected)
  ]
  loss_mask = np.concatenate(masks, dtype=np.float32)
  loss_mask[[0, start]] = 0
  return records.Example(ids, loss_mask, rejected_start=start)
