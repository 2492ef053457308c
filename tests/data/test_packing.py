"""Seeded properties of packing, sharing between hosts, and resuming."""

import collections
import json
import tracemalloc

import numpy as np
import pytest

from paxml_moe import errors
from paxml_moe.data import batch, inputs, shuffling
from tests.data import harness
from tests.data.harness import LIMITS

SEEDS = range(12)


def random_corpus(seed, as_rollouts=False):
  """Documents that use each token id once, with per-token fields that follow from the id."""
  rng = np.random.default_rng(seed)
  shape = {'batch_size': int(rng.integers(1, 7)), 'seq_len': int(rng.integers(1, 20))}
  lengths = rng.choice([2, 3, 5, 9, shape['seq_len'] + 1, 45], size=rng.integers(1, 20))
  lengths = np.minimum(lengths, shape['seq_len'] + 1) if as_rollouts else lengths
  documents = np.split(np.arange(1, lengths.sum() + 1), np.cumsum(lengths)[:-1])
  records = [
    {
      'input_ids': ids.tolist(),
      'loss_mask': (ids % 3 > 0).tolist(),
      'advantages': (ids / 4).tolist() if as_rollouts else None,
      'logprobs': (-ids / 8).tolist() if as_rollouts else None,
      'routed_experts': route_of(ids).tolist(),
    }
    for ids in documents
  ]
  path = harness.write('corpus.jsonl', harness.jsonl(records))
  return path, documents, shape | {'long_examples': 'split'}


def route_of(ids):
  return (ids[..., None, None] + np.array([[0, 1], [3, 5]])) % 8


@pytest.mark.parametrize('seed', SEEDS)
def test_evaluation_sees_each_target_exactly_once(seed):
  path, documents, shape = random_corpus(seed)
  seen = [token for s in harness.segments(harness.evaluate(path, **shape)) for token in s['labels']]
  assert seen == [token for ids in documents for token in ids[1:]]


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize('read', [harness.train, harness.evaluate])
def test_every_field_moves_with_its_token(seed, read):
  path, _, shape = random_corpus(seed, as_rollouts := seed % 2)
  batches = read(path, **shape)
  for s in harness.segments(batches):
    np.testing.assert_array_equal(s['labels'], s['input_ids'] + 1)
    np.testing.assert_array_equal(s['positions'], np.arange(len(s['labels'])))
    np.testing.assert_array_equal(s['weights'], s['labels'] % 3 > 0)
    if as_rollouts:
      np.testing.assert_array_equal(s['advantages'], s['labels'] / 4)
      np.testing.assert_array_equal(s['sampler_logprobs'], -s['labels'] / 8)
    np.testing.assert_array_equal(s['forced_routed_experts'], route_of(s['input_ids']))
  for one in batches:
    padding = one.segment_ids == 0
    assert one.input_ids.shape == (shape['batch_size'], shape['seq_len'])
    assert not one.weights[padding].any()
    assert (one.forced_routed_experts[padding] == batch.NO_EXPERT).all()


@pytest.mark.parametrize('seed', SEEDS)
def test_a_tokenized_example_that_fits_is_never_split(seed):
  path, documents, shape = random_corpus(seed)
  document_of = {token: ids.tolist() for ids in documents for token in ids}
  for piece in harness.token_lists(harness.train(path, 20, **shape)):
    document = document_of[piece[0]]
    assert piece == document or len(document) > shape['seq_len'] + 1


@pytest.mark.parametrize('seed', SEEDS)
def test_a_row_continues_a_long_document_where_it_stopped(seed):
  path, documents, shape = random_corpus(seed)
  pieces = harness.token_lists(harness.train(path, 60, **shape | {'batch_size': 1}))
  firsts, lasts = {ids[0] for ids in documents}, {ids[-1] for ids in documents}
  for piece, following in zip(pieces, pieces[1:], strict=False):
    assert following[0] in firsts if piece[-1] in lasts else following[0] == piece[-1]


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize('is_mixture', [False, True])
def test_any_hosts_continue_from_any_other_hosts(seed, is_mixture):
  path, _, shape = random_corpus(seed)
  data = {path: 2, harness.write_texts('text.jsonl'): 1} if is_mixture else path
  source, rng = harness.packed(data, seed=seed, **shape), np.random.default_rng(seed)
  unbroken, cursor = source.open(LIMITS), None
  for _ in range(5):
    rows = rng.permutation(shape['batch_size'])
    hosts = [*np.array_split(rows, rng.integers(1, len(rows) + 1)), rows[:1]]
    readers = [source.open(LIMITS, own, cursor) for own in hosts]
    for expected in harness.take(unbroken, rng.integers(0, 9)):
      for own, reader in zip(hosts, readers, strict=True):
        share = batch.Batch(*(None if value is None else value[own] for value in expected))
        harness.assert_same([next(reader)], [share])
    cursor = json.loads(json.dumps(inputs.merge_cursors([each.cursor() for each in readers])))


def test_every_host_evaluates_the_same_number_of_batches():
  path, _, _ = random_corpus(3)
  source = harness.packed(path, batch_size=4, seq_len=8, is_training=False, long_examples='split')
  halves = [list(source.open(LIMITS, rows)) for rows in ([0, 1], [2, 3])]
  joined = [np.concatenate([a.labels, b.labels]) for a, b in zip(*halves, strict=True)]
  np.testing.assert_array_equal(joined, [one.labels for one in source.open(LIMITS)])


def test_evaluation_cuts_documents_alike_at_any_batch_size():
  path = harness.write_texts('text.jsonl')
  one, five = (harness.evaluate(path, batch_size=size, seq_len=20) for size in (1, 5))
  assert harness.token_lists(one) == harness.token_lists(five)


def test_each_epoch_holds_every_document_once_in_a_new_order():
  path = harness.write_ids('ids.jsonl', ([n, n] for n in range(40)))
  epochs = np.reshape([b.labels for b in harness.train(path, 30, batch_size=4, seq_len=1)], (3, 40))
  assert all(sorted(epoch) == list(range(40)) for epoch in epochs)
  assert len({tuple(epoch) for epoch in epochs} | {tuple(range(40))}) == 4


def test_the_seed_changes_the_order():
  path = harness.write_ids('ids.jsonl', ([n, n] for n in range(40)))
  first, second = (harness.train(path, 1, seed=seed)[0].labels for seed in (0, 1))
  assert (first != second).any()


def test_very_uneven_documents_are_read_equally_often():
  documents = [np.full(length, n) for n, length in enumerate([400, 3, 3, 20, 3])]
  batches = harness.train(harness.write_ids('ids.jsonl', documents), 1500, batch_size=8, seq_len=16)
  targets = collections.Counter(int(n) for one in batches for n in one.labels[one.weights > 0])
  times_read = [targets[n] / (len(ids) - 1) for n, ids in enumerate(documents)]
  assert max(times_read) < 1.1 * min(times_read)


def test_rows_inside_one_long_document_share_it():
  path = harness.write('book.txt', 'word ' * 100_000)
  reader = harness.packed(path, batch_size=64).open(LIMITS)
  tracemalloc.start()
  next(reader)
  held, _ = tracemalloc.get_traced_memory()
  tracemalloc.stop()
  assert held < 2 * 4 * 500_000  # Two copies of it, as int32.


def test_text_fills_every_training_row():
  assert all(one.weights.all() for one in harness.train(harness.write_texts('text.jsonl')))


def test_a_mixture_shares_rows_by_weight_whatever_the_sizes():
  short = harness.write_ids('short.jsonl', [[1, 1]] * 50)
  long = harness.write_ids('long.jsonl', [[2] * 300])
  labels = np.array([one.labels for one in harness.train({short: 3, long: 1}, 100, seq_len=8)])
  assert (labels == 1).mean() == pytest.approx(0.75, abs=0.02)
  assert (labels == 2).mean() == pytest.approx(0.25, abs=0.02)


def test_evaluating_a_mixture_reads_each_part_once():
  parts = {harness.write_texts('a.jsonl', ['a']): 9, harness.write_texts('b.jsonl', ['b', 'c']): 1}
  assert harness.texts(harness.evaluate(parts)) == ['a', 'b', 'c']


def test_a_cursor_is_refused_for_another_batch_size_or_unmerged():
  path = harness.write_texts('text.jsonl', harness.TEXTS * 300)
  cursor = harness.packed(path).open(LIMITS, rows=[0]).cursor()
  with pytest.raises(errors.UserError, match='global batch of 2 rows, not 4'):
    harness.packed(path, batch_size=4).open(LIMITS, cursor=cursor)
  with pytest.raises(errors.UserError, match='lacks row 1'):
    harness.packed(path).open(LIMITS, cursor=cursor)


@pytest.mark.parametrize('size', [1, 2, 3, 7, 64, 1000])
def test_each_shuffled_epoch_is_a_permutation(size):
  epochs = shuffling.shuffled_epochs(np.arange(3 * size), size, 5).reshape(3, size)
  assert (np.sort(epochs) == np.arange(size)).all()
