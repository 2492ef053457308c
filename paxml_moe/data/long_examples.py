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
  """A row holds `seq_len` targets. Text, and token ids with no mask, are always split."""

  seq_len: int
  choice: Choice = 'split'
  splits_rollouts: bool = False  # As release 0.1.0 did.

  def is_exceeded_by(self, example: records.Example) -> bool:
    is_whole = example.loss_mask is not None or example.is_rollout
    return is_whole and len(example.input_ids) > self.seq_len + 1

  def check(self, tokens: int, is_rollout: bool = False) -> None:
    """Raises unless an example that is too long can be split, truncated or dropped."""
    if self.choice == 'error' or (
      self.choice == 'split' and is_rollout and not self.splits_rollouts
    ):
      raise errors.UserError(
        f'{"a rollout" if is_rollout else "an example"} of {tokens:,} tokens is longer than a row. '
        f'Raise MAX_SEQ_LEN from {self.seq_len:,} to {tokens - 1:,}, or set LONG_EXAMPLES to '
        f'truncate or drop.{" A rollout is never split." * is_rollout}'
      )

  @property
  def fate(self) -> str:
    others = ', '.join(choice for choice in CHOICES if choice != self.choice)
    return (
      f'the example is longer than a row of {self.seq_len:,} tokens (MAX_SEQ_LEN). '
      f'{_FATES[self.choice]}. LONG_EXAMPLES can also be {others}.'
    )

  def fit(self, example: records.Example) -> records.Example:
    """What is packed. One that is dropped has no tokens."""
    if len(example.input_ids) <= self.seq_len + 1 or not self.is_exceeded_by(example):
      return example
    self.check(len(example.input_ids), example.is_rollout)
    if self.choice == 'split':
      return example
    kept = example.first(self.seq_len + 1)
    has_loss = kept.loss_mask is None or kept.loss_mask[1:].any()
    return kept if self.choice == 'truncate' and has_loss else example.first(0)
