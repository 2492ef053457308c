"""`--mode=describe`."""

import copy
import math
from typing import Any

from paxml_moe.config import knobs, tree
from paxml_moe.config.job import Overrides
from paxml_moe.hardware.chips import Gpu, Tpu
from paxml_moe.launcher.launch import Launch
from paxml_moe.program import Program
from paxml_moe.utils.formatting import format_bytes, format_mesh, format_table

_MAX_VALUE_WIDTH = 44


def run(launch: Launch) -> dict[str, Any]:
  job, program = launch.job, launch.abstract_program
  result = sizes(launch, program)
  if launch.flags.against:
    result['differences'] = _compare(launch)
    return result
  rows = [
    (knob.name, _shortened(repr(knob.value)), knob.set_by, knob.meaning)
    for knob in knobs.explain(job.experiment)
  ]
  print(f'Knobs\n{format_table(rows, "  ")}\n')
  print(*tree.outline(job.config.task.model, 'task.model'), sep='\n')
  header = ('path', 'shape', 'logical axes', 'stored over', 'per device', '', 'names')
  print(f'\nWeights\n{format_table([header, *_weight_rows(program)], "  ")}\n')
  if activations := program.blueprint.activations:
    named = [(name, format_bytes(size)) for name, size in activations.items()]
    title = (
      'Names for CHECKPOINT_POLICY and OFFLOAD, with their size for one sequence in all layers'
    )
    print(f'{title}\n{format_table(named, "  ")}\n')
  print_sizes(result, program)
  return result


def sizes(launch: Launch, program: Program) -> dict[str, Any]:
  # Until the step is compiled, what CHECKPOINT_POLICY=auto picks is an estimate.
  auto = program.auto_policy.choice if program.auto_policy else None
  return {
    'parameters': program.blueprint.parameters,
    'active_parameters': program.blueprint.active_parameters,
    'flops_per_step': program.flops_per_step,
    'state_bytes_per_device': program.state_bytes_per_device,
    'pipeline_bubble': program.blueprint.bubble,
    'auto_policy': auto
    and {'CHECKPOINT_POLICY': auto.policy_knob, 'USE_REPEATED_LAYER': auto.scan},
    'knobs': knobs.values_of(launch.job.experiment),
  }


def print_sizes(result: dict[str, Any], program: Program) -> None:
  rows = [
    ('Mesh', format_mesh(program.mesh.shape)),
    ('Parameters', f'{result["parameters"]:,}'),
    ('Active parameters', f'{result["active_parameters"]:,}'),
    ('FLOPs per step', f'{result["flops_per_step"]:.4g}'),
    ('State per device', format_bytes(result['state_bytes_per_device'])),
  ]
  if program.auto_policy:
    rows.append(('CHECKPOINT_POLICY=auto', str(program.auto_policy.choice)))
  placements = program.blueprint.placements.values()
  rows += [('Pipeline', str(placed)) for placed in placements if placed.pipelined]
  if isinstance(program.chip, Tpu) and program.blueprint.routers:
    rows.append(
      ('Default expert tiles', '{} rows, {} inner, {} columns'.format(*program.chip.expert_tiles))
    )
  if isinstance(chip := program.chip, Gpu):
    share = f'{chip.capacity_bytes / chip.hbm_bytes:.0%} of {format_bytes(chip.hbm_bytes)}'
    links = (chip.link_bytes_per_second / 2e9, chip.network_bytes_per_second / 2e9)
    rows.append(('Memory share', f'{share} (XLA_CLIENT_MEM_FRACTION)'))
    rows.append(('Links', '{:g} GB/s each way within a node, and {:g} between'.format(*links)))
  for place, flag in enumerate(program.xla_flags.items()):
    rows.append(('' if place else 'XLA flags', '{}={}'.format(*flag)))
  print(format_table(rows))


def _weight_rows(program: Program) -> list[tuple[Any, ...]]:
  trained = program.task.train.learner.trained(program.blueprint)
  partly_frozen = program.task.train.learner.frozen_layers(program.blueprint)
  blueprint, rows = program.model.stored, []
  for path, array in program.abstract_state.weights.items():
    spec = blueprint.weights[path]
    logical = ('layers',) * (spec.layers is not None) + spec.axes
    stored = (
      '+'.join([names] if isinstance(names, str) else names or '-') for names in array.sharding.spec
    )
    size = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    role = '' if path in trained else 'buffer' if spec.role == 'buffer' else 'frozen'
    if path in partly_frozen:
      role = f'frozen in {partly_frozen[path].sum()} of {len(partly_frozen[path])} layers'
    first, *others = blueprint.layer_names(path)
    names = '' if first == path else first + (f' and {len(others)} more' if others else '')
    axes = ', '.join(axis or '-' for axis in logical)
    rows.append((path, list(array.shape), axes, ', '.join(stored), format_bytes(size), role, names))
  return rows


def _compare(launch: Launch) -> list[str]:
  """How this experiment, with its overrides, differs from the one that --against names."""
  flags = copy.copy(launch.flags)
  flags.exp, flags.overrides = flags.against, Overrides()
  other = Launch(flags).job
  differences = tree.differences(other.settings(), launch.job.settings())
  of_knobs = [line for line in differences if line[0].isupper()]
  of_tree = [line for line in differences if not line[0].isupper()]
  print(f'{other.name} -> {launch.job.name}' if differences else 'They are the same.')
  print(tree.abridged(of_knobs + of_tree, most=len(of_knobs) + 40))
  return differences


def _shortened(text: str) -> str:
  return text if len(text) <= _MAX_VALUE_WIDTH else text[: _MAX_VALUE_WIDTH - 3] + '...'
