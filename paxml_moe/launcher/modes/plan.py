"""`--mode=plan`."""

import logging
import shlex
from typing import Any

from paxml_moe.compilation.step import CompiledStep, compile_step
from paxml_moe.config.job import Overrides
from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware.topologies import MissingCompiler, Topology
from paxml_moe.launcher.launch import Launch
from paxml_moe.launcher.override_flags import as_flags
from paxml_moe.planning import advice
from paxml_moe.planning.search import Candidate, candidates
from paxml_moe.system.tables import format_bytes, format_table

_log = logging.getLogger(__name__)
_DEFAULT_TOP = 3
_SHOWN = 12


def run(launch: Launch) -> list[dict[str, Any]]:
  job, target = launch.job, launch.job.task.mesh.target
  if target is None:
    raise UserError('--mode=plan needs a topology, as in --fdl.TOPOLOGY=v5p-256.')
  chip, topology, top = target.chip, target.name, _how_many_to_compile(launch.flags.top, target)
  launch.start_jax_for_compiling()
  valid = candidates(job, target.num_devices, chip, fixed=launch.flags.overrides.knobs)
  ranked = [one for one in valid if one.estimated_bytes <= chip.capacity_bytes]
  _log.info(
    '%s has %d valid settings on %s. By estimate, %d fit.',
    *(job.name, len(valid), topology, len(ranked)),
  )
  smallest = min(valid, key=lambda one: one.estimated_bytes)
  ranked = ranked or [smallest]
  compiled = _compile_the_best(launch, ranked, top, chip.capacity_bytes)
  rows = [_row(launch, one, compiled.get(place)) for place, one in enumerate(ranked)]
  _print_table(ranked, compiled)

  if compiled:
    best = next((row for row in rows if row['fits']), None)
  else:
    best = rows[0] if smallest.estimated_bytes <= chip.capacity_bytes else None
  if best is None:
    tightest = job.with_knobs(smallest.knobs)
    program = tightest.program(target.num_devices)
    print(f'\nThe smallest is {shlex.join(_flags(smallest))}')
    print(advice.explain(tightest, program, launch.batch_fields(program)))
    raise RunError(f'No setting was found with which {job.name} fits {topology}.', rows)
  print(f'\nThe fastest by estimate{" that fits" if compiled else "; it was not compiled"}:')
  print(f'  {shlex.join([f"--exp={launch.flags.exp}", *best["overrides"]])}')
  return rows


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
  """By place: the best setting of each of the best meshes, and as many again while none fits."""
  compiled: dict[int, CompiledStep] = {}
  for place, candidate in enumerate(ranked):
    fitting = [ranked[at].layout.sizes for at, step in compiled.items() if step.fits]
    too_large = [ranked[at].estimated_bytes for at, step in compiled.items() if not step.fits]
    if len(compiled) >= (top if fitting else 2 * top):
      break
    memory = candidate.layout.memory
    hopeless = memory.weights + memory.optimizer > capacity or any(
      candidate.estimated_bytes >= size for size in too_large
    )
    if not hopeless and candidate.layout.sizes not in fitting:
      _log.info('Compiling %s', shlex.join(_flags(candidate)))
      program = launch.job.with_knobs(candidate.knobs).program(launch.compiler_devices)
      compiled[place] = compile_step(program, launch.batch_fields(program))
  return compiled


def _flags(candidate: Candidate) -> list[str]:
  return [f'--fdl.{name}={value}'.replace("'", '') for name, value in candidate.knobs.items()]


def _row(launch: Launch, candidate: Candidate, step: CompiledStep | None) -> dict[str, Any]:
  given = launch.flags.overrides
  kept = {name: value for name, value in given.knobs.items() if name not in candidate.knobs}
  return {
    'mesh': candidate.knobs['ICI_MESH_SHAPE'],
    'overrides': as_flags(Overrides(kept, given.edits)) + _flags(candidate),
    'peak_hbm_bytes': step and step.peak_bytes,
    'fits': step and step.fits,
    'estimated_step_seconds': candidate.estimated_seconds,
    'estimated_hbm_bytes': round(candidate.estimated_bytes),
  }


def _print_table(ranked: list[Candidate], compiled: dict[int, CompiledStep]) -> None:
  rows = [('', 'mesh', 'dispatch', 'microbatches', 'estimated step', 'estimated peak', 'compiled')]
  for place, candidate in enumerate(ranked):
    if (step := compiled.get(place)) or place < _SHOWN:
      layout = candidate.layout
      mesh = ', '.join(f'{axis} {size}' for axis, size in candidate.knobs['ICI_MESH_SHAPE'].items())
      rows.append(
        (
          str(place + 1),
          mesh + ', ZeRO-1' * layout.zero1,
          layout.dispatch or '-',
          str(layout.accumulation_steps),
          f'{candidate.estimated_seconds:.3g} s',
          format_bytes(candidate.estimated_bytes),
          f'{format_bytes(step.peak_bytes)}, {"fits" if step.fits else "too much"}' if step else '',
        )
      )
  print(format_table(rows))
