"""The files from which we and transformers build the same model and read the same tokens."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

_BATCHES = 16


def write_inputs(
  folder: pathlib.Path, name: str, config: Mapping[str, Any], rows: int, length: int
) -> dict[str, Any]:
  """Writes the config, and random tokens that fill each row with one document.

  Returns the knobs with which the `HuggingFace` experiment trains on them.
  """
  (config_file := folder / f'{name}.config.json').write_text(json.dumps(config))
  ids = np.random.default_rng(0).integers(config['vocab_size'], size=(_BATCHES * rows, length + 1))
  tokens_file = folder / f'{name}.{rows}x{length}.jsonl'
  tokens_file.write_text(''.join(json.dumps({'input_ids': row}) + '\n' for row in ids.tolist()))
  return {
    'HF_MODEL': str(config_file),
    'TRAIN_DATA': str(tokens_file),
    'GLOBAL_BATCH_SIZE': rows,
    'MAX_SEQ_LEN': length,
    'WARMUP_STEPS': 0,
  }
