"""`--mode=experts`."""

import dataclasses
import logging
from typing import Any

import numpy as np

from paxml_moe.data.inputs import PackedInput
from paxml_moe.distributed import processes
from paxml_moe.inference.expert_use import Survey
from paxml_moe.jobs import expert_files
from paxml_moe.launcher.launch import Launch
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import format_table

_log = logging.getLogger(__name__)
_HEADINGS = ('Layer', 'Busiest experts', 'Peak load', 'Idle', 'Load of the busier half')


def run(launch: Launch) -> dict[str, Any]:
  survey = Survey(launch.program, input_of(launch, launch.flags.input), launch.flags.tokens)
  weights, step = launch.weights()
  with activity.doing('routing the data'):
    result = survey(weights, step)
  _log.info('Over %s tokens:\n%s', f'{result["tokens"]:,}', _summary(result))
  save(launch, result)
  return result


def input_of(launch: Launch, data: Any) -> PackedInput:
  """All of `data`, read with the job's tokenizer and settings."""
  return dataclasses.replace(launch.input, data=data, eval_split=None)


def save(launch: Launch, result: dict[str, Any]) -> None:
  for use in result['inputs'] if processes.is_leader() else ():
    path = expert_files.save(launch.folder, use, launch.job)
    _log.info('%s: %s tokens, saved as %s.', use['data'], f'{use["tokens"]:,}', path)


def _summary(use: dict[str, Any]) -> str:
  """A line for each layer. The peak load is in multiples of an even one, as in the metrics."""
  rows: list[tuple[Any, ...]] = [_HEADINGS]
  for layer, shares in zip(use['layers'], use['load'], strict=True):
    load = np.array(shares)
    order = np.argsort(-load, kind='stable')
    busiest = ', '.join(f'{expert} ({load[expert]:.1%})' for expert in order[:3])
    half = load[order[: len(load) // 2]].sum()
    rows.append((layer, busiest, f'{load.max() * len(load):.2f}', (load == 0).sum(), f'{half:.1%}'))
  return format_table(rows, '  ')
