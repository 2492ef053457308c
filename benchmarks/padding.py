"""Measures how much of each training batch is padding, and how fast examples are packed.

  python -m benchmarks.padding

The examples are tokenized, and are never split. The rate is per CPU second, for one core.
"""

import argparse
import itertools
import os
import pathlib
import tempfile
import time

import numpy as np
import orjson

from paxml_moe.data import batch, cache, inputs

LIMITS = batch.ModelLimits(vocab_size=10)
SEQ_LEN, ROWS = 4096, (1, 2, 16)
IN_ORDER = 3  # The last reading version that packs without looking ahead.


def write_corpus(path: pathlib.Path, shape: str, mean: int, size: int) -> None:
  """Lengths are uniform up to twice the mean, or log-normal with σ = 0.7, and capped at a row."""
  rng, sigma = np.random.default_rng(mean), 0.7
  if shape == 'uniform':
    lengths = rng.uniform(0, 2 * mean, size)
  else:
    lengths = rng.lognormal(np.log(mean) - sigma**2 / 2, sigma, size)
  with path.open('wb') as stream:
    for length in lengths.astype(int).clip(2, SEQ_LEN):
      stream.write(orjson.dumps({'input_ids': [1] * length}) + b'\n')


def measure(data: inputs.PackedInput, rows: int) -> tuple[float, float]:
  """The share of padding in the first `rows` rows, and the examples packed per second."""
  reader, padding, examples = data.open(LIMITS), [], 0
  start = time.process_time()
  for one in itertools.islice(reader, rows // data.batch_size):
    padding.append(np.mean(one.segment_ids == 0))
    examples += one.segment_ids.max(axis=1).sum()
  return float(np.mean(padding)), examples / (time.process_time() - start)


def report(path: pathlib.Path, label: str, rows: int) -> None:
  def run(batch_size: int, **fields: int) -> tuple[float, float]:
    data = inputs.PackedInput(data=path, batch_size=batch_size, seq_len=SEQ_LEN, **fields)
    return measure(data, rows)

  found = {batch_size: run(batch_size) for batch_size in ROWS}
  in_order = run(2, reading_version=IN_ORDER)
  shares = ' | '.join(f'{share:.2%}' for share, _ in [*found.values(), in_order])
  print(f'| {label} | {shares} | {found[2][1]:,.0f} | {in_order[1]:,.0f} |', flush=True)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--means', type=int, nargs='+', default=[100, 600, 1500])
  parser.add_argument('--examples', type=int, default=20_000)
  parser.add_argument('--rows', type=int, default=3200)
  flags = parser.parse_args()
  print('| Lengths | 1 row | 2 rows | 16 rows | 2 rows, in order | Examples/s | In order |')
  print('|---|--:|--:|--:|--:|--:|--:|')
  for mean, shape in itertools.product(flags.means, ('uniform', 'log-normal')):
    with tempfile.TemporaryDirectory() as name:
      os.environ[cache.ENVIRONMENT_VARIABLE] = os.path.join(name, 'cache')
      write_corpus(path := pathlib.Path(name, 'corpus.jsonl'), shape, mean, flags.examples)
      report(path, f'Mean {mean}, {shape}', flags.rows)


if __name__ == '__main__':
  main()
