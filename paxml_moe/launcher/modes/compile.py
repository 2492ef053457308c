"""`--mode=compile`."""

import logging
from typing import Any

from paxml_moe.compilation import memory_traffic, overlap, relayouts
from paxml_moe.compilation.step import (
  CompiledStep,
  StepWork,
  bytes_between_slices,
  compile_decoding_step,
  compile_step,
)
from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware.chips import Gpu
from paxml_moe.inference.sampling import stop_tokens
from paxml_moe.launcher.launch import Launch
from paxml_moe.launcher.modes import describe
from paxml_moe.planning import advice, estimates
from paxml_moe.program import Program
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import format_bytes, format_table

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  job = launch.job
  if job.task.mesh.topology is None:
    _log.info('%s has no TOPOLOGY, so it is compiled for the devices of this host.', job.name)
  program = job.program(launch.compiler_devices)
  if launch.flags.step == 'decode':
    return _compile_decoding(launch, program)
  fields = launch.batch_fields(program)
  launch.folder.create()
  launch.announce(program)
  with activity.doing('compiling the training step'):
    step = compile_step(program, fields)

  setting = estimates.of_program(job, program, fields) if step.hlo and program.chip else None
  result: dict[str, Any] = describe.sizes(launch, program) | {
    'host_bytes_per_device': step.host_bytes,
    **_read_memory(step, program),
    **_read_work(step, program),
    **estimates.as_json(setting),
  }
  describe.print_sizes(result, program)
  if not launch.folder.checkpoints.exists():  # Never overwrites the config of a trained run.
    launch.folder.write_config(job)
  if step.hlo:
    _print_and_save(launch, step, result, _work_rows(result) + estimates.as_rows(setting))
  if not step.fits:
    print(advice.explain(job, program, fields))
  return _conclude(launch, step, result)


def _compile_decoding(launch: Launch, program: Program) -> dict[str, Any]:
  if launch.flags.forced_routes:
    raise UserError('--forced_routes is for --step=train. A decoding step chooses its own routes.')
  launch.folder.create()
  with activity.doing('compiling the decoding step'):
    step = compile_decoding_step(program, stop_tokens(program.task.decode, launch.tokenizer))
  result = _read_memory(step, program)
  shape = f'one token for each of {program.batch_size:,} caches of {program.seq_len:,}'
  _print_and_save(launch, step, result, [('Step', shape)])
  return _conclude(launch, step, result)


def _print_and_save(
  launch: Launch, step: CompiledStep, result: dict[str, Any], rows: list[tuple[str, Any]]
) -> None:
  launch.folder.write(name := f'{launch.flags.step}_step.hlo.txt', step.hlo or '')
  saved = ('Optimized program', launch.folder.path / name)
  print(format_table([('Peak per device', _peak(step)), *rows, *_traffic_rows(result), saved]))


def _conclude(launch: Launch, step: CompiledStep, result: dict[str, Any]) -> dict[str, Any]:
  if not step.fits:
    name, topology = launch.job.name, launch.job.task.mesh.topology
    raise RunError(f'{name} does not fit {topology}: a device needs {_peak(step)}.', result)
  fits = '' if step.capacity_bytes is None else ', and it fits'
  print(f'Compiled in {step.seconds:.0f} s{fits}. Nothing was run.')
  return result


def _peak(step: CompiledStep) -> str:
  capacity = '' if step.capacity_bytes is None else f' of {format_bytes(step.capacity_bytes)}'
  return format_bytes(step.peak_bytes) + capacity


def _read_work(step: CompiledStep, program: Program) -> dict[str, Any]:
  """Traffic and FLOPs from the HLO. A figure is None with no HLO, or where it does not apply."""
  work = StepWork.of(step.hlo, program) if step.hlo else None
  copies = relayouts.of_tokens(step.hlo) if step.hlo else None
  on_gpus = isinstance(program.chip, Gpu)
  flops = work.flops if work and program.backend.name != 'cpu' else None
  hiding = None
  if step.hlo and work and work.bytes_sent and isinstance(program.chip, Gpu):
    hiding = overlap.measure(step.hlo, work.collectives, program.chip)
  return {
    'collectives': list(map(vars, work.collectives if work else [])),
    'exchanged_bytes_per_device': work and work.bytes_sent,
    'exchanged_bytes_between_nodes': work.bytes_between_nodes if work and on_gpus else None,
    'exchanged_bytes_between_slices': step.hlo and bytes_between_slices(step.hlo, program),
    'exposed_share': hiding and hiding.exposed_share,
    'covered_share': hiding and hiding.covered_share,
    'token_relayouts': copies and copies.count,
    'token_relayout_bytes': copies and copies.bytes,
    'executed_flops_per_device': flops and flops.executed,
    'recomputed_flops_per_device': flops and flops.recomputed,
  }


def _read_memory(step: CompiledStep, program: Program) -> dict[str, Any]:
  """The peak, and the traffic, which is None with no HLO or if the step is not for a GPU."""
  traffic = memory_traffic.count(step.hlo) if step.hlo and program.backend.name == 'gpu' else None
  return {
    'compiled': True,
    'peak_hbm_bytes': step.peak_bytes,
    'hbm_capacity_bytes': step.capacity_bytes,
    'fits': step.fits,
    'compile_seconds': step.seconds,
    'bytes_outside_kernels': traffic and traffic.outside_kernels.bytes,
    'launches_outside_kernels': traffic and traffic.outside_kernels.launches,
    'bytes_in_async_copies': traffic and traffic.async_copies.bytes,
    'launches_in_async_copies': traffic and traffic.async_copies.launches,
    'bytes_in_kernels': traffic and traffic.in_kernels.bytes,
    'launches_in_kernels': traffic and traffic.in_kernels.launches,
    'traffic_by_kernel': traffic and {name: x._asdict() for name, x in traffic.kernels.items()},
  }


def _traffic_rows(result: dict[str, Any]) -> list[tuple[str, Any]]:
  if result['bytes_outside_kernels'] is None:
    return []
  figures = [
    (f'Bytes {place.replace("_", " ")}', result[f'bytes_{place}'], result[f'launches_{place}'])
    for place in ('outside_kernels', 'in_async_copies', 'in_kernels')
  ]
  for name, kernel in result['traffic_by_kernel'].items():
    figures.append((f'  {name}', kernel['bytes'], kernel['launches']))
  return [
    (label, f'{size / 1e9:,.{1 if size >= 1e9 else 3}f} GB in {count:,} launches')
    for label, size, count in figures
  ]


def _work_rows(result: dict[str, Any]) -> list[tuple[str, Any]]:
  sent = f'{format_bytes(result["exchanged_bytes_per_device"])} a step'
  if (between := result['exchanged_bytes_between_nodes']) is None:
    rows = [('Sent per device', sent), ('Token relayouts', result['token_relayouts'])]
  else:
    rows = [('Sent per device', f'{sent}, of which {format_bytes(between)} leave its node')]
  if result['exposed_share'] is not None:
    shares = (
      '{exposed_share:.1%} of it has nothing to overlap it; {covered_share:.0%} can be hidden'
    )
    rows.append(('Overlap', shares.format(**result) + ' (by the schedule, not measured)'))
  if result['exchanged_bytes_between_slices']:
    rows.insert(1, ('Between slices', format_bytes(result['exchanged_bytes_between_slices'])))
  if result['host_bytes_per_device']:
    rows.insert(0, ('On the host, per device', format_bytes(result['host_bytes_per_device'])))
  if result['executed_flops_per_device']:
    flops = '{executed_flops_per_device:.4g} a step, {recomputed_flops_per_device:.4g} recomputed'
    rows.append(('FLOPs per device', flops.format(**result)))
  return rows
