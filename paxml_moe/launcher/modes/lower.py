"""`--mode=lower`: what can be checked of a topology's step without its compiler."""

from typing import Any

from paxml_moe.launcher.launch import Launch
from paxml_moe.launcher.modes import describe
from paxml_moe.planning import advice, estimates
from paxml_moe.utils.formatting import format_bytes, format_table


def run(launch: Launch) -> dict[str, Any]:
  target, program = launch.topology(), launch.abstract_program
  fields = launch.batch_fields(program)
  launch.announce(program)
  program.lower(fields)

  setting = advice.setting_of(launch.job, program, fields)
  peak, capacity = round(setting.peak_bytes), target.chip.capacity_bytes
  result = describe.sizes(launch, program) | {'compiled': False, 'estimated_peak_hbm_bytes': peak}
  timed = estimates.if_possible(lambda: setting)
  result |= estimates.as_json(timed)
  describe.print_sizes(result, program)
  if timed:
    print(format_table(estimates.as_rows(timed)))
  print(f'Estimated peak per device: {format_bytes(peak)} of {format_bytes(capacity)}.')
  if peak > capacity:
    print(f'By that estimate it does not fit.\n{advice.explain(launch.job, program, fields)}')
  print(f'The step was lowered for {target.name}. Nothing was compiled, and nothing was run.')
  if not target.has_compiler:
    print(target.how_to_compile)
  return result
