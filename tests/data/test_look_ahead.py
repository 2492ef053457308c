"""Training looks ahead for examples that fill each row, and still reads each once an epoch."""

import itertools

import numpy as np
import pytest

from paxml_moe.data import packing, sources
from tests.data import harness
from tests.data.counting import (
  WIDE,
  Stream,
  assert_resumes_anywhere,
  saved,
  targets,
  through_phases,
  write_counting,
)

SEEDS = range(6)
IN_ORDER = {'reading_version': 3}


class Records(sources.StreamSource):
  def __init__(self, records):
    self._records = records

  def read(self, seed):
    return self._records


def padding(batches):
  return np.mean([one.segment_ids == 0 for one in batches])


def firsts(one):
  """The first token of each example in a batch."""
  return one.input_ids[(one.positions == 0) & (one.segment_ids > 0)].tolist()


@pytest.mark.parametrize('seed', range(30))
def test_the_fullest_subset_is_the_best_of_all_subsets(seed):
  rng = np.random.default_rng(seed)
  lengths, room = rng.integers(1, 90, 7).tolist(), int(rng.integers(1, 200))
  sums = (sum(some) for size in range(8) for some in itertools.combinations(lengths, size))
  chosen = packing.fullest_subset(lengths, room, slack=0)
  assert sum(lengths[n] for n in set(chosen)) == max(total for total in sums if total <= room)


@pytest.mark.parametrize('is_stream', [False, True])
@pytest.mark.parametrize('are_pairs', [False, True])
@pytest.mark.parametrize('num_epochs', [None, 1])
def test_examples_of_about_600_tokens_leave_little_padding(is_stream, are_pairs, num_epochs):
  def record(length):
    if are_pairs:
      return {'prompt': 'p', 'chosen': 'c' * (length // 3), 'rejected': 'r' * (2 * length // 3)}
    return {'prompt': 'p', 'completion': 'c' * length}

  records = list(map(record, np.random.default_rng(0).integers(200, 1000, 400).tolist()))
  source = Records(records) if is_stream else harness.write('a.jsonl', harness.jsonl(records))
  options = {'seq_len': 4096, 'num_epochs': num_epochs}
  limits = WIDE._replace(pairs=are_pairs)
  batches = harness.take(harness.packed(source, **options).open(limits), 25)
  in_order = harness.take(harness.packed(source, **options, **IN_ORDER).open(limits), 25)
  assert padding(batches) < 0.02 and padding(in_order) > 0.05
  if are_pairs:
    answers = [text[len(text) // 2] for text in harness.texts(batches)]
    assert answers == ['c', 'r'] * (len(answers) // 2)


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize('is_stream', [False, True])
def test_an_epoch_ends_before_the_next_begins_and_the_count_of_batches_holds(seed, is_stream):
  path, documents = write_counting(np.random.default_rng(seed).integers(2, 66, 150))
  data = harness.packed(Stream(documents) if is_stream else path, batch_size=3, num_epochs=3)
  reader, seen, epochs, cursors = data.open(WIDE), [], [], []
  for one in reader:
    seen += firsts(one)
    epochs.append(reader.epoch)
    cursors.append(saved(reader))
    assert reader.epoch == pytest.approx(len(seen) / 150)
  assert (np.sort(np.reshape(seen, (3, 150))) == [ids[0] for ids in documents]).all()
  for done, cursor in list(enumerate(cursors, 1))[seed::9]:
    assert data.open(WIDE, [], cursor).count_batches() == len(cursors) - done
    assert data.open(WIDE, [], cursor).epoch == pytest.approx(epochs[done - 1])


@pytest.mark.parametrize(('size', 'is_stream'), [(40, False), (1100, False), (40, True)])
@pytest.mark.parametrize('num_epochs', [None, 2.5])
def test_waiting_examples_are_resumed_exactly(size, is_stream, num_epochs):
  path, documents = write_counting(np.random.default_rng(0).integers(2, 80, size))
  source = Stream(documents) if is_stream else path
  assert_resumes_anywhere(harness.packed(source, batch_size=3, num_epochs=num_epochs), 30)


def test_an_example_that_fits_beside_no_other_is_not_put_off():
  _, documents = write_counting([30, 65, *[9, 17, 25] * 100])
  stream = Records([{'input_ids': ids.tolist()} for ids in documents])
  assert firsts(harness.take(harness.packed(stream, batch_size=1).open(WIDE), 2)[1]) == [30]


@pytest.mark.parametrize('seed', SEEDS)
def test_waiting_examples_survive_new_phases_and_a_longer_run(seed):
  rng = np.random.default_rng(seed)
  path, documents = write_counting(rng.integers(2, 80, [400, 1100][seed % 2]))
  stages = [
    (harness.packed(path, batch_size=2, **IN_ORDER), 4),
    *((harness.packed(path, batch_size=int(size)), 6) for size in rng.integers(1, 6, 3)),
    (harness.packed(path, batch_size=4, num_epochs=1.3), 10_000),
    (harness.packed(path, batch_size=3, num_epochs=2), 10_000),
  ]
  assert targets(through_phases(*stages)) == {int(n): 2 for ids in documents for n in ids[1:]}


@pytest.mark.parametrize('seed', SEEDS)
def test_text_among_whole_examples_is_learnt_once_an_epoch(seed):
  rng = np.random.default_rng(seed)
  letters = {chr(code): int(rng.integers(1, 60)) for code in range(48, 123)}
  records = [
    {'text': letter * count} if rng.integers(2) else {'input_ids': [ord(letter) + 3] * count + [1]}
    for letter, count in letters.items()
  ]
  path = harness.write('a.jsonl', harness.jsonl(records))
  stages = [(harness.packed(path, num_epochs=epochs), 999) for epochs in (0.3, 0.7, 1.5, 2)]
  once = targets(harness.evaluate(path))
  assert targets(through_phases(*stages)) == once + once


def test_a_resumed_stream_counts_each_broken_record_once():
  _, documents = write_counting(np.random.default_rng(0).integers(2, 66, 300))
  records = [each for ids in documents for each in ({'input_ids': ids.tolist()}, {'input_ids': 1})]
  data = harness.packed(Records(records), skip_broken_records=True)
  unbroken, cursor = data.open(WIDE), None
  for _ in range(20):
    next(unbroken), next(resumed := data.open(WIDE, cursor=cursor))
    assert (cursor := saved(resumed)) == saved(unbroken)


@pytest.mark.parametrize('version', [1, 2, 3])
def test_a_job_of_an_earlier_reading_version_keeps_its_examples_in_order(version):
  _, documents = write_counting(np.random.default_rng(0).integers(2, 66, 100))
  stream, cursor = Records([{'input_ids': ids.tolist()} for ids in documents]), None
  data, seen = harness.packed(stream, reading_version=version), []
  for _ in range(15):
    seen += firsts(next(reader := data.open(WIDE, cursor=cursor)))
    data, cursor = harness.packed(stream), saved(reader)
  assert seen == [ids[0] for ids in documents[: len(seen)]]
