"""A conversation with a model, whose replies are streamed."""

import dataclasses
import logging
from collections.abc import Callable

from paxml_moe.data.chat.messages import Message
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.errors import UserError
from paxml_moe.inference.engine import Request
from paxml_moe.inference.sampling import Sampler, stop_tokens
from paxml_moe.model.model import Weights
from paxml_moe.program import Program

_log = logging.getLogger(__name__)
_TOKENS_PER_PIECE = 4


class Chat:
  """Keeps the history. All replies share one compilation of the decoding loop.

  Attributes:
    messages: The whole conversation, with the turns that the model no longer sees.
  """

  def __init__(self, program: Program, tokenizer: Tokenizer) -> None:
    settings = program.task.decode
    self.messages: list[Message] = []
    self._tokenizer, self._stops = tokenizer, stop_tokens(settings, tokenizer)
    self._size, self._max_tokens, self._forgotten = program.seq_len + 1, settings.max_steps, 0
    # The sampler holds one sequence of `_size` positions. Each request splits them differently
    # between its prompt and its reply.
    self._sampler = Sampler(
      program,
      tokenizer,
      shape=(1, program.seq_len),
      settings=dataclasses.replace(settings, max_steps=1),
      steps_per_call=_TOKENS_PER_PIECE,
    )

  def reply(self, weights: Weights, text: str, write: Callable[[str], None]) -> None:
    """Answers the user's text in pieces of whole characters, and ends with a newline.

    If the reply is interrupted, the history keeps what has been sampled.
    """
    question = {'role': 'user', 'content': text}
    request, ids, written = self._request(question), list[int](), 0
    try:
      for sample in self._sampler.stream(weights, [request]):
        ids = sample.new_ids.tolist()
        whole = self._tokenizer.reply_text(ids)
        # A character whose last bytes are still to come decodes as U+FFFD.
        piece = (whole if sample.is_done else whole.rstrip('\ufffd'))[written:]
        write(piece)
        written += len(piece)
    finally:
      write('\n')
      if ids:
        self.messages += [question, self._tokenizer.parse_reply(ids, request.ids)]
    if ids[-1] not in self._stops:
      knob = 'MAX_DECODE_STEPS' if len(ids) == self._max_tokens else 'MAX_SEQ_LEN'
      _log.warning('The reply was cut off after %d tokens. Raise --fdl.%s.', len(ids), knob)

  def _request(self, question: Message) -> Request:
    """The question after the newest turns that leave room for a reply, or half of the slot."""
    longest = self._size - min(self._max_tokens, self._size // 2)
    for first in range(self._forgotten, len(self.messages) + 1, 2):
      chat = [*self.messages[first:], question]
      (request,) = self._sampler.requests([chat], first_index=len(self.messages) // 2)
      if len(request.ids) <= longest:
        break
    if (room := self._size - len(request.ids)) < 1:
      raise UserError(
        f'The message has {len(request.ids):,} tokens in the chat template, and MAX_SEQ_LEN is '
        f'{self._size - 1:,}. Shorten it, or raise --fdl.MAX_SEQ_LEN.'
      )
    if first > self._forgotten:
      self._forgotten = first
      _log.warning('To fit MAX_SEQ_LEN, the model no longer sees the first %d messages.', first)
    return request._replace(max_tokens=min(self._max_tokens, room))
