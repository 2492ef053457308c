"""Samples continuations of prompts of any number and length."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paxml_moe.base_task import Decode
from paxml_moe.data import fields
from paxml_moe.data.examples import Example, prompt_of
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.errors import UserError
from paxml_moe.inference import checks
from paxml_moe.inference.batching import rows_that_fit
from paxml_moe.inference.decode_loop import STEPS_PER_CALL, Decoder
from paxml_moe.inference.engine import Engine, Request, Sample
from paxml_moe.model.model import Weights
from paxml_moe.program import Program

Prompt = str | Sequence[int] | np.ndarray | Sequence[Mapping[str, Any]] | Example
Prompts = Prompt | Sequence[Prompt]

_SHORT_PROMPT = 128  # Prompts of up to this many tokens are not grouped by length.
_HALVINGS = 2  # How often the decoding batch may halve as samples finish, with several per prompt.
_PADDED_BYTES = 264  # The padded vocabulary size of a model for the `bytes` tokenizer.


class Sampler:
  """Batches prompts of similar length, and compiles once for each shape of batch.

  For a model with custom layers, the first call checks that decoding matches a full forward pass.

  Args:
    program: Its task has the decoding settings.
    tokenizer: Gives the default stop tokens: end of text and end of turn. Ids outside its
      vocabulary are never sampled.
    shape: (batch size, longest prompt), to make all calls share one compilation.
    has_read_text: Whether the model is known to use this tokenizer. If not, `bytes` may be merely
      the default, and does not limit the ids that a larger model samples for a prompt of ids.
    copies: The number of samples for each prompt. They share one prefill.
    settings: Decoding settings to use instead of the task's.
    steps_per_call: The most tokens by which a sample grows before `stream` yields it.
  """

  def __init__(
    self,
    program: Program,
    tokenizer: Tokenizer | None = None,
    shape: tuple[int, int] = (0, 0),
    has_read_text: bool = False,
    copies: int = 1,
    settings: Decode | None = None,
    steps_per_call: int = STEPS_PER_CALL,
  ) -> None:
    self._program, self._settings = program, settings or program.task.decode
    if not program.task.causal:
      self._settings = dataclasses.replace(self._settings, use_cache=False)
    # Only custom layers need their decoding checked here: the regression sweep tests built-in ones.
    self._needs_check = program.task.causal and bool(checks.custom_layers(program))
    self._shape, self._copies = shape, copies
    self._tokenizer, size = tokenizer, program.blueprint.vocab_size
    if tokenizer and tokenizer.new_tokens:
      tokenizer.check_fits(size)
    stops = stop_tokens(self._settings, tokenizer)
    if problem := misplaced_stop_token(stops, program):
      raise UserError(problem)
    self._text_limit = min(tokenizer.vocab_size, size) if tokenizer else size
    is_default = tokenizer and tokenizer.name == 'bytes' and size > _PADDED_BYTES
    self._id_limit = size if is_default and not has_read_text else self._text_limit
    decoder = Decoder(program.model, self._settings, tuple(stops), steps_per_call)
    self.engine = Engine(program, decoder)

  def __call__(
    self,
    weights: Weights,
    prompts: Prompts,
    first_index: int = 0,
    progress: Callable[[int], None] | None = None,
  ) -> list[Example]:
    """Returns `copies` rollouts for each prompt, in order. Each starts with its prompt.

    Rollout i uses the random stream `first_index * copies + i` of the seed. `progress` is told of
    each finished rollout.
    """
    requests, rollouts = self.requests(prompts, first_index), {}
    for sample in self.stream(weights, requests):
      if sample.is_done:
        rollouts[sample.index, sample.copy] = self.rollout(sample)
        if progress:
          progress(1)
    return [rollouts[key] for key in sorted(rollouts)]

  def requests(self, prompts: Prompts, first_index: int = 0) -> list[Request]:
    requests: list[Request] = []
    for index, example in enumerate(self.encoded(prompts), first_index):
      if not len(example.input_ids):
        raise UserError(f'Prompt {len(requests) + 1} is empty. There is nothing to continue.')
      streams = range(index * self._copies, (index + 1) * self._copies)
      limit = self._text_limit if example.is_running_text else self._id_limit
      requests.append(Request(example.input_ids, streams, self._settings.max_steps, limit))
    return requests

  def stream(self, weights: Weights, requests: Sequence[Request]) -> Iterator[Sample]:
    """Yields each sample whenever it has grown. The caller may end one by setting `is_done`."""
    if self._needs_check:
      checks.check_decoding(self._program, weights, use_cache=self._settings.use_cache)
      self._needs_check = False
    steps, (prompts, longest) = self._settings.max_steps, self._shape
    lengths = np.array([len(request.ids) + request.max_tokens - steps for request in requests])
    for width, group in _by_length(np.maximum(lengths, 1), longest):
      own = {index: requests[index] for index in group.tolist()}
      samples = sum(len(request.streams) for request in own.values())
      slots = prompts * self._copies or min(samples, rows_that_fit(self._program, width + steps))
      # Halving the decoding batch as samples finish costs a compilation for each new size. That
      # pays off in RL, which draws several samples per prompt at every training step.
      halvings = _HALVINGS if self._copies > 1 else 0
      yield from self.engine.run(weights, own, slots, width + steps, halvings)

  def rollout(self, sample: Sample) -> Example:
    """The prompt and its sampled tokens as an example, with a loss on the sampled tokens."""
    tokens, temperature = sample.tokens, self._settings.temperature
    mask = (np.arange(len(tokens.ids)) >= len(sample.parts[0].ids)).astype(np.float32)
    example = Example(tokens.ids, mask, logprobs=tokens.logprobs, routed_experts=tokens.routes)
    if temperature in (0, 1):
      return example
    return example._replace(
      sampling_temperature=np.full_like(mask, temperature),
      tempered_logprobs=tokens.tempered_logprobs,
    )

  def encoded(self, prompts: Prompts) -> list[Example]:
    """The prompts as checked token ids. A lone text, list of ids or chat is one prompt."""
    return [self._encoded(prompt, number) for number, prompt in enumerate(_listed(prompts), 1)]

  def _encoded(self, prompt: Any, number: int) -> Example:
    if isinstance(prompt, Example):
      return prompt
    tokenizer, limits = self._tokenizer, self._program.blueprint.limits
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
      return prompt_of({'prompt': list(prompt)}, limits, tokenizer, number)
    if isinstance(prompt, str) and tokenizer is None:
      raise UserError('A prompt of text needs a TOKENIZER.')
    ids = tokenizer.encode_prompt(prompt) if tokenizer and isinstance(prompt, str) else prompt
    checked = fields.tokenized_example({'input_ids': ids}, limits, None)
    return checked._replace(is_running_text=isinstance(prompt, str))


def _listed(prompts: Any) -> list[Any]:
  if isinstance(prompts, str | bytes | Mapping | Example):
    return [prompts]
  items = list(prompts.tolist() if hasattr(prompts, 'tolist') else prompts)
  return [items] if items and isinstance(items[0], numbers.Number | Mapping) else items


def stop_tokens(settings: Decode, tokenizer: Tokenizer | None) -> list[int]:
  is_published = settings.stop_tokens == settings.published_stops
  is_outdated = is_published and tokenizer and tokenizer.template_digest
  if settings.stop_tokens is not None and not is_outdated:
    return list(settings.stop_tokens)
  return tokenizer.stop_ids if tokenizer else []


def _by_length(lengths: np.ndarray, fixed_width: int) -> Iterator[tuple[int, np.ndarray]]:
  """Groups prompts by length. Yields each group's padded width and indices, shortest first.

  Each group costs a compilation, so one takes all prompts longer than a quarter of its width.
  """
  if not len(lengths):
    return
  longest = int(lengths.max())
  width = fixed_width if longest <= fixed_width else 1 << (longest - 1).bit_length()
  is_one_group = width == fixed_width or width <= _SHORT_PROMPT
  is_shorter = lengths <= (0 if is_one_group else width // 4)
  shorter = np.flatnonzero(is_shorter)
  yield from ((size, shorter[group]) for size, group in _by_length(lengths[shorter], fixed_width))
  yield width, np.flatnonzero(~is_shorter)


def misplaced_stop_token(stops: Sequence[int], program: Program) -> str | None:
  """An error message for the first stop token outside the model's vocabulary, or None."""
  size = program.blueprint.vocab_size
  outside = [token for token in stops if not 0 <= token < size]
  return f'The stop token {outside[0]} is outside the vocabulary of {size}.' if outside else None
