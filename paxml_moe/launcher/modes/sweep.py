"""`--mode=sweep`."""

import os
import textwrap
from typing import Any

from paxml_moe.config.job import configure
from paxml_moe.errors import RunError, UserError, check_choice
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import outputs
from paxml_moe.launcher.launch import Launch
from paxml_moe.sweep import results as results_lib
from paxml_moe.sweep.checks import TIERS
from paxml_moe.sweep.runner import Sweep

_MAX_WORKERS = 4  # Few workers, since compiling a large model for TPUs takes several GB.


def run(launch: Launch) -> Any:
  flags = launch.flags
  sweep = Sweep(
    flags.exp,
    flags.tags,
    flags.tier or 'quick',
    flags.overrides,
    flags.goldens,
    flags.update_goldens,
  )
  check_choice('tier', sweep.tier, TIERS)
  if flags.overrides and flags.update_goldens:
    raise UserError(
      'Overrides turn the golden checks off, so they cannot go with --update_goldens.'
    )
  for entry in sweep.entries() if flags.overrides.knobs else ():
    configure(entry.experiment, entry.experiment().stand_ins() | dict(flags.overrides.knobs))

  folder = JobFolder(flags.job_log_dir or os.path.join('runs', 'sweep'))
  with folder.locked():
    workers = min(os.cpu_count() or 1, _MAX_WORKERS)
    results = sweep.run(folder.path / 'progress.jsonl', workers)
  failures = [result for result in results if result.failed]
  for failure in failures:
    print(f'\n{failure.experiment}, {failure.check}:\n{textwrap.indent(failure.detail, "  ")}')
  print(f'\n{results_lib.table(results)}\n')
  outputs.write(flags.junit or str(folder.path / 'junit.xml'), results_lib.junit(results))
  found = [result._asdict() for result in results]
  if failures:
    raise RunError(f'{len(failures)} of {len(results)} checks failed.', found)
  if not_run := [result for result in results if result.passed is None]:
    print(*dict.fromkeys(result.detail for result in not_run), sep='\n')
    print(f'{len(results) - len(not_run)} checks hold, and {len(not_run)} were not run.')
  else:
    print(f'All {len(results)} checks hold.')
  return found
