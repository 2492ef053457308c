"""Divides a source into the examples to train on and those that EVAL_SPLIT holds out.

The division depends on no seed, so that all runs on the same data have the same held-out set.
"""

import bisect
import logging
import zlib

import numpy as np

from paxml_moe import errors
from paxml_moe.data import parsing, records, shuffling
from paxml_moe.data.sources import base, read_ahead, synthetic


class Split(base.Source):
  """One side of a source of which `share` is held out."""

  def __init__(self, whole: base.Source, share: float, is_training: bool) -> None:
    if not whole.is_finite or isinstance(whole, synthetic.Synthetic):
      raise errors.UserError(
        f'EVAL_SPLIT needs data with an end, and {whole.name} may be endless. Set EVAL_DATA.'
      )
    self.name, self.whole, self.share, self.is_training = whole.name, whole, share, is_training

  def fingerprint(self) -> str:
    side = 'without' if self.is_training else 'only'
    return f'{self.whole.fingerprint()}, {side} EVAL_SPLIT={self.share:g}'

  def open(self, parser: parsing.Parser) -> base.Corpus:
    whole = self.whole.open(parser)
    part = _Indexed(whole, self) if isinstance(whole, base.IndexedCorpus) else _Stream(whole, self)
    part.batch_fields, part.used_options = whole.batch_fields, whole.used_options
    return part


class Blocks:
  """Cuts `size` examples into equal blocks, and holds out one at random from each.

  So a sorted corpus is covered evenly, and either side is indexed with no table.

  Attributes:
    count: How many are held out.
  """

  def __init__(self, size: int, share: float, name: str) -> None:
    self._size, self.count = size, max(round(size * share), 1)
    if self.count >= size:
      raise errors.UserError(
        f'{name} has {records.counted(size, "example")}, so EVAL_SPLIT={share:g} leaves none to '
        'train on. If each line of a text file is an example, set TEXT_UNIT=line.'
      )

  def held_out(self, block: int) -> int:
    """The index in the corpus of the held-out example number `block`."""
    start, stop = self._start(block), self._start(block + 1)
    return start + shuffling.mix(0, block) % (stop - start)

  def trained(self, number: int) -> int:
    """The index in the corpus of the training example with this number."""
    block = bisect.bisect(range(self.count), number, key=lambda at: self._start(at) - at) - 1
    return number + block + (number + block >= self.held_out(block))

  def _start(self, block: int) -> int:
    return block * self._size // self.count


class _Indexed(base.IndexedCorpus):
  def __init__(self, whole: base.IndexedCorpus, split: Split) -> None:
    blocks, self._whole = Blocks(len(whole), split.share, split.name), whole
    self._index = blocks.trained if split.is_training else blocks.held_out
    self._size = len(whole) - blocks.count if split.is_training else blocks.count
    self.is_remote, self.skipped_records = whole.is_remote, whole.skipped_records
    self.cache_key = whole.cache_key and (whole.cache_key, split.share, split.is_training)
    if not split.is_training:
      report(split.name, blocks, len(whole), whole.content_keys())

  def __len__(self) -> int:
    return self._size

  def example(self, index: int) -> records.Example:
    return self._whole.example(self._index(int(index)))

  def fetch(self, index: int) -> read_ahead.Fetched:
    return self._whole.fetch(self._index(int(index)))


def report(name: str, blocks: Blocks, size: int, keys: np.ndarray | None) -> None:
  """Logs the division, and warns of held-out examples that have a copy in the training part.

  `keys` [size] are equal for equal examples. They are None if finding them would be costly.
  """
  held = f'{blocks.count:,} of the {size:,} examples of {name}'
  records.notify(f'EVAL_SPLIT holds out {held}.', logging.INFO)
  if keys is not None:
    indexes = np.fromiter(map(blocks.held_out, range(blocks.count)), np.int64)
    if copies := int(np.isin(keys[indexes], np.delete(keys, indexes)).sum()):
      records.notify(
        f'{name} repeats records: {copies:,} of the {blocks.count:,} that EVAL_SPLIT holds out '
        'are trained on too, so eval_loss is too low. Remove the duplicates, or set EVAL_DATA.'
      )


class _Stream(base.Corpus):
  """A stream's order changes with each epoch, so an example's tokens decide its side."""

  def __init__(self, whole: base.Corpus, split: Split) -> None:
    self._whole, self._split = whole, split

  @property
  def skipped_records(self) -> int:
    return self._whole.skipped_records

  @skipped_records.setter
  def skipped_records(self, count: int) -> None:
    self._whole.skipped_records = count

  def feed(self, start: base.Position, seed: int | None) -> base.Feed:
    split, has_any = self._split, False
    for position, example in self._whole.feed(start, seed):
      digest = shuffling.mix(0, zlib.crc32(np.asarray(example.input_ids, '<i4').tobytes()))
      if (digest / 2**64 >= split.share) == split.is_training:
        has_any = True
        yield position, example
      elif position[0] > start[0] + 1 and not has_any:
        break
    if not has_any:
      use = 'train on' if split.is_training else 'evaluate'
      raise errors.UserError(f'EVAL_SPLIT={split.share:g} leaves nothing of {split.name} to {use}.')
