"""What a new job reads by default, and what a job that is under way goes on reading."""

import json

import pytest

from paxml_moe import errors
from paxml_moe.config import saved
from paxml_moe.data import examples, inputs, prompts, sources, tokenizers
from paxml_moe.templates import instantiate
from tests.data import harness
from tests.data.harness import LIMITS

BOOK = '# Chapter one\n\nIt was a dark\nand stormy night.\n\n  The end.'
LINES = [line for line in BOOK.splitlines() if line]


def masked(*lengths):
  return [{'input_ids': [5] * length, 'loss_mask': [1] * length} for length in lengths]


@pytest.mark.parametrize('name', ['book.txt', 'book.md'])
def test_running_text_stays_together_and_the_log_names_the_other_choice(name, caplog):
  caplog.set_level('INFO')
  path = harness.write(name, BOOK.replace('\n', '\r\n'))
  assert harness.texts(harness.evaluate(path)) == [BOOK]
  assert 'TEXT_UNIT=line' in caplog.text
  assert harness.texts(harness.evaluate(path, text_unit='line')) == LINES


def test_a_large_text_is_cut_only_between_paragraphs_and_seldom():
  book = '\n\n'.join(f'Paragraph {n}\nhas two lines.' for n in range(10_000))
  passages = harness.texts(harness.evaluate(harness.write('a.txt', book), seq_len=100_000))
  assert '\n\n'.join(passages) == book
  assert 1 < len(passages) <= 5


def test_each_line_is_still_a_prompt():
  path, tokenizer = harness.write('a.txt', BOOK), tokenizers.load('bytes')
  for purpose in ('prompt', 'score'):
    found = examples.read_examples(path, LIMITS, tokenizer, harness.packed('other.txt'), purpose)
    assert [tokenizer.decode(example.input_ids) for example in found] == LINES
  data = prompts.PromptInput(data=path, tokenizer='bytes', batch_size=8, seq_len=128)
  assert [prompt.given for prompt in data.prompts(LIMITS)] == LINES


@pytest.mark.parametrize('is_tokenized', [False, True])
def test_long_examples_are_refused_with_a_length_that_holds_them_all(is_tokenized):
  path = harness.write('a.jsonl', harness.jsonl(masked(3, 10, 1500, 12)))
  if is_tokenized:
    inputs.tokenize_corpus(harness.packed(path), path := 'tokens')
  with pytest.raises(errors.UserError, match='from 8 to 1499, .*truncate.*drop.*split') as refusal:
    harness.packed(path, seq_len=8, skip_broken_records=True).identity(LIMITS)
  assert is_tokenized or refusal.match('3 of 4 examples. The longest is .*a.jsonl, line 3')
  assert len(harness.token_lists(harness.evaluate(path, seq_len=1499))) == 4


def test_a_stream_stops_at_a_long_example_past_those_that_were_checked():
  class Late(sources.StreamSource):
    def read(self, seed):
      return masked(*[3] * 300, 100)

  with pytest.raises(errors.UserError, match='record 301: an example of 100 tokens'):
    harness.evaluate(Late())


@pytest.mark.parametrize('version', [1, 2])
def test_a_job_under_way_keeps_its_lines_and_its_splitting(version):
  data = [harness.write('a.txt', BOOK), harness.write('a.jsonl', harness.jsonl(masked(100)))]
  released = harness.packed(data, reading_version=version, text_unit='line', long_examples='split')
  harness.take(reader := released.open(LIMITS), 2)
  cursor, today = reader.cursor(), harness.packed(data)
  assert today.continuing(cursor).identity(LIMITS) == released.identity(LIMITS)
  assert 'text_unit' not in released.fingerprint()['corpus']
  harness.assert_same(harness.take(today.open(LIMITS, cursor=cursor), 5), harness.take(reader, 5))


@pytest.mark.parametrize(
  ('fields', 'expected'),
  [
    ({}, [BOOK]),
    ({'reading_version': 2, 'long_examples': 'split'}, [BOOK]),
    ({'reading_version': 3}, LINES),
  ],
  ids=['0.1.0', '0.2.0', 'chosen'],
)
def test_the_defaults_in_a_releases_saved_config_follow_the_cursor(fields, expected):
  shape = {'batch_size': 2, 'seq_len': 64, 'tokenizer': 'bytes', 'is_training': False}
  fields = fields | shape | {'data': harness.write('a.txt', BOOK), 'text_unit': 'line'}
  datasets = [{'config': 'paxml_moe.data.inputs:PackedInput', 'fields': fields}]
  config = {'format_version': 1, 'name': 'Old', 'task': None, 'datasets': datasets}
  experiment = saved.File(harness.write('old.json', json.dumps(config))).experiment()
  (data,) = instantiate(experiment().datasets())
  assert harness.texts(data.open(LIMITS)) == expected
  assert data.long_examples is None
  assert harness.texts(data.continuing({'reading_version': 2}).open(LIMITS)) == LINES
