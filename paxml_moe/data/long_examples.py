"""What becomes of a chat, pair or rollout that is longer than a row."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from paxml_moe import errors
from paxml_moe.data.records import Example

Choice = Literal['split', 'truncate', 'drop', 'error']
CHOICES = get_args(Choice)
# The kinds of example that LONG_EXAMPLES applies to, as warnings and errors name them.
MASKED, ROLLOUT, PREFERENCE_PAIR = 'an example', 'a rollout', 'a preference pair'
_FATES = {
  'split': 'It is split, so its later parts are learnt without its beginning',
  'truncate': 'It is truncated, or dropped if that leaves it no loss',
  'drop': 'It is dropped',
}


class RowLimit(NamedTuple):
  """How long examples fit a row of `seq_len` targets. Text and unmasked ids are always split."""

  seq_len: int
  choice: Choice = 'split'
  splits_rollouts: bool = False  # True for a job of release 0.1.0, which split long rollouts.

  def check(self, tokens: int, kind: str = MASKED) -> None:
    """Raises for an example that is too long, unless it can be split, truncated or dropped."""
    may_split = kind == MASKED or (kind == ROLLOUT and self.splits_rollouts)
    if self.choice == 'error' or (self.choice == 'split' and not may_split):
      splitting = ', or to split, which learns its later parts without its beginning.'
      raise errors.UserError(
        f'{kind} of {tokens:,} tokens is longer than a row. Raise MAX_SEQ_LEN from {self.seq_len} '
        f'to {tokens - 1}, or set LONG_EXAMPLES to truncate or drop'
        f'{splitting if may_split else f". {kind.capitalize()} is never split."}'
      )

  @property
  def fate(self) -> str:
    others = ', '.join(choice for choice in CHOICES if choice != self.choice)
    return (
      f'the example is longer than a row of {self.seq_len:,} tokens (MAX_SEQ_LEN). '
      f'{_FATES[self.choice]}. LONG_EXAMPLES can also be {others}.'
    )

  def fit(self, example: Example) -> Example:
    """The example as it is packed: whole or truncated, or with no tokens if it is dropped."""
    if len(example.input_ids) <= self.seq_len + 1 or not (kind := kind_of(example)):
      return example
    self.check(len(example.input_ids), kind)
    if self.choice == 'split':
      return example
    kept = truncated(example, self.seq_len + 1)
    teaches = has_loss(kept) and not has_same_answers(kept)
    return kept if self.choice == 'truncate' and teaches else truncated(example, 0)


def kind_of(example: Example) -> str | None:
  """The kind of an example, or None for text and unmasked ids."""
  if example.rejected_start is not None:
    return PREFERENCE_PAIR
  if example.advantages is not None or example.logprobs is not None:
    return ROLLOUT
  return None if example.loss_mask is None else MASKED


def truncated(example: Example, count: int) -> Example:
  """The first `count` tokens. The two documents of a pair share them, as evenly as they can."""
  places, start = np.arange(len(example.input_ids)), example.rejected_start or 0
  places[start:] -= start  # Each token's position in its own document.
  kept = np.sort(np.argsort(places, kind='stable')[:count])

  def cut(value: Any) -> Any:
    if isinstance(value, dict):
      return {name: cut(item) for name, item in value.items()}
    return value[kept] if np.ndim(value) else value

  shorter = Example(*map(cut, example))
  return shorter._replace(rejected_start=int((kept < start).sum())) if start else shorter


def has_loss(example: Example) -> bool:
  """Whether an example has a target with a loss. A pair needs one in each answer."""
  mask, starts = example.loss_mask, [example.rejected_start] if example.rejected_start else []
  return mask is None or all(part[1:].any() for part in np.split(mask, starts))


def has_same_answers(example: Example) -> bool:
  """Whether a truncated pair's answers are the same. An odd length gives one a token more."""
  if example.rejected_start is None:
    return False
  chosen, rejected = np.split(example.input_ids, [example.rejected_start])
  length = min(len(chosen), len(rejected))
  return abs(len(chosen) - len(rejected)) <= 1 and (chosen[:length] == rejected[:length]).all()
