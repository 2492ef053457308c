"""`--mode=grid`."""

import hashlib
import itertools
import logging
import math
import multiprocessing
import re
import signal
from typing import Any

from paxml_moe.config import values
from paxml_moe.config.job import Job, Overrides, configure
from paxml_moe.errors import RunError, UserError, check_range
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import main, outputs
from paxml_moe.launcher.launch import Launch
from paxml_moe.storage import Path
from paxml_moe.utils import activity, scopes
from paxml_moe.utils.formatting import format_table, printable

_log = logging.getLogger(__name__)
_LONGEST_NAME = 120
_MAX_POINTS = 10_000
# Configs are checked with this many devices. Counting the real ones would start JAX in this
# process, and so hold the accelerators that the grid's runs need.
_ANY_DEVICE_COUNT = 4096

Point = dict[str, values.Typed]


def run(launch: Launch) -> list[dict[str, Any]]:
  flags = launch.flags
  count = math.prod(map(len, flags.grid.values()))
  check_range('The number of points in a grid', count, at_most=_MAX_POINTS)
  points = [
    dict(zip(flags.grid, choice, strict=True)) for choice in itertools.product(*flags.grid.values())
  ]
  name = launch.experiment_class.__name__
  home = launch.folder_called(f'{name}-grid').path
  _check(launch, points, home)
  rows = []
  for number, point in enumerate(points, 1):
    folder = home / _folder_name(point)
    _log.info('\nPoint %d of %d: %s', number, len(points), folder.name)
    settings = [f'--fdl.{knob}={text}' for knob, text in point.items()]
    # These flags come last on the command line, so they override the user's own.
    own = ['--mode=train', '--json=', f'--job_log_dir={folder}']
    outcome = _train([*flags.arguments, *settings, *own])
    point_values = {knob: values.parse(text) for knob, text in point.items()}
    rows.append({'point': point_values, 'job_log_dir': str(folder), **outcome})

  finished = [row for row in rows if row['error'] is None]
  measure = 'loss' if any(row['eval_loss'] is None for row in finished) else 'eval_loss'
  rows.sort(key=lambda row: (row['error'] is not None, _or_worst(row[measure])))
  table = [('rank', *flags.grid, measure)]
  for rank, row in enumerate(rows, 1):
    if row['error'] is None:
      table.append((str(rank), *row['point'].values(), f'{_or_worst(row[measure]):.4f}'))
    else:
      table.append(('-', *row['point'].values(), f'failed: {row["error"].splitlines()[0][:100]}'))
  print(f'\n{printable(format_table(table))}')
  print(f'\nTo see the runs: --mode=report {home}')
  if failed := len(rows) - len(finished):
    raise RunError(f'{failed} of {len(rows)} points failed. The same command tries again.', rows)
  return rows


def _check(launch: Launch, points: list[Point], home: Path) -> None:
  """Finds a wrong name or type before any point trains, and any error that all points have."""
  flags, errors = launch.flags, []
  for point in points:
    extra = Overrides.of(point)
    knobs = {**flags.overrides.knobs, **extra.knobs}
    experiment = configure(launch.experiment_class, knobs, flags.mini, lambda: _ANY_DEVICE_COUNT)
    try:
      job = Job(experiment, Overrides(knobs, [*flags.overrides.edits, *extra.edits]))
    except UserError as error:
      errors.append(error)
    else:
      outputs.check_overwrites(flags, job, JobFolder(home / _folder_name(point)))
  if len(errors) == len(points):
    raise errors[0]


def _folder_name(point: Point) -> str:
  """A point's folder name: the same for every spelling of its values, and unique to them."""
  exact = ','.join(f'{knob}={values.parse(text)}' for knob, text in sorted(point.items()))
  name = re.sub(r'[^\w.,=+-]+', '_', exact, flags=re.ASCII)[:_LONGEST_NAME]
  return name if name == exact else f'{name}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}'


def _train(argv: list[str]) -> dict[str, Any]:
  """Trains one point in its own process, so no crash ends the grid and it gets all the memory."""
  context = multiprocessing.get_context('spawn')
  receiver, sender = context.Pipe(duplex=False)
  process = context.Process(target=main.train_grid_point, args=(argv, sender))
  process.start()
  sender.close()
  stops: list[int] = []

  def forward_stop(number: int, _: Any) -> None:
    """Lets the point's process save before the grid ends."""
    stops.append(number)
    process.terminate()

  numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
  heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
  with scopes.handling_signals(heeded, forward_stop), activity.doing(None):
    try:
      outcome = receiver.recv()
    except EOFError:
      outcome = {}
    process.join()
  if stops:
    raise RunError('The grid was stopped. The same command resumes it.')
  died = f'Its process ended with status {process.exitcode}.'
  return dict.fromkeys(('step', 'loss', 'eval_loss')) | {'error': died} | outcome


def _or_worst(loss: float | None) -> float:
  return loss if loss is not None and math.isfinite(loss) else math.inf
