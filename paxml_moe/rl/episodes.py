"""Samples rollouts turn by turn, with the results of tool calls between the turns."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.data.chat.messages import Message
from paxml_moe.data.prompts import Prompt, PromptInput
from paxml_moe.data.records import Example
from paxml_moe.distributed import processes
from paxml_moe.inference.engine import Request
from paxml_moe.inference.sampling import Sampler, stop_tokens
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.rl import tools

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Episode:
  """One rollout. The attributes from `messages` on are filled in only in process 0.

  Attributes:
    request: What the latest turn continues.
    example: All tokens so far, with a loss on those that were sampled.
    messages: The parsed replies and the tools' results. For a text prompt, one message of text.
    is_truncated: Whether it ran out of MAX_DECODE_STEPS.
    calls: How many tool calls were made.
    has_failed: Whether a failed call ended it. The last message then holds the error.
  """

  prompt: Prompt
  request: Request
  example: Example
  messages: list[Message] = dataclasses.field(default_factory=list)
  is_truncated: bool = False
  calls: int = 0
  has_failed: bool = False

  @property
  def completion(self) -> Any:
    """As a reward gets it: the messages in a chat, and else the text."""
    return self.messages if self.prompt.is_chat else self.messages[0]['content']

  @property
  def completion_ids(self) -> list[int]:
    """All that follows the prompt, with the tools' results."""
    return self.example.input_ids[len(self.prompt.example.input_ids) :].tolist()

  @property
  def sampled_tokens(self) -> int:
    assert self.example.loss_mask is not None
    return int(np.count_nonzero(self.example.loss_mask))

  @property
  def room(self) -> int:
    """How many more tokens the completion may have."""
    return len(self.request.ids) + self.request.max_tokens - len(self.example.input_ids)

  def add_turn(self, longer: Example) -> None:
    """Appends the new tokens. Earlier ones keep their loss mask, log-probabilities and routes."""

    def joined(old: Any, new: Any) -> Any:
      return np.concatenate([old, new[len(old) :]]) if np.ndim(old) else old

    is_first = self.example is self.prompt.example
    self.example = longer if is_first else jax.tree.map(joined, self.example, longer)

  def open_turn(self, results: Sequence[int], replays: bool) -> None:
    self.request = self.request._replace(
      ids=np.append(self.example.input_ids, np.array(results, np.int32)),
      max_tokens=self.room - len(results),
      routes=self.example.routed_experts if replays else None,
      resumed_at=self.sampled_tokens,
    )


class Player:
  """Plays each prompt's group of episodes. Every process must make the same calls."""

  def __init__(self, program: Program, data: PromptInput) -> None:
    self._data, self._toolbox, self._tokenizer = data, data.toolbox, data.load_tokenizer()
    self._sampler = Sampler(program, self._tokenizer, data.shape, True, copies=data.group_size)
    self._stops = stop_tokens(program.task.decode, self._tokenizer)
    # Whether replies are parsed into content, reasoning and tool calls for the reward functions.
    # Jobs begun by releases 0.1.0 and 0.2.0 keep the raw text, unless they have tools.
    self._parses = program.task.train.conventions > 2 or self._toolbox is not None
    self._warned = set[tuple[str, str]]()
    if self._toolbox:
      self._toolbox.check(self._tokenizer, data.prompts(program.limits)[0].chat_fields)

  def __call__(
    self, weights: Weights, prompts: Sequence[Prompt], first_index: int
  ) -> list[Episode]:
    requests = self._sampler.requests([prompt.example for prompt in prompts], first_index)
    episodes = live = [
      Episode(prompt, request._replace(streams=[stream]), prompt.example)
      for prompt, request in zip(prompts, requests, strict=True)
      for stream in request.streams
    ]
    while live:
      live = self._take_turn(weights, live, requests)
      requests = [episode.request for episode in live]
    return episodes

  def _take_turn(
    self, weights: Weights, episodes: list[Episode], requests: list[Request]
  ) -> list[Episode]:
    """Samples a reply in each episode, and calls its tools. Returns the episodes that go on."""
    samples = [sample for sample in self._sampler.stream(weights, requests) if sample.is_done]
    samples.sort(key=lambda sample: (sample.index, sample.copy))
    for episode, sample in zip(episodes, samples, strict=True):
      episode.add_turn(self._sampler.rollout(sample))
    results = processes.from_leader(lambda: self._respond(episodes))
    for at, ids in results:
      episodes[at].open_turn(ids, self._data.replays)
    return [episodes[at] for at, _ in results]

  def _respond(self, episodes: list[Episode]) -> list[tuple[int, list[int]]]:
    """Parses the new replies. Returns the index and the tools' tokens of each that goes on."""
    calling, found = {}, []
    for at, episode in enumerate(episodes):
      episode.is_truncated = episode.example.input_ids[-1] not in self._stops
      episode.messages.append(reply := self._reply(episode))
      if self._toolbox and reply.get('tool_calls') and not episode.is_truncated:
        calling[at] = reply
    answers = self._toolbox.answer(list(calling.values())) if calling else []
    for at, (results, has_failed) in zip(calling, answers, strict=True):
      episode = episodes[at]
      episode.calls, episode.has_failed = episode.calls + len(results), has_failed
      if has_failed:
        self._warn_once(results[-1])
        episode.messages += results
        continue
      assert self._tokenizer is not None
      ids = tools.result_ids(self._tokenizer, episode.prompt.chat_fields, results)
      if len(ids) < episode.room:
        episode.messages += results
        found.append((at, ids.tolist()))
      else:
        episode.is_truncated = True
    return found

  def _reply(self, episode: Episode) -> Message:
    tokenizer, before = self._tokenizer, episode.request.ids
    ids, text = episode.example.input_ids[len(before) :], None
    if tokenizer and self._parses and episode.prompt.is_chat:
      return tokenizer.parse_reply(ids, before, self._toolbox and self._toolbox.schemas)
    if tokenizer:
      text = tokenizer.reply_text(ids) if self._parses else tokenizer.decode(ids)
    return {'role': 'assistant', 'content': text}

  def _warn_once(self, result: Message) -> None:
    """Warns once of each kind of error in each tool."""
    name = result['name'] if self._toolbox.has(result['name']) else ''
    if (kind := (name, result['content'].split(':')[1])) not in self._warned:
      self._warned.add(kind)
      _log.warning(
        'A call of the tool %.80r failed, which ends its rollout: %.500s. The metric '
        'tool_failure_share counts such rollouts.',
        *(result['name'], result['content']),
      )
