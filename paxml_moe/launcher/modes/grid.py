"""`--mode=grid`."""

import collections
import contextlib
import hashlib
import logging
import math
import re
import statistics
from collections.abc import Iterator
from typing import Any

import jax

from paxml_moe.config import values
from paxml_moe.config.job import Job, Overrides, configure
from paxml_moe.errors import RunError, UserError, check_range
from paxml_moe.hardware import host
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import grid_processes, outputs
from paxml_moe.launcher.launch import Launch
from paxml_moe.launcher.override_flags import Point
from paxml_moe.storage import Path
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import format_bytes, format_table, printable

_log = logging.getLogger(__name__)
_LONGEST_NAME = 120
_MAX_POINTS = 10_000
# Configs are checked with this many devices. Counting the real ones would start JAX in this
# process, and so hold the accelerators that the grid's runs need.
_ANY_DEVICE_COUNT = 4096
# A run with this much in weights and optimizer state is small: some 180M parameters under AdamW.
_SMALL_STATE_BYTES = 2 * 2**30
_SEED = 'SEED'

Row = dict[str, Any]


@contextlib.contextmanager
def _leaving_accelerators() -> Iterator[None]:
  """A config that asks for the platform starts JAX. It must not take what the points need."""
  before = jax.config.values['jax_platforms']
  if host.has_gpu() or host.has_tpu():
    jax.config.update('jax_platforms', 'cpu')
  try:
    yield
  finally:
    jax.config.update('jax_platforms', before)


@_leaving_accelerators()
def run(launch: Launch) -> list[Row]:
  flags = launch.flags
  check_range('The number of points in a grid', flags.grid.size, at_most=_MAX_POINTS)
  points = {_folder_name(point): point for point in flags.grid.points()}
  home = launch.folder_called(f'{launch.experiment_class.__name__}-grid').path
  _check(launch, points, home)
  commands = {}
  for name, point in points.items():
    settings = [f'--fdl.{knob}={text}' for knob, text in point.items()]
    # These flags come last on the command line, so they override the user's own.
    own = ['--mode=train', '--json=', f'--job_log_dir={home / name}']
    commands[name] = [*flags.arguments, *settings, *own]
  outcomes = _train(launch, points, commands)

  rows = [
    {'point': {knob: values.parse(text) for knob, text in point.items()}}
    | {'job_log_dir': str(home / name), **outcomes[name]}
    for name, point in points.items()
  ]
  rows, table = _ranked(rows)
  print(f'\n{printable(format_table(table))}')
  print(f'\nTo see the runs: --mode=report {home}')
  if failed := sum(row['error'] is not None for row in rows):
    raise RunError(f'{failed} of {len(rows)} points failed. The same command tries again.', rows)
  return rows


def _job(launch: Launch, point: Point, num_devices: int) -> Job:
  flags, extra = launch.flags, Overrides.of(point)
  knobs = {**flags.overrides.knobs, **extra.knobs}
  experiment = configure(launch.experiment_class, knobs, flags.mini, lambda: num_devices)
  return Job(experiment, Overrides(knobs, [*flags.overrides.edits, *extra.edits]))


def _check(launch: Launch, points: dict[str, Point], home: Path) -> None:
  """Finds a wrong name or type before any point trains, and any error that all points have."""
  flags, errors = launch.flags, []
  for name, point in points.items():
    knobs = {**flags.overrides.knobs, **Overrides.of(point).knobs}
    configure(launch.experiment_class, knobs, flags.mini, lambda: _ANY_DEVICE_COUNT)
    try:
      job = _job(launch, point, _ANY_DEVICE_COUNT)
    except UserError as error:
      errors.append(error)
    else:
      outputs.check_overwrites(flags, job, JobFolder(home / name))
  if len(errors) == len(points):
    raise errors[0]


def _train(
  launch: Launch, points: dict[str, Point], commands: dict[str, list[str]]
) -> dict[str, grid_processes.Outcome]:
  """Trains the small runs side by side, if there are several GPUs, and then the rest in turn."""
  gpus, outcomes = grid_processes.free_gpus(launch.flags), {}
  if len(gpus) > 1 and len(points) > 1:
    sizes: dict[str, int] = {}
    with activity.doing('sizing the runs'):
      reasons = {name: _why_all_gpus(launch, at, len(gpus), sizes) for name, at in points.items()}
    for reason, count in collections.Counter(filter(None, reasons.values())).items():
      _log.info('%d of the runs will each take all %d GPUs: %s', count, len(gpus), reason)
    outcomes = grid_processes.train({n: commands[n] for n in points if not reasons[n]}, gpus)
    for name, outcome in list(outcomes.items()):
      # The estimate leaves out activations. A TOPOLOGY of one GPU would refuse more of them.
      is_too_large = 'out of memory' in (outcome['error'] or '')
      if is_too_large and not _job(launch, points[name], 1).task.mesh.target:
        _log.info('%s does not fit on one GPU, so it will take them all.', name)
        del outcomes[name]
  return outcomes | grid_processes.train({n: commands[n] for n in points if n not in outcomes})


def _why_all_gpus(launch: Launch, point: Point, gpus: int, sizes: dict[str, int]) -> str | None:
  """None if the point is small, and trains the same on one GPU. `sizes` caches the models'."""
  try:
    alone, together = _job(launch, point, 1), _job(launch, point, gpus)
    if target := alone.task.mesh.target:
      return None if target.num_devices == 1 else f'TOPOLOGY is {target.name}.'
    if alone.train_input.batch_size != together.train_input.batch_size:
      return 'the batch size depends on their number. Set GLOBAL_BATCH_SIZE to use one each.'
    parts = ('task.model', 'task.mesh', 'task.frozen', 'task.train.learner.optimizer')
    key = str([item for item in alone.settings().items() if item[0].startswith(parts)])
    if key not in sizes:
      sizes[key] = alone.program(1).state_bytes_per_device
  except UserError as error:  # For example, its mesh needs several devices.
    return str(error).splitlines()[0]
  if sizes[key] > _SMALL_STATE_BYTES:
    return f'the weights and optimizer state are over {format_bytes(_SMALL_STATE_BYTES)}.'
  return None


def _ranked(rows: list[Row]) -> tuple[list[Row], list[tuple[str, ...]]]:
  """The runs, best first, and their table. Runs that differ only in SEED share a mean and a rank.

  Settings at which some seed failed come after the others, since their mean omits the worst runs.
  """
  finished = [row for row in rows if row['error'] is None]
  measure = 'loss' if any(row['eval_loss'] is None for row in finished) else 'eval_loss'
  knobs = [knob for knob in rows[0]['point'] if knob != _SEED]
  repeats = collections.defaultdict(list)
  for row in rows:
    repeats[tuple(str(row['point'][knob]) for knob in knobs)].append(row)

  def summary(runs: list[Row]) -> Row:
    losses = [_or_worst(row[measure]) for row in runs if row['error'] is None]
    has_spread = len(losses) > 1 and math.isfinite(sum(losses))
    return {
      'mean': statistics.fmean(losses) if losses else None,
      'std': statistics.stdev(losses) if has_spread else None,
      'repeats': len(losses),
    }

  summaries = {settings: summary(runs) for settings, runs in repeats.items()}

  def order(settings: tuple[str, ...]) -> tuple[bool, float]:
    found = summaries[settings]
    return found['repeats'] < len(repeats[settings]), _or_worst(found['mean'])

  has_seeds = _SEED in rows[0]['point']
  header = (f'mean {measure}', 'std', 'seeds') if has_seeds else (measure,)
  ranked, table = [], [('rank', *knobs, *header)]
  for rank, settings in enumerate(sorted(repeats, key=order), 1):
    runs, found = repeats[settings], summaries[settings]
    runs.sort(key=lambda row: _or_worst(row[measure]))
    ranked += [row | found for row in runs] if has_seeds else runs
    errors = [f'failed: {row["error"].splitlines()[0][:100]}' for row in runs if row['error']]
    mean, std = ('-' if found[name] is None else f'{found[name]:.4f}' for name in ('mean', 'std'))
    count = f'{found["repeats"]} of {len(runs)}; {errors[0]}' if errors else str(len(runs))
    cells = (mean, std, count) if has_seeds else (errors[0] if errors else mean,)
    table.append(('-' if errors else str(rank), *settings, *cells))
  return sorted(ranked, key=lambda row: row['error'] is not None), table


def _folder_name(point: Point) -> str:
  """A point's folder name: the same for every spelling of its values, and unique to them."""
  exact = ','.join(f'{knob}={values.parse(text)}' for knob, text in sorted(point.items()))
  name = re.sub(r'[^\w.,=+-]+', '_', exact, flags=re.ASCII)[:_LONGEST_NAME]
  return name if name == exact else f'{name}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}'


def _or_worst(loss: float | None) -> float:
  return loss if loss is not None and math.isfinite(loss) else math.inf
