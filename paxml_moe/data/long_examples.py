"""What becomes of a chat, pair or rollout that is longer than a row."""

from typing import Literal, NamedTuple, get_args

from paxml_moe import errors
from paxml_moe.data import records

Choice = Literal['split', 'truncate', 'drop', 'error']
CHOICES = get_args(Choice)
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

  def is_exceeded_by(self, example: records.Example) -> bool:
    return len(example.input_ids) > self.seq_len + 1 and example.is_masked

  def refusal(self, tokens: int, unsplittable: str | None = None) -> str | None:
    """The error for an example that is too long, unless it can be split, truncated or dropped."""
    may_split = unsplittable is None or (unsplittable == records.ROLLOUT and self.splits_rollouts)
    if self.choice in ('truncate', 'drop') or (self.choice == 'split' and may_split):
      return None
    what = f'a {unsplittable}' if unsplittable else 'an example'
    splitting = ', or to split, which learns its later parts without its beginning.'
    return (
      f'{what} of {tokens:,} tokens is longer than a row. Raise MAX_SEQ_LEN from {self.seq_len} '
      f'to {tokens - 1}, or set LONG_EXAMPLES to truncate or drop'
      f'{splitting if may_split else f". A {unsplittable} is never split."}'
    )

  def check(self, tokens: int, unsplittable: str | None = None) -> None:
    if refusal := self.refusal(tokens, unsplittable):
      raise errors.UserError(refusal)

  @property
  def fate(self) -> str:
    others = ', '.join(choice for choice in CHOICES if choice != self.choice)
    return (
      f'the example is longer than a row of {self.seq_len:,} tokens (MAX_SEQ_LEN). '
      f'{_FATES[self.choice]}. LONG_EXAMPLES can also be {others}.'
    )

  def fit(self, example: records.Example) -> records.Example:
    """The example as it is packed: whole or truncated, or with no tokens if it is dropped."""
    if not self.is_exceeded_by(example):
      return example
    self.check(len(example.input_ids), example.unsplittable_kind)
    if self.choice == 'split':
      return example
    kept = example.first(self.seq_len + 1)
    teaches = kept.has_loss and not kept.has_same_answers
    return kept if self.choice == 'truncate' and teaches else example.first(0)
