"""`--mode=decode`."""

import json
import logging
from typing import Any

from paxml_moe.data.examples import Example, read_examples
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.inference.sampling import Sampler
from paxml_moe.launcher.launch import Launch
from paxml_moe.system import processes
from paxml_moe.system.tables import finite_or_none, printable

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  flags, limits, tokenizer = launch.flags, launch.program.blueprint.limits, launch.tokenizer
  examples = read_examples(flags.input, limits, tokenizer, launch.job.train_input)
  prompts = [example.input_ids for example in examples]
  sampler = Sampler(launch.program, tokenizer)
  loaded = launch.weights()
  records = [_as_record(rollout, tokenizer) for rollout in sampler(loaded.weights, prompts)]
  if not flags.output:
    for record in records:
      _log.info('%s\n', printable(str(record.get('text', record['input_ids']))))
  elif processes.is_leader():
    with open(flags.output, 'w', encoding='utf-8') as file:
      file.writelines(json.dumps(finite_or_none(record)) + '\n' for record in records)
    _log.info('Wrote %d rollouts to %s.', len(records), flags.output)
  return {'step': loaded.step, 'rollouts': len(records), 'output': flags.output}


def _as_record(rollout: Example, tokenizer: Tokenizer | None) -> dict[str, Any]:
  record = {
    name: value.tolist() for name, value in rollout._asdict().items() if hasattr(value, 'tolist')
  }
  record['loss_mask'] = list(map(int, record['loss_mask']))
  if tokenizer is not None:
    record['text'] = tokenizer.decode(rollout.input_ids)
  return record
