"""`--mode=compile`."""

import logging
from typing import Any

from paxml_moe.errors import RunError
from paxml_moe.launcher.launch import Launch
from paxml_moe.launcher.modes import describe
from paxml_moe.sharding.mesh import count_slices
from paxml_moe.tables import format_bytes, format_table
from paxml_moe.tpu import hlo, topologies
from paxml_moe.tpu.compilation import compile_step

_log = logging.getLogger(__name__)
_HLO_FILE = 'train_step.hlo.txt'


def run(launch: Launch) -> dict[str, Any]:
  job, mesh = launch.job, launch.job.task.mesh
  if mesh.topology is None:
    _log.info('%s has no TOPOLOGY, so it is compiled for the devices of this host.', job.name)
    devices = launch.devices
  else:
    devices = topologies.devices(mesh.topology, count_slices(mesh.dcn_shape))
  program = job.program(devices)
  fields = set(job.train_input.batch_fields(program.blueprint.limits))
  if launch.flags.forced_routes:
    fields.add('forced_routed_experts')
  launch.folder.create()
  launch.announce(program)
  step = compile_step(program, fields)

  collectives = hlo.collectives(step.hlo) if step.hlo else []
  relayouts = hlo.token_relayouts(step.hlo) if step.hlo else None
  result: dict[str, Any] = describe.sizes(launch, program) | {
    'peak_hbm_bytes': step.peak_bytes,
    'hbm_capacity_bytes': step.capacity_bytes,
    'fits': step.fits,
    'compile_seconds': step.seconds,
    'collectives': [vars(collective) for collective in collectives],
    'exchanged_bytes_per_device': sum(collective.bytes_sent for collective in collectives),
    'token_relayouts': relayouts and relayouts.count,
    'token_relayout_bytes': relayouts and relayouts.bytes,
  }
  describe.print_sizes(result, program)
  if not launch.folder.checkpoints.exists():  # A run's own record of its config stays.
    launch.folder.write_settings(job.settings())
  capacity = '' if step.capacity_bytes is None else f' of {format_bytes(step.capacity_bytes)}'
  peak = format_bytes(step.peak_bytes) + capacity
  if step.hlo:
    launch.folder.write(_HLO_FILE, step.hlo)
    rows = [
      ('Peak per device', peak),
      ('Sent per device', f'{format_bytes(result["exchanged_bytes_per_device"])} a step'),
      ('Token relayouts', result['token_relayouts']),
      ('Optimized program', launch.folder.path / _HLO_FILE),
    ]
    print(format_table(rows))
  if not step.fits:
    raise RunError(f'{job.name} does not fit {mesh.topology}: a device needs {peak}.', result)
  print(f'Compiled in {step.seconds:.0f} s{", and it fits" if capacity else ""}. Nothing was run.')
  return result
