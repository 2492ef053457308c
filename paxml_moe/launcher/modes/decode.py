"""`--mode=decode`."""

import json
import logging
from typing import Any

from paxml_moe.base_task import Decode
from paxml_moe.data.examples import prompt_of, read_examples
from paxml_moe.data.records import Example, counted
from paxml_moe.data.sources import python_stdlib
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.distributed import processes
from paxml_moe.inference.sampling import Sampler
from paxml_moe.launcher import outputs
from paxml_moe.launcher.launch import Launch
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import finite_or_none, format_duration, printable

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  flags, limits, tokenizer = launch.flags, launch.program.blueprint.limits, launch.tokenizer
  if flags.prompt is None:
    prompts = list(read_examples(flags.input, limits, tokenizer, launch.job.train_input))
  else:
    prompts = [prompt_of({'text': flags.prompt}, limits, tokenizer)]
  warn_of_unused_knobs(launch)
  sampler = sampler_of(launch)
  loaded = launch.weights()
  with activity.doing('sampling', total=len(prompts)) as work:
    rollouts = sampler(loaded.weights, prompts, progress=work.advance)
  tokens, seconds = sampler.engine.live_slots, work.seconds
  _log.info(
    'Sampled %s (%s) in %s: %.1f tokens/s, compilation included.',
    *(counted(work.done, 'rollout'), counted(tokens, 'token'), format_duration(seconds)),
    tokens / seconds,
  )
  records = [_as_record(rollout, tokenizer) for rollout in rollouts]
  if not flags.output:
    for record in records:
      _log.info('%s\n', printable(str(record.get('text', record['input_ids']))))
  elif processes.is_leader():
    lines = (json.dumps(finite_or_none(record)) + '\n' for record in records)
    outputs.write(flags.output, ''.join(lines))
    _log.info('Wrote %d rollouts to %s.', len(records), flags.output)
  return {'step': loaded.step, 'rollouts': len(records), 'output': flags.output}


def sampler_of(launch: Launch, settings: Decode | None = None) -> Sampler:
  has_read_text = launch.job.train_input.data == python_stdlib.NAME
  return Sampler(launch.program, launch.tokenizer, has_read_text=has_read_text, settings=settings)


def warn_of_unused_knobs(launch: Launch) -> None:
  """Sampling outside RL calls no tool, and takes one sample of each prompt."""
  if getattr(launch.job.train_input, 'toolbox', None):
    _log.warning(
      '--mode=%s neither describes nor calls the TOOLS. --mode=eval does.', launch.flags.mode
    )
  if 'FROZEN_DTYPE' in launch.flags.overrides.given and not launch.program.blueprint.adapters:
    _log.warning(
      'FROZEN_DTYPE has no effect on --mode=%s without LoRA: it loads no teacher or reference.',
      launch.flags.mode,
    )
  if 'GROUP_SIZE' in launch.flags.overrides.knobs:
    _log.warning('GROUP_SIZE has no effect on --mode=%s.', launch.flags.mode)


def _as_record(rollout: Example, tokenizer: Tokenizer | None) -> dict[str, Any]:
  record = {
    name: value.tolist() for name, value in rollout._asdict().items() if hasattr(value, 'tolist')
  }
  record['loss_mask'] = list(map(int, record['loss_mask']))
  if tokenizer is not None:
    record['text'] = tokenizer.decode(rollout.input_ids)
  return record
