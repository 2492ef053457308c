"""`--mode=plan`."""

import logging
import shlex
from typing import Any

from paxml_moe.compilation.step import CompiledStep, compile_step
from paxml_moe.config.job import Overrides
from paxml_moe.cost_model import rates, tuning
from paxml_moe.errors import RunError
from paxml_moe.hardware.chips import Chip, Gpu
from paxml_moe.hardware.topologies import MissingCompiler, Topology
from paxml_moe.launcher.launch import Launch
from paxml_moe.launcher.override_flags import as_flags
from paxml_moe.planning import advice, estimates
from paxml_moe.planning.search import Candidate, candidates
from paxml_moe.sharding.mesh import named_sizes
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import format_bytes, format_table

_log = logging.getLogger(__name__)
_DEFAULT_TOP = 3
_SHOWN = 12
_SECONDS_PER_DAY = 24 * 3600
_ONE_PROCESS_A_NODE = (
  'Its all-to-all needs one process for each node. With one for each GPU, as in train.sbatch, the '
  'ring runs in its place. To plan for that, add --fdl.MOE_DISPATCH=ring.'
)


def run(launch: Launch) -> list[dict[str, Any]]:
  job, target = launch.job, launch.topology()
  chip, topology, top = target.chip, target.name, _how_many_to_compile(launch.flags.top, target)
  valid = candidates(job, target.num_devices, chip, fixed=launch.flags.overrides.knobs)
  ranked = [candidate for candidate in valid if candidate.setting.fits]
  _log.info(
    '%s has %d valid settings on %s. By estimate, %d fit.',
    *(job.name, len(valid), topology, len(ranked)),
  )
  smallest = min(valid, key=lambda candidate: candidate.setting.peak_bytes)
  tightest = job.with_knobs(smallest.knobs)
  program = tightest.program(target.num_devices)
  program.log_frozen_formats()
  ranked = ranked or [smallest]
  compiled = _compile_the_best(launch, ranked, top, chip.capacity_bytes)
  rows = [_row(launch, candidate, compiled.get(place)) for place, candidate in enumerate(ranked)]
  shown = [place for place in range(len(ranked)) if place < _SHOWN or place in compiled]
  table = [{'': place + 1, **_columns(ranked[place], rows[place])} for place in shown]
  print(format_table([list(table[0]), *(list(line.values()) for line in table)]))
  print(f'\n{_assumptions(launch, chip)}')

  if compiled:
    best = next((row for row in rows if row['fits']), None)
  else:
    best = rows[0] if smallest.setting.fits else None
  if best is None:
    print(f'\nThe smallest is {shlex.join(smallest.flags)}')
    print(advice.explain(tightest, program, launch.batch_fields(program)))
    raise RunError(f'No setting was found with which {job.name} fits {topology}.', rows)
  print(f'\nWhere the time of setting {rows.index(best) + 1} goes:')
  print(format_table(estimates.as_rows(ranked[rows.index(best)].setting), '  '))
  if isinstance(chip, Gpu) and _needs_whole_nodes(ranked[rows.index(best)]):
    print(f'\n{_ONE_PROCESS_A_NODE}')
  print(f'\nThe fastest by estimate{" that fits" if compiled else "; it was not compiled"}:')
  flags = launch.flags
  named = f'--exp={flags.exp}' if flags.exp else f'--job_log_dir={flags.job_log_dir}'
  print(f'  {shlex.join([named, *best["overrides"]])}')
  return rows


def _needs_whole_nodes(candidate: Candidate) -> bool:
  strategy = candidate.setting.strategy
  has_ragged_exchange = strategy.exchange == 'all_to_all' and strategy.sizes['expert'] > 1
  return has_ragged_exchange and not strategy.forces_all_to_all


def _how_many_to_compile(asked: int | None, target: Topology) -> int:
  if target.has_compiler or asked == 0:
    return _DEFAULT_TOP if asked is None else asked
  if asked:
    raise MissingCompiler(target.how_to_compile)
  _log.info('Settings are ranked by estimate alone. %s', target.how_to_compile)
  return 0


def _compile_the_best(
  launch: Launch, ranked: list[Candidate], top: int, capacity: int
) -> dict[int, CompiledStep]:
  """Compiles the `top` best meshes, or up to twice as many if none fits. Keys are their ranks."""
  compiled: dict[int, CompiledStep] = {}
  for place, candidate in enumerate(ranked):
    fitting = [ranked[at].setting.strategy.sizes for at, step in compiled.items() if step.fits]
    too_large = [ranked[at].setting.peak_bytes for at, step in compiled.items() if not step.fits]
    if len(compiled) >= (top if fitting else 2 * top):
      break
    memory = candidate.setting.memory
    hopeless = memory.weights + memory.optimizer > capacity or any(
      candidate.setting.peak_bytes >= size for size in too_large
    )
    if not hopeless and candidate.setting.strategy.sizes not in fitting:
      _log.info('Compiling %s', shlex.join(candidate.flags))
      program = launch.job.with_knobs(candidate.knobs).program(launch.compiler_devices)
      with activity.doing('compiling the training step'):
        compiled[place] = compile_step(program, launch.batch_fields(program))
  return compiled


def _row(launch: Launch, candidate: Candidate, step: CompiledStep | None) -> dict[str, Any]:
  given, setting = launch.flags.overrides, candidate.setting
  strategy, time = setting.strategy, estimates.as_json(setting)
  kept = {name: value for name, value in given.knobs.items() if name not in candidate.knobs}
  return {
    'mesh': candidate.knobs['ICI_MESH_SHAPE'],
    'overrides': as_flags(Overrides(kept, given.edits)) + candidate.flags,
    'pipeline_stages': strategy.stages,
    'pipeline_repeats': strategy.placement.pipeline.repeats,
    'microbatches': strategy.accumulation_steps,
    'pipeline_bubble': strategy.placement.bubble,
    'checkpoint_policy': tuning.knobs_of(setting)['CHECKPOINT_POLICY'],
    'peak_hbm_bytes': step and step.peak_bytes,
    'fits': step and step.fits,
    **time,
    'estimated_hbm_bytes': round(setting.peak_bytes),
    'estimated_host_bytes': round(setting.host_bytes),
    'estimated_bytes_between_nodes': round(
      sum(transfer.bytes_between_nodes for transfer in setting.transfers)
    ),
    'estimated_recomputed_share': setting.recomputed_share,
    'estimated_days': _token_budget(launch)
    / time['estimated_tokens_per_second']
    / _SECONDS_PER_DAY,
  }


def _token_budget(launch: Launch) -> float:
  data = launch.job.train_input
  return (
    launch.flags.tokens or launch.job.task.train.num_train_steps * data.batch_size * data.seq_len
  )


def _columns(candidate: Candidate, row: dict[str, Any]) -> dict[str, Any]:
  """A candidate's cells in the printed table, by heading. `row` is its JSON result."""
  setting, strategy, peak = candidate.setting, candidate.setting.strategy, row['peak_hbm_bytes']
  slices, repeats = named_sizes(strategy.mesh.dcn_shape), row['pipeline_repeats']
  mesh = [f'{axis} {size} across slices' for axis, size in slices.items() if size > 1]
  mesh += [f'{axis} {size}' for axis, size in row['mesh'].items()]
  extras = [f'{repeats} repeats'] * (repeats > 1) + ['ZeRO-1'] * strategy.mesh.zero1
  extras += ['prefetch'] * setting.prefetches
  chunks = {'tokens': setting.chunk_tokens, 'experts': setting.chunk_experts}
  verdict = 'fits' if row['fits'] else 'too much'
  return {
    'mesh': ', '.join((mesh or ['1 device']) + extras),
    'dispatch': strategy.exchange or '-',
    'microbatches': strategy.accumulation_steps,
    'bubble': f'{strategy.placement.bubble:.1%}' if strategy.stages > 1 else '-',
    'recomputed': f'{setting.recomputed_share:.0%}',
    'on host': format_bytes(setting.host_bytes) if setting.host_bytes else '-',
    'chunks': ', '.join(f'{size} {what}' for what, size in chunks.items() if size) or '-',
    'step': f'{setting.step_seconds:.3g} s',
    'range': '{:.3g} to {:.3g}'.format(*row['estimated_step_seconds_range']),
    'tokens/s': f'{row["estimated_tokens_per_second"]:,.0f}',
    'MFU': f'{row["estimated_mfu"]:.0%}',
    'days': f'{row["estimated_days"]:.3g}',
    'peak': format_bytes(setting.peak_bytes),
    'compiled': '' if peak is None else f'{format_bytes(peak)}, {verdict}',
  }


def _assumptions(launch: Launch, chip: Chip) -> str:
  links = (chip.link_bytes_per_second, chip.network_bytes_per_second, chip.host_bytes_per_second)
  within, between, host = (f'{speed / 2e9:g}' for speed in links)
  unit = 'node' if isinstance(chip, Gpu) else 'slice'
  source = '--tokens' if launch.flags.tokens else "the run's length; --tokens sets another"
  rows = [
    ('Days', f'for {_token_budget(launch):.4g} tokens ({source}), with no stop and no padding'),
    ('Links', f'GB/s each way: {within} in a {unit}, {between} between them, {host} to the host'),
    ('', f'A transfer reaches {rates.LINK:.0%} of these'),
    ('Memory', f'remat fills up to {tuning.FILL:.0%} of {format_bytes(chip.capacity_bytes)}'),
    ('Host', f'up to {format_bytes(tuning.HOST_BYTES)} for each device'),
    ('Data', 'even expert loads, and one document in each sequence'),
  ]
  return f'All but the last column is estimated, and assumes:\n{format_table(rows, "  ")}'
