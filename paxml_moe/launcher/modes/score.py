"""`--mode=score`."""

import logging
import zipfile
from typing import Any

import numpy as np

from paxml_moe.data import files
from paxml_moe.data.examples import read_examples
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError, check_choice, explaining_write_errors, prefixed
from paxml_moe.inference import scoring
from paxml_moe.launcher.launch import Launch
from paxml_moe.storage import Path

_log = logging.getLogger(__name__)
_ARRAYS = ('input_ids', 'segment_ids', 'forced_routed_experts')


def run(launch: Launch) -> dict[str, Any]:
  flags, limits = launch.flags, launch.program.blueprint.limits
  examples = []
  if flags.input.lower().endswith('.npz'):
    arrays = _read_arrays(flags.input)
  else:
    options = launch.job.train_input
    examples = list(read_examples(flags.input, limits, launch.tokenizer, options, 'score'))
    arrays = scoring.stack_examples(examples)
  with prefixed(f'{flags.input}:'):
    batch = scoring.checked_batch(limits, **arrays)
  loss_mask = np.roll(batch.weights > 0, 1, axis=1).astype(np.int8)
  for row, example in enumerate(examples):
    loss_mask[row, : len(example.input_ids)] = example.is_target()
  scored = {'input_ids': batch.input_ids, 'segment_ids': batch.segment_ids, 'loss_mask': loss_mask}

  loaded = launch.weights()
  scores = scoring.Scorer(launch.program)(loaded.weights, **arrays)
  if processes.is_leader():
    found = {name: array for name, array in scores._asdict().items() if array is not None}
    with explaining_write_errors(path := Path.of(flags.output)), path.open('wb') as file:
      np.savez(file, **found, **scored)
  _log.info('Wrote the scores of %d sequences to %s.', len(scores.logprobs), flags.output)
  return {'step': loaded.step, 'rows': len(scores.logprobs), 'output': flags.output}


def _read_arrays(path: str) -> dict[str, Any]:
  try:
    with (
      files.one(path).open(decompress=False) as file,
      np.load(file, allow_pickle=False) as archive,
    ):
      arrays = dict(archive)
  except (ValueError, TypeError, zipfile.BadZipFile) as error:
    raise UserError(f'{path} is not an .npz file of plain arrays: {error}') from None
  for name in arrays:
    check_choice(f'array in {path}:', name, _ARRAYS)
  if 'input_ids' not in arrays:
    raise UserError(f'{path} has no array input_ids.')
  return arrays
