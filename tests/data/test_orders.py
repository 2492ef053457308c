"""Epochs, phases, and rows that must not be copies of each other."""

import itertools

import numpy as np
import pytest

from paxml_moe import errors
from paxml_moe.data import packing, phases, prompts, shuffling, sources, tokenizers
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
from tests.data.harness import LIMITS

SEEDS = range(10)


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize('is_stream', [False, True])
def test_whole_epochs_see_each_target_that_many_times_and_pad_only_the_last_batch(seed, is_stream):
  rng = np.random.default_rng(seed)
  path, documents = write_counting(rng.choice([2, 5, 9, 40], rng.integers(1, 30)))
  shape = {'batch_size': int(rng.integers(2, 9)), 'seq_len': 8, 'num_epochs': 1 + seed % 3}
  data = harness.packed(Stream(documents) if is_stream else path, seed=seed, **shape)
  batches = list(reader := data.open(WIDE))
  assert targets(batches) == {int(n): data.num_epochs for ids in documents for n in ids[1:]}
  assert all(one.weights.any(axis=1).all() for one in batches[:-1])
  assert (reader.epoch, data.open(WIDE, []).count_batches()) == (data.num_epochs, len(batches))
  assert_resumes_anywhere(data, 6)


def test_a_fraction_is_that_share_of_the_tokens_and_a_run_can_be_made_longer():
  path = harness.write('book.txt', 'x' * 1000)
  batches = list(reader := harness.packed(path, num_epochs=1.25).open(LIMITS))
  assert targets(batches).total() == 1250
  rest = harness.packed(path, num_epochs=3).open(LIMITS, cursor=saved(reader))
  assert targets(rest).total() == 1750
  path, _ = write_counting([5] * 10)
  seen = targets(harness.packed(path, num_epochs=0.45).open(LIMITS))
  assert list(seen.values()) == [1] * 20  # The fifth example is finished.


@pytest.mark.parametrize('seed', range(40))
def test_the_count_of_batches_is_what_a_run_reads_after_any_phases(seed):
  rng = np.random.default_rng(seed)

  def record(length):
    ids = {'input_ids': [5] * length}
    return [{'text': 'x' * length}, ids, ids | {'loss_mask': [1] * length}][rng.integers(3)]

  lengths = rng.choice([2, 3, 5, 8, 9, 10, 30], rng.integers(1, 60)).tolist()
  path = harness.write('a.jsonl', harness.jsonl(map(record, [2, *lengths])))
  options = {'seq_len': 8, 'long_examples': rng.choice(['split', 'truncate', 'drop']).item()}
  cursor = identity = None
  for num_epochs in [None] * (seed % 3) + [rng.choice([1, 2.5, 4, 7.1]).item()] * 2:
    data = harness.packed(
      path, batch_size=int(rng.integers(1, 7)), num_epochs=num_epochs, **options
    )
    if cursor:
      cursor = phases.remapped_cursor(cursor, identity, data.identity(WIDE), data.batch_size)
      cursor |= data.conventions
    if num_epochs:
      expected = len(list(data.open(WIDE, cursor=cursor)))
      assert data.open(WIDE, [], cursor).count_batches() == expected
    harness.take(reader := data.open(WIDE, cursor=cursor), 3)
    cursor, identity = saved(reader), data.identity(WIDE)


@pytest.mark.parametrize('num_epochs', [0.1, 0.3, 1, 1.1, 2.7, 3])
@pytest.mark.parametrize('batch_size', [2, 6, 64])
def test_the_count_of_batches_of_prompts_is_what_a_run_reads(num_epochs, batch_size):
  path = harness.write('a.txt', 'a prompt\n' * 10)
  shape = {'batch_size': batch_size, 'group_size': 2, 'seq_len': 128}
  data = prompts.PromptInput(data=path, tokenizer='bytes', num_epochs=num_epochs, **shape)
  next(reader := data.open(LIMITS))
  assert data.open(LIMITS).count_batches() == 1 + len(list(reader))
  assert reader.count_batches() == 0


def test_examples_are_tokenized_once_for_any_number_of_epochs_and_launches(monkeypatch, caplog):
  caplog.set_level('INFO')
  path = harness.write_texts('a.jsonl', ['seven c'] * 2000)
  assert harness.packed(path, num_epochs=1).open(LIMITS).count_batches() == 110
  assert 'Counting the tokens of 2,000 examples' in caplog.text
  monkeypatch.setattr(tokenizers.ByteTokenizer, 'encode', None)
  monkeypatch.setattr(packing.RowPacker, 'next_row', None)
  assert harness.packed(path, num_epochs=64).open(LIMITS).count_batches() == 7000


def test_epochs_are_refused_for_mixtures_and_endless_data():
  class Endless(sources.StreamSource):
    def read(self, seed):
      return itertools.repeat('text')

  mixture = {harness.write_texts('a.jsonl'): 1, harness.write_texts('b.jsonl'): 1}
  for data, message in (mixture, 'mixture'), ('synthetic', 'endless'), (Endless(), 'endless'):
    with pytest.raises(errors.UserError, match=f'NUM_EPOCHS .*{message}'):
      harness.train(data, num_epochs=1)


@pytest.mark.parametrize(
  'lengths', [[5000], [200] * 3, [9] * 16, [9] * 20, [9] * 100, [5000, *[3] * 20]], ids=str
)
@pytest.mark.parametrize('num_epochs', [None, 40])
def test_rows_are_not_copies_while_there_is_other_text(lengths, num_epochs):
  path, documents = write_counting(lengths)
  data = harness.packed(path, batch_size=16, seq_len=8, num_epochs=num_epochs)
  batches = harness.take(data.open(WIDE), 39)
  assert {len(np.unique(one.labels, axis=0)) for one in batches} == {16}
  seen = targets(batches)
  times = [seen[n] for ids in documents for n in ids[1:]]
  assert max(times) - min(times) <= 2 or len(set(lengths)) > 1
  assert_resumes_anywhere(data, 8)


def test_a_book_is_read_through_once_before_any_of_it_again():
  book = ''.join(f'{number:05d} ' for number in range(2000))
  batches = harness.train(harness.write('a.txt', book), 3, batch_size=16, text_unit='file')
  assert ''.join(text[1:] for text in harness.texts(batches)) == book[1 : 1 + 3 * 16 * 64]


def released_permutation(index, size, key):
  """A Feistel network of four rounds, applied until the index is in range."""
  bits = max(2, (size - 1).bit_length())
  lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
  high, low = divmod(index, lows)
  for step in (0, 2):
    high = (high + shuffling.mix(key + step, low)) % highs
    low = (low + shuffling.mix(key + step + 1, high)) % lows
  return index if (index := high * lows + low) < size else released_permutation(index, size, key)


def released_rows(documents, batch_size, steps):
  """Of documents that fill a row each, by the formula that release 0.1.0 documents."""
  seed, size = shuffling.mix(0, 0), len(documents)
  places = (divmod(count, size) for count in range(steps * batch_size))
  order = [released_permutation(place, size, shuffling.mix(seed, epoch)) for epoch, place in places]
  return np.array(documents)[order, 1:].reshape(steps, batch_size, -1)


@pytest.mark.parametrize(('size', 'batch_size'), [(12, 4), (2000, 16), (1, 4), (3, 12)])
def test_a_run_that_never_had_needless_copies_keeps_the_released_order(size, batch_size):
  path, documents = write_counting([5] * size)
  found = harness.take(harness.packed(path, batch_size=batch_size, seq_len=4).open(WIDE), 9)
  np.testing.assert_array_equal([b.labels for b in found], released_rows(documents, batch_size, 9))


def test_a_released_cursor_goes_on_in_its_own_order_and_files():
  _, documents = write_counting([5] * 3, 'set/test.jsonl')
  documents += write_counting([5] * 2, 'set/train.jsonl', first=100)[1]
  lanes = {f'0/{row}': [0, row, 4] for row in range(4)}
  cursor = {'batches': 1, 'batch_size': 4, 'skipped_records': 0, 'lanes': lanes}
  data, expected = harness.packed('set', batch_size=4, seq_len=4), released_rows(documents, 4, 9)
  assert any(len(np.unique(rows, axis=0)) < 4 for rows in expected)
  for rows in expected[1:]:
    np.testing.assert_array_equal(next(reader := data.open(WIDE, cursor=cursor)).labels, rows)
    cursor = saved(reader)


def test_another_limit_on_skipped_records_is_noticed():
  path = harness.write_texts('a.jsonl', ['a', 'x' * 200, 'b'])
  old, new = (harness.packed(path, skip_broken_records=True, max_record_bytes=n) for n in (99, 999))
  assert old.identity(LIMITS) != new.identity(LIMITS)
  with pytest.raises(errors.UserError, match='MAX_RECORD_BYTES'):
    new.open(LIMITS, cursor=saved(old.open(LIMITS)))


@pytest.mark.parametrize('seed', SEEDS)
def test_a_batch_ramp_loses_no_target_and_repeats_none(seed):
  rng = np.random.default_rng(seed)
  path, documents = write_counting(rng.choice([2, 5, 9, 40], [200, 1100][seed % 2]))
  ramp = [(harness.packed(path, batch_size=int(n), seq_len=8), 5) for n in rng.integers(1, 7, 3)]
  to_the_end = (harness.packed(path, batch_size=5, seq_len=8, num_epochs=1), 10_000)
  seen = targets(through_phases(*ramp, to_the_end))
  assert seen == {int(n): 1 for ids in documents for n in ids[1:]}


def test_a_corpus_goes_on_where_it_stood_whichever_phases_left_it_out():
  web, code = (write_counting([5] * 200, f'{n}.jsonl', first=n)[0] for n in (0, 5000))
  stages = [web, {code: 1, web: 1}, code, {web: 3, code: 1}]
  batches = list(
    through_phases(*((harness.packed(d, batch_size=4, seq_len=4), 10) for d in stages))
  )
  assert set(targets(batches).values()) == {1}
  shares = np.reshape([(one.labels < 5000).mean() for one in batches], (4, 10)).mean(axis=1)
  np.testing.assert_allclose(shares, [1, 0.5, 0, 0.75], atol=0.06)
