"""Made-up documents, for runs that test or time a model."""

import numpy as np

from paxml_moe.data import batch, documents, parsing, records, shuffling
from paxml_moe.data.sources import base

NAME = 'synthetic'
_TRAINING_DOCUMENTS = 1 << 30
_EVALUATION_BATCHES = 2


class Synthetic(base.Source):
  """Documents of uneven length that count upwards from a random token, which a model can learn.

  A task's extra fields are random numbers from 0 to 1. A rejected answer counts downwards.
  """

  def __init__(self, is_training: bool, batch_size: int, seq_len: int) -> None:
    self.name, self.is_finite, self._seq_len = NAME, not is_training, seq_len
    self._rows = None if is_training else _EVALUATION_BATCHES * batch_size

  def open(self, parser: parsing.Parser) -> base.Corpus:
    return _SyntheticCorpus(parser.limits, self._seq_len, self._rows)


class _SyntheticCorpus(base.IndexedCorpus):
  def __init__(self, limits: batch.ModelLimits, seq_len: int, rows: int | None) -> None:
    self._vocab_size, self._seq_len, self._seed = limits.vocab_size, seq_len, int(rows is None)
    self._extra_fields, self._pairs = limits.extra_fields, limits.pairs
    self._size = _TRAINING_DOCUMENTS if rows is None else self._documents_in(rows)

  def __len__(self) -> int:
    return self._size

  def example(self, index: int) -> records.Example:
    first = shuffling.mix(self._seed + 2, index) % self._vocab_size
    ids = (first + np.arange(self._num_targets(index) + 1)) % self._vocab_size
    extras = {
      name: np.random.default_rng([index, number]).random(len(ids), np.float32)
      for number, name in enumerate(self._extra_fields)
    }
    example = records.Example(ids.astype(np.int32), extras=extras or None)
    if not self._pairs:
      return example
    kept = example.input_ids[: max(len(ids) - 1, 2)]  # Both answers must fit in one row.
    answers = records.Example(kept), records.Example(kept[::-1])
    numbers = {name: np.asarray(values[0]) for name, values in extras.items()}
    return documents.preference_pair(*answers)._replace(extras=numbers or None)

  def _num_targets(self, index: int) -> int:
    """A document's length, from a sixteenth of a row to half a row."""
    shortest = max(1, self._seq_len // 16)
    choices = max(1, self._seq_len // 2 - shortest + 1)
    return shortest + shuffling.mix(self._seed, index) % choices

  def _documents_in(self, rows: int) -> int:
    count = 0
    for _ in range(rows):
      free = self._seq_len
      while (free := free - self._num_targets(count)) >= 0:
        count += 1
    return count
