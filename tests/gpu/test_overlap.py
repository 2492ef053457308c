"""The measure of overlap on schedules worked out by hand, and what XLA schedules for our steps."""

import functools

import pytest

from paxml_moe.compilation import hlo, hlo_flops, overlap
from paxml_moe.compilation.step import StepWork, compile_step
from paxml_moe.hardware import gpu_pipelining, host, topologies
from tests.compilers import needs_gpu_compiler, needs_tokamax
from tests.gpu.programs import job_of, program_of

H100 = topologies.find('h100-8').chip
needs_pipelining = pytest.mark.skipif(
  not gpu_pipelining.is_available('gpu'), reason="not run: this JAX lacks XLA's pipelining flags"
)


def start(name, attributes=''):
  """An all-gather that sends 450 MB, which takes 1 ms on an H100's links."""
  shape = '(u8[450000000], u8[900000000])'
  return f'%{name} = {shape} all-gather-start(%x), replica_groups={{{{0,1}}}}{attributes}'


def done(name):
  return f'%{name}.done = u8[900000000] all-gather-done(%{name})'


def kernel(name, ms):
  scope = f'op_name="kernel_flops_{round(989e9 * ms)}"'
  return f'%{name} = u8[1] custom-call(%x), custom_call_target="mosaic_gpu", metadata={{{scope}}}'


def loop(trips):
  count = f', backend_config={{"known_trip_count":{{"n":"{trips}"}}}}' if trips else ''
  return f'%loop = u8[1] while(%x), condition=%test, body=%body{count}'


def measured(entry, body=()):
  def computation(title, lines):
    return '\n  '.join([f'{title} (x: u8[1]) -> u8[1] {{', '%x = u8[1] parameter(0)', *lines])

  parts = computation('%test', []), computation('%body', body), computation('ENTRY %main', entry)
  text = '\n}\n'.join(parts)
  found = overlap.measure(text, hlo.collectives(text), H100)
  return found.exposed_share, found.covered_share


BLOCKING = '%sum = u8[2] all-reduce(%x), replica_groups={{0,1}}'
COPY = '%copy = u8[9000000000] copy(%x)'
SCHEDULES = {
  'hidden': ([start('a'), kernel('k', 3), done('a')], (0, 1)),
  'half hidden': ([start('a'), kernel('k', 0.5), done('a')], (0, 0.5)),
  'work outside': ([kernel('j', 3), start('a'), done('a'), kernel('k', 3)], (1, 0)),
  'trivial work': ([start('a'), kernel('k', 0.05), done('a')], (1, 0.05)),
  'only a copy': ([start('a'), COPY, done('a')], (1, 0)),
  'marked as blocking': ([start('a', ', "is_sync":true'), kernel('k', 3), done('a')], (1, 0)),
  'work is shared': ([start('a'), start('b'), kernel('k', 1.5), done('a'), done('b')], (0, 0.75)),
  'a later one ends first': (
    [start('a'), start('b'), done('b'), kernel('k', 3), done('a')],
    (1, 0),
  ),
  'behind a blocking one': ([start('a'), BLOCKING, kernel('k', 3), done('a')], (1, 0)),
}


@pytest.mark.parametrize('name', SCHEDULES)
def test_only_real_work_before_the_first_wait_hides_a_collective(name):
  schedule, shares = SCHEDULES[name]
  assert measured(schedule) == pytest.approx(shares, abs=1e-6)


def test_loops_count_by_their_trips():
  hidden = [start('b'), kernel('k', 1), done('b')]
  assert measured([start('a'), done('a'), loop(9)], hidden) == pytest.approx((0.1, 0.9))
  around = functools.partial(measured, body=[kernel('k', 0.1)])
  assert around([start('a'), loop(4), done('a')]) == pytest.approx((0, 0.4))
  assert around([start('a'), loop(None), done('a')]) == (1, 0)


def flags_of(**settings):
  job = job_of('Qwen3Moe30B8H100', mini=True, **{'TOPOLOGY': 'h100-8'} | settings)
  return job.program(job.task.mesh.target.num_devices).xla_flags


@pytest.mark.parametrize(
  ('release', 'settings', 'pipelines'),
  [
    ((0, 12, 1), {}, True),
    ((0, 11, 2), {}, False),
    pytest.param((0, 12, 1), {'PREFETCH_WEIGHTS': False}, False, marks=pytest.mark.slow),
    pytest.param((0, 12, 1), {'TOPOLOGY': 'v5p-16'}, False, marks=pytest.mark.slow),
    pytest.param((0, 12, 1), {'ICI_MESH_SHAPE': {'data': 8}}, False, marks=pytest.mark.slow),
  ],
)
def test_only_a_compiler_that_knows_the_flags_gets_them(release, settings, pipelines, monkeypatch):
  monkeypatch.setattr(host, 'jaxlib_release', lambda: release)
  assert ('xla_gpu_pipeline_all_gather' in flags_of(**settings)) == pipelines


def ancestors(steps):
  found = set()
  while steps := {operand for step in steps for operand in step.operands} - found:
    found |= steps
  return found


@pytest.mark.slow
@needs_gpu_compiler
@needs_tokamax
@needs_pipelining
@pytest.mark.parametrize(
  ('name', 'topology', 'least_covered'),
  [('Qwen3Moe30B8H100', 'h100-8', 0.9), ('Mixtral8x7B', 'h100-32', 0.4)],
)
def test_whole_models_fit_and_leave_under_a_tenth_exposed(name, topology, least_covered):
  program = program_of(name, TOPOLOGY=topology)
  step = compile_step(program)
  collectives = StepWork.of(step.hlo, program).collectives
  found = overlap.measure(step.hlo, collectives, program.chip)
  print(f'peak {step.peak_bytes / 2**30:.2f} GiB, {found}')
  assert step.fits and found.exposed_share < 0.1 and found.covered_share > least_covered

  # A loop's body holds two layers. Its last gathers feed none of its kernels, and its first
  # reduce-scatters need none: they belong to the layers after and before.
  steps = {one.name: one for one, _, _ in hlo.schedule(step.hlo)}
  windows, neighbours = overlap.windows(step.hlo, collectives, program.chip), []
  of_experts = [one for one in collectives if one.calls > 7 and one.bytes_sent > 3e8 * one.calls]
  for one in of_experts:
    own = steps[one.name]
    kernels = set(filter(hlo_flops.is_gpu_kernel, own.computation.instructions.values()))
    if one.op == 'all-gather':
      is_linked = own in ancestors(kernels)
    else:
      is_linked = not kernels.isdisjoint(ancestors({own}))
    neighbours += [] if is_linked else [one.op]
    assert not windows[one.name].is_exposed
  # An expert has three matrices, and both passes gather them.
  assert sorted(neighbours) == ['all-gather'] * 6 + ['reduce-scatter'] * 3
