"""An adapter for lm-evaluation-harness. Importing this needs the `eval` extra."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from paxml_moe import sharding
from paxml_moe.base_task import Decode
from paxml_moe.context import TOKEN_AXES
from paxml_moe.data import chat, packing
from paxml_moe.data.batch import Batch
from paxml_moe.data.records import Example, notify
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.errors import UserError
from paxml_moe.inference.batching import map_rows, rows_that_fit
from paxml_moe.inference.sampling import Sampler, stop_tokens
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.training.step.objective import context_of

_log = logging.getLogger(__name__)
_GENERATED_TOKENS = 256  # lm-evaluation-harness's own default.
_PROMPT_TOKENS = 2048  # Enough for most few-shot prompts.
# Generation options that are not implemented, with the value at which each does nothing.
_WITHOUT_EFFECT = (('num_beams', 1), ('repetition_penalty', 1), ('min_p', 0))


class HarnessModel(TemplateLM):
  """Answers the harness's requests. One that exceeds MAX_SEQ_LEN is truncated on the left.

  `load_weights` is not called until the first request, so an unsupported task fails early.
  """

  backend = 'causal'

  def __init__(
    self, program: Program, load_weights: Callable[[], Weights], tokenizer: Tokenizer
  ) -> None:
    super().__init__()
    self._program, self._weights = program, functools.cache(load_weights)
    # Tasks and chat templates spell special tokens in their prompts, whatever PARSE_SPECIAL_TOKENS.
    self._tokenizer = tokenizer.configured(tokenizer.adds_bos, True, tokenizer.chat_date)

    def score(weights: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
      batch = jax.tree.map(lambda field: sharding.constrain(field, TOKEN_AXES), batch)
      readout = program.model(weights, context_of(batch)).readout
      return readout.logprobs(batch.labels), readout.likeliest() == batch.labels

    self._score = program.jit(score)

  @property
  def eot_token_id(self) -> int | None:
    return self._tokenizer.eos_id

  @property
  def prefix_token_id(self) -> int:
    for token in (self._tokenizer.bos_id, self.eot_token_id):
      if token is not None:
        return token
    raise UserError('This task starts a text with BOS or EOS, and TOKENIZER has neither.')

  @property
  def tokenizer_name(self) -> str:
    return self._tokenizer.name

  def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
    template = self._tokenizer.chat_template()
    rendering = template.render(chat_history, {}, True, continues=not add_generation_prompt)
    for warning in rendering.warnings:
      notify(f'In some requests, {warning}')
    return rendering.text.replace(chat.SPECIAL, '')

  def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
    encode = (
      self._tokenizer.encode if add_special_tokens is False else self._tokenizer.encode_prompt
    )
    return encode(string).tolist()

  def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
    totals, owners, windows = [0.0] * len(requests), [], []
    for number, request in enumerate(requests):
      tokens, length = self.tok_encode(*request.args), self._program.seq_len
      for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, length, 1):
        owners.append(number)
        windows.append((None, *utils.make_disjoint_window(window)))
    for number, scored in zip(owners, self._loglikelihood_tokens(windows), strict=True):
      totals[number] += scored[0]
    return totals

  def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
    by_options, texts = collections.defaultdict(list), [''] * len(requests)
    for number, request in enumerate(requests):
      by_options[repr(request.args[1])].append(number)
    for numbers in by_options.values():
      settings, ends = self.generation_settings(requests[numbers[0]].args[1])
      contexts = [self.tok_encode(requests[number].args[0]) for number in numbers]
      for index, text in self._answers(contexts, settings, ends):
        texts[numbers[index]] = text
    return texts

  def generation_settings(self, given: dict[str, Any]) -> tuple[Decode, list[str]]:
    """The sampler's settings and the stop strings, from a task's `generation_kwargs`."""
    options: dict[str, Any] = dict(normalize_gen_kwargs(given, _GENERATED_TOKENS))
    ends, steps = options.pop('until'), options.pop('max_gen_toks')
    samples, temperature = options.pop('do_sample'), options.pop('temperature', None)
    top_k = options.pop('top_k', None) or 0  # Tasks write 0 or -1 to turn top-k off.
    tokenizer, usual = self._tokenizer, self._program.task.decode
    # Decoded text has no special tokens, so a stop string that is one has to be a stop token.
    special = [ids for ids in map(tokenizer.encode, ends) if not tokenizer.decode(ids)]
    settings = dataclasses.replace(
      usual,
      stop_tokens=stop_tokens(usual, tokenizer) + [ids.item() for ids in special if len(ids) == 1],
      max_steps=steps,
      temperature=float(temperature or 1) if samples else 0.0,
      top_k=top_k if top_k > 0 else None,
      top_p=options.pop('top_p', None),
    )
    for name, value in options.items():
      if (name, value) not in _WITHOUT_EFFECT:
        raise UserError(f'It generates with {name}={value!r}, which is not implemented.')
    if steps >= (length := self._program.seq_len):
      raise UserError(
        f'It generates up to {steps} tokens, and MAX_SEQ_LEN is {length}, which must hold the '
        f'prompt too. Try --fdl.MAX_SEQ_LEN={steps + _PROMPT_TOKENS}.'
      )
    return settings, list(filter(None, ends))

  def _answers(
    self, contexts: list[list[int]], settings: Decode, ends: list[str]
  ) -> Iterator[tuple[int, str]]:
    """Each context's index and answer: what follows any reasoning, up to a stop string."""
    room = self._program.seq_len - settings.max_steps
    _warn_of_truncation(sum(len(ids) > room for ids in contexts), len(contexts))
    prompts = [
      Example(np.array(ids[-room:] or [self.prefix_token_id], np.int32), is_running_text=True)
      for ids in contexts
    ]
    sampler = Sampler(self._program, self._tokenizer, settings=settings)
    for sample in sampler.stream(self._weights(), sampler.requests(prompts)):
      text = self._tokenizer.decode(sample.new_ids)
      if not (sample.is_done or any(end in text for end in ends)):
        continue
      reply = self._tokenizer.parse_reply(sample.new_ids, prompts[sample.index].input_ids)
      if sample.is_done or any(end in reply['content'] for end in ends):
        sample.is_done = True
        # Use the chat parser's `content` only if it split something off, such as a tool call.
        # Otherwise keep the raw text, because generated code needs its leading whitespace.
        whole = self._tokenizer.reply_text(sample.new_ids).strip()
        if reply.keys() != {'role', 'content'} or reply['content'].strip() not in ('', whole):
          text = reply['content']
        for end in ends:
          text = text.partition(end)[0]
        yield sample.index, text

  def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
    program, length = self._program, self._program.seq_len
    if (longest := max((len(answer) for *_, answer in requests), default=0)) > length:
      raise UserError(f'A continuation has {longest} tokens, which is more than MAX_SEQ_LEN.')
    sequences = [np.array(context + answer, np.int32) for _, context, answer in requests]
    _warn_of_truncation(sum(len(ids) > length + 1 for ids in sequences), len(sequences))
    # Pack the requests into sequences by first-fit decreasing.
    rows: list[list[packing.Segment]] = []
    free, ends = np.zeros(len(sequences), int), {}
    for number in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
      ids = sequences[number][-length - 1 :]
      fitting = np.flatnonzero(free[: len(rows)] >= len(ids) - 1)
      if (row := fitting[0] if len(fitting) else len(rows)) == len(rows):
        rows.append([])
        free[row] = length
      rows[row].append(packing.Segment.of(Example(ids)))
      free[row] -= len(ids) - 1
      ends[number] = row, length - free[row]
    logprobs, is_greedy = map_rows(
      program,
      lambda part: self._score(self._weights(), part),
      packing.assemble(rows, length, frozenset(), None),
      rows_that_fit(program, length),
    )
    places = [
      (row, slice(end - len(answer), end))
      for number, (*_, answer) in enumerate(requests)
      for row, end in [ends[number]]
    ]
    return [(float(logprobs[at].sum()), bool(is_greedy[at].all())) for at in places]


def _warn_of_truncation(count: int, total: int) -> None:
  if count:
    _log.warning(
      '%d of %d requests exceed MAX_SEQ_LEN, and are truncated on the left.', count, total
    )
