"""The tables that end a benchmark."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks.gpu import workloads
from benchmarks.gpu.runner import NOT_CHOSEN, Outcome
from benchmarks.gpu.stages import DECODE_STAGES, GRPO_STAGES, KERNEL_STAGES
from paxml_moe.utils.formatting import format_bytes, format_table

_STEP_COLUMNS = (
  *('GPUs', 'step, s', 'estimated, s', 'tokens/s per GPU'),
  *('MFU', 'peak memory', 'compile, s', 'first loss'),
)
_KERNEL_COLUMNS = ('op alone, both passes', 'ms', 'launches', 'TFLOP/s')
# For each figure of `benchmarks.generation`, its heading and format.
_GENERATION_COLUMNS = {
  'model': ('model', '{}'),
  'rows': ('rows', '{}'),
  'positions': ('positions', '{0[0]} to {0[1]}'),
  'token_seconds': ('s a token', '{:.3g}'),
  'varied_tokens_per_second': ('varied lengths: tokens/s', '{:,.0f}'),
  'live_share': ('live slots', '{:.1%}'),
  'step_seconds': ('GRPO step, s', '{:.4g}'),
  'sampling_seconds': ('sampling in it, s', '{:.4g}'),
}
_Outcomes = Mapping[str, Outcome]


def ratios(outcomes: _Outcomes) -> dict[str, float]:
  """Our step time on one GPU divided by each other side's. The key WORKLOAD is transformers'."""
  return {
    name if side == 'transformers' else f'{name}-{side}': ratio
    for name, side, step in _steps(outcomes)
    if (ratio := _ratio(outcomes, name, side, step))
  }


def render(header: Mapping[str, Any], outcomes: _Outcomes) -> str:
  machine = ', '.join(f'{key} {value}' for key, value in header['machine'].items() if value)
  stages = [
    (name, one.status, '-' if one.seconds is None else f'{one.seconds:.0f}', one.detail)
    for name, one in outcomes.items()
    if one.detail != NOT_CHOSEN
  ]
  steps = [
    (name, side, *_step_cells(step), _cell(_ratio(outcomes, name, side, step), '.2f'))
    for name, side, step in _steps(outcomes)
  ]
  timed = [(f'{name}, {side}', step) for name, side, step in _steps(outcomes)]
  alone, decoded, rolled_out = (
    [(name, case) for name in names for case in _result(outcomes, name) or []]
    for names in (KERNEL_STAGES, DECODE_STAGES, GRPO_STAGES)
  )
  timed += alone + decoded + rolled_out
  kernels = (f'{name}: {line}' for name, result in timed for line in result['kernels'])
  warnings = [
    f'WARNING: {name} TIMED A FALLBACK: {line}'
    for name, result in timed
    for line in result.get('fallbacks', ())
  ]
  if header['rehearsal']:
    warnings.append('REHEARSAL at toy size on the CPU: these figures say nothing about a GPU.')
  kernel_rows = [row for _, case in alone for row in _kernel_rows(case)]
  parts = [
    '\n'.join([machine, *dict.fromkeys(kernels)]),
    format_table([('stage', 'status', 'seconds', ''), *stages]),
    format_table([('workload', 'side', *_STEP_COLUMNS, 'ours / this'), *steps]) if steps else '',
    format_table([_KERNEL_COLUMNS, *kernel_rows]) if kernel_rows else '',
    *(generation_table([case for _, case in cases]) for cases in (decoded, rolled_out) if cases),
    '\n'.join(dict.fromkeys(warnings)),
  ]
  return '\n\n'.join(filter(None, parts))


def generation_table(cases: Sequence[Mapping[str, Any]]) -> str:
  columns = {key: column for key, column in _GENERATION_COLUMNS.items() if key in cases[0]}
  rows = [[form.format(case[key]) for key, (_, form) in columns.items()] for case in cases]
  return format_table([[heading for heading, _ in columns.values()], *rows])


def _result(outcomes: _Outcomes, stage: str) -> Any:
  """A stage writes its figures once they are timed, so they outlive a later failure."""
  return outcomes[stage].result if stage in outcomes else None


def _steps(outcomes: _Outcomes) -> Iterator[tuple[str, str, dict[str, Any]]]:
  """The workload, the side and the figures of each step that was timed."""
  for workload in workloads.WORKLOADS:
    for side in (*workloads.SIDES, *workloads.SHARDED_SIDES):
      if step := _result(outcomes, f'{workload.name}-{side}'):
        yield workload.name, side, step


def _ratio(outcomes: _Outcomes, workload: str, side: str, step: Mapping[str, Any]) -> float | None:
  ours = _result(outcomes, f'{workload}-ours')
  return ours['step_seconds'] / step['step_seconds'] if ours and side != 'ours' else None


def _cell(value: float | None, form: str) -> str:
  return format(value, form) if value else '-'


def _step_cells(step: Mapping[str, Any]) -> tuple[str, ...]:
  devices, estimate = step.get('devices', 1), '-'
  if seconds := step.get('estimated_step_seconds'):
    estimate = '{:.3g} ({:.3g} to {:.3g})'.format(seconds, *step['estimated_step_seconds_range'])
  return (
    str(devices),
    f'{step["step_seconds"]:.4g}',
    estimate,
    f'{step["tokens_per_second"] / devices:,.0f}',
    _cell(step.get('mfu'), '.1%'),
    '-' if step['peak_bytes'] is None else format_bytes(step['peak_bytes']),
    f'{step["compile_seconds"]:.1f}',
    f'{step["losses"][0]:.3f}',
  )


def _kernel_rows(case: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
  parts = {f'  {name}': kernel for name, kernel in case['by_kernel'].items()}
  for name, part in {case['case']: case, **parts}.items():
    launches, rate = _cell(part.get('launches'), 'g'), _cell(part['flops_per_second'] / 1e12, '.3g')
    yield name, f'{1e3 * part["seconds"]:.3f}', launches, rate
