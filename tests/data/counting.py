"""Corpora in which each id occurs once, to count what training reads through resumes and phases."""

import collections
import json

import numpy as np

from paxml_moe.data import inputs, phases, sources
from tests.data import harness

WIDE = harness.LIMITS._replace(vocab_size=100_000)


def write_counting(lengths, name='a.jsonl', first=0):
  """Documents in which each id occurs once."""
  ids = np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
  return harness.write_ids(name, ids), ids


def targets(batches):
  return collections.Counter(int(n) for one in batches for n in one.labels[one.weights > 0])


def saved(*readers):
  return json.loads(json.dumps(inputs.merge_cursors([reader.cursor() for reader in readers])))


def assert_resumes_anywhere(data, count):
  """On two hosts, after every batch."""
  cursor, rows = None, range(data.batch_size)
  for expected in harness.take(data.open(WIDE), count):
    readers = [data.open(WIDE, own, cursor) for own in (rows[:1], rows[1:])]
    found = np.concatenate([next(reader).labels for reader in readers])
    np.testing.assert_array_equal(found, expected.labels)
    cursor = saved(*readers)


class Stream(sources.StreamSource):
  def __init__(self, documents):
    self._records = [{'input_ids': ids.tolist()} for ids in documents]

  def read(self, seed):
    return self._records if seed is None else np.random.default_rng(seed).permutation(self._records)


def through_phases(*stages):
  """The batches of each (input, steps) in turn, with a resume inside each."""
  cursor = identity = None
  for data, steps in stages:
    if cursor:
      cursor = phases.remapped_cursor(cursor, identity, data.identity(WIDE), data.batch_size)
      cursor |= data.conventions
    for count in (1, steps - 1):
      yield from harness.take(reader := data.open(WIDE, cursor=cursor), count)
      cursor, identity = saved(reader), data.identity(WIDE)
