"""The tables that end a benchmark."""

from collections.abc import Mapping
from typing import Any

from benchmarks.gpu import workloads
from benchmarks.gpu.runner import Outcome
from paxml_moe.system.tables import format_bytes, format_table

_SIDES = ('ours', 'transformers')
_STEP_COLUMNS = ('step, s', 'tokens/s', 'MFU', 'peak memory', 'compile, s', 'first loss')


def ratios(outcomes: Mapping[str, Outcome]) -> dict[str, float]:
  """Our step's time over transformers', for each model that both have timed."""
  found = {}
  for name in workloads.CONFIGS:
    ours, theirs = (_timed(outcomes, name, side) for side in _SIDES)
    if ours and theirs:
      found[name] = ours['step_seconds'] / theirs['step_seconds']
  return found


def render(header: Mapping[str, Any], outcomes: Mapping[str, Outcome]) -> str:
  machine = ', '.join(f'{key} {value}' for key, value in header['machine'].items() if value)
  stages = [
    (name, one.status, '-' if one.seconds is None else f'{one.seconds:.0f}', one.detail)
    for name, one in outcomes.items()
  ]
  steps, kernels, warnings = [], [], []
  for name in workloads.CONFIGS:
    for side in _SIDES:
      if step := _timed(outcomes, name, side):
        ratio = ratios(outcomes).get(name) if side == 'ours' else None
        steps.append((name, side, *_step_cells(step), '-' if ratio is None else f'{ratio:.2f}'))
        kernels += [f'{name}, {side}: {line}' for line in step['kernels']]
        if step.get('not_tuned'):
          warnings.append(f'WARNING: our {name} step is NOT ON THE TUNED PATH:')
          warnings += [f'  {line}' for line in step['not_tuned']]
  if header['rehearsal']:
    warnings.append('REHEARSAL at toy size on the CPU: these figures say nothing about a GPU.')
  parts = [
    '\n'.join([machine, *kernels]),
    format_table([('stage', 'status', 'seconds', ''), *stages]),
    format_table([('model', 'side', *_STEP_COLUMNS, 'ours / theirs'), *steps]) if steps else '',
    '\n'.join(warnings),
  ]
  return '\n\n'.join(filter(None, parts))


def _timed(outcomes: Mapping[str, Outcome], name: str, side: str) -> dict[str, Any] | None:
  """A side writes its figures once all its steps are timed, so they outlive a failed profile."""
  return outcomes[f'{name}-{side}'].result


def _step_cells(step: Mapping[str, Any]) -> tuple[str, ...]:
  return (
    f'{step["step_seconds"]:.4g}',
    f'{step["tokens_per_second"]:,.0f}',
    '-' if step.get('mfu') is None else f'{step["mfu"]:.1%}',
    '-' if step['peak_bytes'] is None else format_bytes(step['peak_bytes']),
    f'{step["compile_seconds"]:.1f}',
    f'{step["losses"][0]:.3f}',
  )
