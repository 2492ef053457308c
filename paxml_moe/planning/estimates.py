"""A step's estimated time, as `plan`, `lower`, `compile` and the GPU benchmark all report it."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from paxml_moe.config.job import Job
from paxml_moe.cost_model import rates
from paxml_moe.cost_model.setting import Setting
from paxml_moe.planning import advice
from paxml_moe.program import Program

_log = logging.getLogger(__name__)
_KEYS = (
  'estimated_step_seconds',
  'estimated_step_seconds_range',
  'estimated_seconds_by_part',
  'estimated_tokens_per_second',
  'estimated_mfu',
  'unmeasured_parts',
)


def of_program(job: Job, program: Program, batch_fields: Collection[str]) -> Setting | None:
  return if_possible(lambda: advice.setting_of(job, program, batch_fields))


def if_possible(describe: Callable[[], Setting]) -> Setting | None:
  """The setting that `describe` returns, or None with a warning if its time cannot be estimated."""
  try:
    setting = describe()
    _ = setting.estimate
  except Exception as error:  # The cost model may fail on a custom model that compiles well.
    _log.warning('The step time cannot be estimated (%s: %s).', type(error).__name__, error)
    return None
  return setting


def as_json(setting: Setting | None) -> dict[str, Any]:
  if setting is None:
    return dict.fromkeys(_KEYS)
  strategy, work, estimate = setting.strategy, setting.strategy.workload, setting.estimate
  seconds, flops = setting.step_seconds, work.passes * work.blueprint.flops_per_row * strategy.rows
  values = (
    seconds,
    [estimate.low, estimate.high],
    {part.value: time for part, time in estimate.parts.items()},
    strategy.rows * work.seq_len / seconds,
    flops / (seconds * strategy.num_devices * strategy.chip.flops_per_second),
    [part.value for part in estimate.unmeasured],
  )
  return dict(zip(_KEYS, values, strict=True))


def as_rows(setting: Setting | None) -> list[tuple[str, str]]:
  """The rows of a table: the step's time, its parts from the largest, and what they rest on."""
  if setting is None:
    return []
  estimate, result, strategy = setting.estimate, as_json(setting), setting.strategy
  speed = result['estimated_tokens_per_second'] / strategy.num_devices
  time = f'{estimate.seconds:.3g} s, likely {estimate.low:.3g} to {estimate.high:.3g}'
  rate = f'{speed:,.0f} tokens/s per device, at an MFU of {result["estimated_mfu"]:.0%}'
  rows = [('Estimated step', f'{time}: {rate}')]
  is_measured = (name := strategy.chip.name) in rates.MEASURED_CHIPS
  for part, seconds in sorted(estimate.parts.items(), key=lambda item: -item[1]):
    mark = ', at an assumed rate' * (is_measured and part in estimate.unmeasured)
    share = f'{seconds:.3g} s ({seconds / estimate.seconds:.0%})'
    rows.append((f'  {part.replace("_", " ")}', share + mark))
  basis = 'kernels timed alone on one H100 or H200. This step was not measured'
  if not is_measured:
    basis = f"nothing was measured on the {name}, so it gets an H100's shares of its own peaks"
  rows.append(('Rates', basis))
  if strategy.chip.platform == 'gpu' and strategy.num_devices > 1:
    rows.append(('Several GPUs', 'nothing has run on more than one, so budget for the slow end'))
  return rows
