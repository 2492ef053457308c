"""`--mode=preview`."""

import collections
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from paxml_moe.data.records import Example, counted
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.launcher.launch import Launch
from paxml_moe.utils.formatting import printable

_log = logging.getLogger(__name__)
_LISTED, _SHOWN, _SHOWN_TOKENS = 20, 5, 1000
_COUNTED_EXAMPLES, _COUNTED_TOKENS = 20_000, 5_000_000


def run(launch: Launch) -> list[dict[str, Any]]:
  data, listed = launch.input, list[Example]()
  parts = data.in_file_order(launch.abstract_program.limits)
  tokenizer = None if data.data == 'synthetic' else launch.tokenizer
  for name, (size, examples) in parts.items():
    first = list(itertools.islice(examples, _LISTED))
    for number, example in enumerate(first[:_SHOWN], 1):
      _log.info('\n%s, example %d:\n%s', name, number, _marked(example, tokenizer))
    _log.info('\n%s: %s', name, _counts(itertools.chain(first, examples), size, data.seq_len))
    listed += first
  _log.info('What stands between ⟦ and ⟧ has a loss.')
  return [
    {'input_ids': example.input_ids.tolist(), 'loss_mask': example.is_target().astype(int).tolist()}
    for example in listed[:_LISTED]
  ]


def _marked(example: Example, tokenizer: Tokenizer | None) -> str:
  ids, has_loss = example.input_ids[:_SHOWN_TOKENS], example.is_target()[:_SHOWN_TOKENS]
  is_text = tokenizer is not None and ids.max() < tokenizer.vocab_size
  edges = np.flatnonzero(np.diff(has_loss)) + 1
  text = ''
  for run, mask in zip(np.split(ids, edges), np.split(has_loss, edges), strict=True):
    spelt = tokenizer.spell(run) if tokenizer and is_text else f' {" ".join(map(str, run))} '
    text += f'⟦{spelt}⟧' if mask[0] else spelt
  rest = len(example.input_ids) - len(ids)
  return printable(text) + f' ... and {counted(rest, "token")} more' * bool(rest)


def _counts(examples: Iterator[Example], size: int | None, seq_len: int) -> str:
  total, longest = collections.Counter[str](), 0
  for example in examples:
    length = len(example.input_ids)
    total.update(
      examples=1, tokens=length, loss=example.is_target().sum(), long=length > seq_len + 1
    )
    longest = max(longest, length)
    if total['examples'] >= _COUNTED_EXAMPLES or total['tokens'] >= _COUNTED_TOKENS:
      break
  which = counted(total['examples'], 'example')
  if next(examples, None) is not None:
    which = f'{f"of {size:,} examples, " if size else ""}the first {total["examples"]:,}'
  return (
    f'{which}: {counted(total["tokens"], "token")}, of which {total["loss"]:,} have a loss. The '
    f'longest has {longest:,}, and {total["long"]:,} are longer than a row of {seq_len:,}.'
  )
