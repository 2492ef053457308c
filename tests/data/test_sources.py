"""Finding data, indexing it, and the sources that need no other library."""

import gzip
import json
import os
import pathlib
import shutil
import subprocess
import sys
import threading
import time

import fsspec
import numpy as np
import pytest

from paxml_moe import errors
from paxml_moe.data import batch, cache, inputs, sources
from paxml_moe.storage import Path
from tests.data import harness
from tests.data.harness import LIMITS, TEXTS
from tests.data.megatron_files import write_megatron

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def folder():
  harness.write('corpus/a[1].txt', 'a\n')
  harness.write_texts('corpus/b.jsonl', ['b'])
  harness.write('corpus/deep/c.csv', 'text\nc\n')
  for name in ('README.md', '.hidden.txt', 'dataset_info.json'):
    harness.write(f'corpus/{name}', 'not data')


@pytest.mark.parametrize(
  ('data', 'expected'),
  [
    ('corpus', 'abc'),
    ('corpus/*', 'abc'),
    ('corpus/**/*.csv', 'c'),
    ('corpus/a[1].txt', 'a'),
    (['corpus/deep/', pathlib.Path('corpus/b.jsonl'), 'corpus/*.jsonl'], 'cb'),
  ],
)
def test_paths_globs_and_folders_name_each_data_file_once(folder, data, expected):
  assert ''.join(harness.texts(harness.evaluate(data))) == expected


def test_links_are_followed(folder):
  os.mkdir('links')
  os.symlink('.', 'links/loop')
  os.symlink('../corpus/deep', 'links/folder')
  os.symlink('../corpus/b.jsonl', 'links/file.jsonl')
  assert harness.texts(harness.evaluate('links')) == ['b', 'c']
  harness.write_texts('corpus/b.jsonl', ['changed'])
  assert harness.texts(harness.evaluate('links')) == ['changed', 'c']


@pytest.mark.parametrize(
  ('data', 'message'),
  [
    ('corpus/*.parquet', r"No file matches 'corpus/\*.parquet'"),
    (['corpus', 'corpus/b.jsnol'], 'Did you mean b.jsonl'),
    ('python_stdlib', 'Did you mean python-stdlib'),
    ('', 'No file matches'),
    ([], 'Data cannot be'),
    (None, 'Data cannot be'),
    (['corpus', 'synthetic'], 'dict of weights'),
    ({'corpus': -1}, 'weight of corpus'),
    ({'corpus': 0}, 'no part has a weight'),
    ('nothing://corpus', 'Cannot open'),
  ],
)
def test_data_that_names_nothing_is_an_error(folder, data, message):
  with pytest.raises(errors.UserError, match=message):
    harness.train(data)


def test_text_needs_a_tokenizer_that_fits_the_model_and_ids_do_not():
  text, small = harness.write_texts('text.jsonl'), batch.ModelLimits(100)
  with pytest.raises(errors.UserError, match='Set TOKENIZER'):
    harness.train(text, tokenizer=None)
  with pytest.raises(errors.UserError, match='259 tokens.*vocabulary of 100'):
    harness.packed(text, skip_broken_records=True).open(small)
  assert next(harness.packed(harness.write_ids('ids.jsonl', [[1, 99]])).open(small)).labels.all()


def test_gs_urls_go_through_fsspec(monkeypatch):
  class Bucket(fsspec.get_filesystem_class('memory')):
    protocol, store, pseudo_dirs = 'gs', {}, ['']

    @classmethod
    def _strip_protocol(cls, path):
      return '/' + path.removeprefix('gs://').strip('/')

  monkeypatch.setitem(sys.modules['fsspec.registry']._registry, 'gs', Bucket)
  local = harness.write_texts('a.jsonl')
  Bucket().pipe_file('gs://bucket/data/a.jsonl', pathlib.Path(local).read_bytes())
  inputs.tokenize_corpus(harness.packed('gs://bucket/data'), 'gs://bucket/tokens')
  for url in ('gs://bucket/data/*.jsonl', 'gs://bucket/tokens'):
    harness.assert_same(harness.train(url), harness.train(local))


def test_a_host_reads_only_its_share_and_resuming_reads_no_more():
  source = harness.packed(harness.write_texts('a.jsonl', ['x' * 2000] * 2000), seq_len=2000)
  reader = source.open(LIMITS)
  source.fingerprint()
  harness.take(reader, 500)
  before = harness.bytes_read()
  source.fingerprint()
  harness.take(source.open(LIMITS, [1], reader.cursor()), 100)
  assert 200_000 < harness.bytes_read() - before < 250_000  # Of 4 MB, and 400 kB in these batches.


def test_resuming_needs_no_cached_index():
  source = harness.packed(harness.write_texts('a.jsonl'))
  reader = source.open(LIMITS)
  harness.take(reader, 3)
  shutil.rmtree(os.environ[cache.ENVIRONMENT_VARIABLE])
  resumed = source.open(LIMITS, cursor=reader.cursor())
  harness.assert_same(harness.take(resumed, 3), harness.take(reader, 3))


def test_a_damaged_index_is_built_again():
  path = harness.write_texts('a.jsonl')
  expected = harness.train(path)
  (index,) = pathlib.Path(os.environ[cache.ENVIRONMENT_VARIABLE]).glob('*/*/index')
  index.write_bytes(b'')
  harness.assert_same(harness.train(path), expected)


def write_compressed(name):
  return harness.write(f'{name}.jsonl.gz', gzip.compress(harness.jsonl([name * 400_000]).encode()))


def copies():
  """The first letter of each corpus of which the cache has a copy."""
  found = pathlib.Path(os.environ[cache.ENVIRONMENT_VARIABLE]).glob('*/*/copy')
  return ''.join(sorted(json.loads(path.read_text())['text'][0] for path in found))


def train_in_another_process(path):
  script = f'from tests.data import harness; r = harness.packed({path!r}).open(harness.LIMITS)'
  environment = os.environ | {'PYTHONPATH': str(ROOT)}
  subprocess.run([sys.executable, '-c', script], check=True, env=environment)


def test_a_cached_copy_is_closed_to_other_users_and_named_in_the_log(caplog):
  caplog.set_level('INFO')
  (root := pathlib.Path(os.environ[cache.ENVIRONMENT_VARIABLE], 'indexes')).mkdir(parents=True)
  root.chmod(0o755)  # As releases made it.
  harness.train(write_compressed('a'))
  (copy,) = root.glob('*/copy')
  assert root.stat().st_mode & 0o077 == 0
  assert f'copy of a.jsonl.gz (0.4 MB) is cached in {copy.parent}' in caplog.text


def test_the_cache_keeps_within_its_limit_but_spares_what_a_run_is_reading(monkeypatch):
  monkeypatch.setenv('PAXML_MOE_CACHE_GB', '0.001')  # Two copies fit.
  reader = harness.packed(write_compressed('a')).open(LIMITS)
  for name in 'bc':
    train_in_another_process(write_compressed(name))
  assert copies() == 'ac'
  monkeypatch.setenv('PAXML_MOE_CACHE_GB', '0.0001')  # None fits.
  train_in_another_process(write_compressed('d'))
  assert copies() == 'a' and next(reader).weights.all()


def test_a_file_that_changes_during_a_run_is_noticed():
  reader = harness.packed(harness.write_texts('a.jsonl', ['old'])).open(LIMITS)
  harness.write_texts('a.jsonl', ['new'])
  with pytest.raises(errors.UserError, match='changed while'):
    next(reader)


def test_the_fingerprint_follows_content_and_not_location():
  original = harness.packed(harness.write_texts('a.jsonl', ['old'])).fingerprint()
  assert harness.packed(harness.write_texts('moved/b.jsonl', ['old'])).fingerprint() == original
  stat = os.stat('a.jsonl')
  harness.write_texts('a.jsonl', ['new'])
  os.utime('a.jsonl', ns=(stat.st_atime_ns, stat.st_mtime_ns))
  assert harness.packed('a.jsonl').fingerprint()['corpus'] != original['corpus']
  assert harness.packed('moved', tokenizer=None).fingerprint()['tokenizer'] != original['tokenizer']


def test_a_tokenized_folder_gives_the_batches_of_its_source():
  masked = [{'input_ids': [5, 70_000, 7], 'loss_mask': [0, 0, 1]}]
  data = [harness.write_texts('a.jsonl'), harness.write('b.jsonl', harness.jsonl(masked))]
  manifests = [
    inputs.tokenize_corpus(harness.packed(path), f'tokens/{number}')
    for number, path in enumerate(data)
  ]
  assert manifests[0]['tokens'] == sum(len(text.encode()) + 1 for text in TEXTS)
  limits = batch.ModelLimits(70_001)
  expected = harness.take(harness.packed(data).open(limits), 6)
  for name in ('tokens', 'tokens/*', 'tokens/*/*'):
    harness.assert_same(
      harness.take(harness.packed(name, tokenizer=None).open(limits), 6), expected
    )
  with pytest.raises(errors.UserError, match='token id 70000, outside the vocabulary'):
    harness.train('tokens')


@pytest.mark.parametrize(
  ('name', 'change', 'message'),
  [
    ('tokens.bin', lambda content: content[:-1], 'missing or damaged'),
    ('tokens.bin', lambda content: b'\7' + content[1:], 'document 1 is damaged'),
    ('tokenized.json', lambda content: content.replace(b'sion": 1', b'sion": 2'), 'version 2'),
    ('tokenized.json', lambda content: content.replace(b'y": "bytes', b'y": "x'), 'TOKENIZER is'),
  ],
)
def test_a_tokenized_folder_that_cannot_be_trusted_is_refused(name, change, message):
  inputs.tokenize_corpus(harness.packed(harness.write_texts('a.jsonl')), 'tokens')
  path = pathlib.Path('tokens', name)
  path.write_bytes(change(path.read_bytes()))
  with pytest.raises(errors.UserError, match=message):
    harness.evaluate('tokens')


def test_tokenizing_overwrites_nothing_and_drops_no_field():
  path = harness.write('in/a.jsonl', '{"input_ids": [1, 2], "advantages": [0, 1]}')
  with pytest.raises(errors.UserError, match='not empty'):
    inputs.tokenize_corpus(harness.packed(path), 'in')
  with pytest.raises(errors.UserError, match='rollouts'):
    inputs.tokenize_corpus(harness.packed(path), 'out')
  routed = harness.write('b.jsonl', '{"input_ids": [1, 2], "routed_experts": [[[1]]]}')
  with pytest.raises(errors.UserError, match='does not keep them'):
    inputs.tokenize_corpus(harness.packed(routed, skip_broken_records=True), 'out')


@pytest.mark.parametrize('needs', [{'pairs': True}, {'extra_fields': ('score',)}], ids=str)
def test_files_of_ids_are_refused_for_a_task_that_needs_other_fields(needs):
  inputs.tokenize_corpus(harness.packed(harness.write_texts('a.jsonl')), 'tokens')
  for data in ('tokens', write_megatron('set', [[[5, 6]]])):
    with pytest.raises(errors.UserError, match="needs the field '(rejected|score)'"):
      harness.packed(data).open(LIMITS._replace(**needs))


class Listed(sources.SequenceSource):
  def __len__(self):
    return len(TEXTS)

  def __getitem__(self, index):
    return TEXTS[index]


class Streamed(sources.StreamSource):
  def read(self, seed):
    found = [{'text': text} for text in [*TEXTS[:2], None, *TEXTS[2:]]]
    return found if seed is None else np.random.default_rng(seed).permutation(found)


def test_megatrons_sequences_after_the_last_document_edge_are_read():
  path = write_megatron('a', [[[5, 6], [7]], [[8, 9]], [[10, 11]]])
  index = bytearray(pathlib.Path('a.idx').read_bytes())
  for edges, expected in (2, [[5, 6, 7], [8, 9], [10, 11]]), (1, [[5, 6], [8, 9], [10, 11]]):
    index[26] = edges  # Of 4.
    harness.write('a.idx', bytes(index[: -8 * (4 - edges)]))
    assert harness.token_lists(harness.evaluate(path)) == expected


def test_a_users_own_sequence_is_read_like_a_file():
  harness.assert_same(harness.train(Listed()), harness.train(harness.write_texts('a.jsonl')))


@pytest.mark.parametrize('stop', range(1, 8))
def test_a_stream_resumes_on_other_hosts_by_replaying(stop, caplog):
  source = harness.packed(Streamed(), seq_len=20, skip_broken_records=True)
  unbroken = source.open(LIMITS)
  harness.take(unbroken, stop)
  cursor = json.loads(json.dumps(unbroken.cursor()))
  resumed = source.open(LIMITS, [1], cursor)
  for _ in range(6):
    np.testing.assert_array_equal(next(resumed).labels, next(unbroken).labels[1:])
  assert resumed.skipped_records == unbroken.skipped_records > 0
  assert ('replays' in caplog.text) == (cursor['lanes']['0/all'][1] > 0)


def test_synthetic_rows_are_packed_and_its_evaluation_is_two_other_batches():
  training = harness.train('synthetic', 2, batch_size=8, tokenizer='never loaded')
  evaluation = harness.evaluate('synthetic', batch_size=8)
  assert len(evaluation) == 2 and evaluation[1].segment_ids[:, 0].all()
  assert training[0].segment_ids.max() > 1 and training[0].segment_ids.min() == 0
  assert max(one.labels.max() for one in training) < LIMITS.vocab_size
  assert not any(ids in harness.token_lists(evaluation) for ids in harness.token_lists(training))


def test_the_default_corpus_holds_some_files_out_and_loads_no_heavy_library():
  script = """
import sys
from paxml_moe.data import batch, inputs
from paxml_moe.data.sources import python_stdlib
training, held_out = ({f.name for f in python_stdlib.PythonStdlib(t).files} for t in (True, False))
assert len(training) > 300 and len(held_out) > 15 and not training & held_out
assert not any('site-packages' in path or '/test/' in path for path in training)
source = inputs.PackedInput(
  data='python-stdlib', tokenizer='bytes', batch_size=8, seq_len=256, is_training=False)
assert 190_000 < sum(one.weights.sum() for one in source.open(batch.ModelLimits(259))) < 220_000
assert not {'tensorflow', 'seqio', 'jax', 'pyarrow', 'datasets', 'torch'} & set(sys.modules)
"""
  subprocess.run([sys.executable, '-c', script], check=True, cwd=ROOT)


@pytest.mark.parametrize('kind', ['tokenized', 'megatron', 'json'])
@pytest.mark.parametrize('options', [{}, {'num_epochs': 1}], ids=str)
def test_a_distant_corpus_is_read_many_documents_at_a_time(kind, options, monkeypatch):
  documents = [[3 + n % 50, 3 + n // 50] * 4 for n in range(1500)]
  data = harness.write_ids('ids.jsonl', documents)
  if kind == 'megatron':
    data = write_megatron('set', [[ids] for ids in documents])
  if kind == 'tokenized':
    inputs.tokenize_corpus(harness.packed(data), data := 'tokens')

  def batches():
    return harness.take(harness.packed(data, **options).open(LIMITS), 20)

  expected, read, threads = batches(), Path.read_range, []

  def note(*given):
    threads.append(threading.current_thread().name)
    time.sleep(0.002)
    return read(*given)

  monkeypatch.setattr(Path, 'is_in_bucket', True)
  monkeypatch.setattr(Path, 'read_range', note)
  harness.assert_same(batches(), expected)
  assert threads.count('MainThread') <= 2 and len(set(threads)) > 8


def test_a_stalled_request_to_a_bucket_does_not_keep_the_process_alive():
  script = """
import threading
from paxml_moe.data import records
from paxml_moe.data.sources import base

class Stalls(base.IndexedCorpus):
  is_remote = True
  __len__ = lambda self: 9
  example = lambda self, index: threading.Event().wait() if index else records.Example([1, 2])

print(next(Stalls().feed((0, 0), None))[1].input_ids)
"""
  assert (
    subprocess.check_output([sys.executable, '-c', script], cwd=ROOT, timeout=60) == b'[1, 2]\n'
  )
