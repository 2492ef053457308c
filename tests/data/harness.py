"""Writes small corpora, and reads batches back as documents."""

import itertools
import json
import pathlib

import numpy as np

from paxml_moe.data import batch, inputs, tokenizers

ROUTES = batch.RouteShape(num_layers=4, moe_layers=(1, 3), top_k=2, num_experts=8)
LIMITS = batch.ModelLimits(vocab_size=1000, routes=ROUTES)
TEXTS = [
  'Hello, world; "quoted" text.',
  'Café naïve Zürich — déjà vu',
  '  Indented, with 1,234.50',
  'short',
  '文字 and 🙂 at the end',
]


def write(name, content):
  path = pathlib.Path(name)
  path.parent.mkdir(parents=True, exist_ok=True)
  path.write_bytes(content.encode() if isinstance(content, str) else content)
  return str(name)


def jsonl(records):
  return ''.join(json.dumps(record, ensure_ascii=False) + '\n' for record in records)


def write_texts(name, texts=TEXTS):
  return write(name, jsonl({'text': text} for text in texts))


def write_ids(name, documents):
  return write(name, jsonl({'input_ids': [int(token) for token in ids]} for ids in documents))


def packed(data, **fields):
  defaults = {'tokenizer': 'bytes', 'batch_size': 2, 'seq_len': 64}
  return inputs.PackedInput(data=data, **defaults | fields)


def take(reader, count):
  return list(itertools.islice(reader, count))


def train(data, count=4, **fields):
  return take(packed(data, **fields).open(LIMITS), count)


def evaluate(data, **fields):
  held_out = packed(data, is_training=False, **fields)
  if isinstance(data, dict):
    return list(itertools.chain(*held_out.open_each_part(LIMITS).values()))
  return list(held_out.open(LIMITS))


def segments(batches):
  """Each segment as a dict of its slice of every field."""
  for one in batches:
    for row, ids in enumerate(one.segment_ids):
      for segment in range(1, ids.max() + 1):
        fields = one._asdict().items()
        yield {name: value[row][ids == segment] for name, value in fields if value is not None}


def token_lists(batches):
  return [[int(s['input_ids'][0]), *s['labels'].tolist()] for s in segments(batches)]


def texts(batches):
  """The byte-tokenized segments as strings, without their end token."""
  return [bytes(token - 3 for token in ids if token > 2).decode() for ids in token_lists(batches)]


def marked(batches, tokenizer='bytes'):
  """Each segment as text, with ⟦ and ⟧ around what has a loss."""
  spell, found = tokenizers.load(tokenizer).spell, []
  for s in segments(batches):
    tokens = zip([s['input_ids'][0], *s['labels']], [False, *(s['weights'] > 0)], strict=True)
    runs = itertools.groupby(tokens, lambda token: token[1])
    spelt = ((has_loss, spell([token for token, _ in run])) for has_loss, run in runs)
    found.append(''.join(f'⟦{text}⟧' if has_loss else text for has_loss, text in spelt))
  return found


def assert_same(actual, expected):
  assert len(actual) == len(expected) > 0
  for one, other in zip(actual, expected, strict=True):
    np.testing.assert_equal(one._asdict(), other._asdict())


def bytes_read():
  """How much this process has read from files so far."""
  return int(pathlib.Path('/proc/self/io').read_text().split()[1])
