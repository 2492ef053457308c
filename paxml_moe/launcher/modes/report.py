"""`--mode=report`."""

from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.launcher.launch import Launch
from paxml_moe.report import Report
from paxml_moe.utils.formatting import first_few, printable


def run(launch: Launch) -> list[dict[str, Any]]:
  flags = launch.flags
  places = [*flags.folders, *filter(None, [flags.input, flags.job_log_dir])]
  if bool(places) == bool(flags.exp):
    raise UserError('--mode=report takes job folders, as in --mode=report runs/*, or else --exp.')
  places = places or [str(launch.folder_called(launch.experiment_class.__name__).path)]
  report = Report.save(places, flags.output, flags.series_by)
  print(printable(f'Wrote {flags.output}, with {first_few([one["name"] for one in report.runs])}.'))
  if report.fits:
    print(printable(f'It has scaling laws for {first_few(list(report.fits), "; ")}.'))
  return report.runs
