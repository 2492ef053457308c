"""The files from which we and transformers build the same model and read the same tokens."""

import argparse
import inspect
import json
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from paxml_moe.data import tokenizers

_BATCHES = 16


def write_inputs(
  folder: pathlib.Path,
  name: str,
  config: Mapping[str, Any],
  rows: int,
  length: int,
  documents_per_row: int = 1,
) -> dict[str, Any]:
  """Writes the config, and random tokens that fill each row with documents of one length.

  Returns the knobs with which the `HuggingFace` experiment trains on them.
  """
  (config_file := folder / f'{name}.config.json').write_text(json.dumps(config))
  shape = (_BATCHES * rows * documents_per_row, length // documents_per_row + 1)
  ids = np.random.default_rng(0).integers(config['vocab_size'], size=shape)
  tokens_file = folder / f'{name}.{rows}x{length}.jsonl'
  return {
    'HF_MODEL': str(config_file),
    'TRAIN_DATA': _write(tokens_file, ids),
    'GLOBAL_BATCH_SIZE': rows,
    'MAX_SEQ_LEN': length,
    'WARMUP_STEPS': 0,
  }


def write_text(folder: pathlib.Path, model: str, rows: int, length: int) -> str:
  """Tokens of real text, which a trained router needs in order to route as it usually does."""
  ids = np.asarray(tokenizers.load(model).encode(inspect.getsource(argparse)))
  ids = np.resize(ids, (_BATCHES * rows, length + 1))
  return _write(folder / f'text.{rows}x{length}.jsonl', ids)


def _write(file: pathlib.Path, ids: np.ndarray) -> str:
  file.write_text(''.join(json.dumps({'input_ids': row}) + '\n' for row in ids.tolist()))
  return str(file)
