"""The check of a launch's collectives: what it covers, the faults that it stops, and its timing."""

import functools
import logging
import math
import re
import threading

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback
from jax.extend import core

from paxml_moe.distributed.nodes import Span
from paxml_moe.errors import RunError
from paxml_moe.expert_parallel import all_to_all
from paxml_moe.hardware import chips, host
from paxml_moe.program.collectives import bandwidth, in_use, kinds, verify
from paxml_moe.program.collectives.in_use import Collective
from tests import tiny

slow = pytest.mark.slow
H100 = chips.of_kind('NVIDIA H100 80GB HBM3')
FSDP = '--cpu_devices=2', '--fdl.ICI_MESH_SHAPE={fsdp: 2}'
ALL_TO_ALL = {'MOE_DISPATCH': 'all_to_all'}
PRIMITIVES = {
  'all_gather': 'all-gather',
  'reduce_scatter': 'reduce-scatter',
  'psum': 'all-reduce',
  'pmax': 'all-reduce',
  'ppermute': 'permute',
  'all_to_all': 'all-to-all',
  'ragged_all_to_all': 'ragged all-to-all',
}


def checked_by(program):
  with program.tracing():
    return in_use.of_step(program.model.stored, program.task.mesh.zero1)


@functools.cache
def checker():
  program = tiny.program_of(ICI_MESH_SHAPE={'data': 2, 'fsdp': 2, 'expert': 2})
  return verify.Checker(program.mesh, program.backend, program.xla_flags)


def check(kind, axes):
  return checker().verify([Collective(kind, axes)])


def test_every_kind_passes_on_sound_devices_over_a_group_that_is_no_power_of_two():
  names = [collective.kind.name for collective, _ in verify.verify_every_kind(jax.devices()[:3])]
  assert set(names) == set(PRIMITIVES.values())


def test_one_device_compiles_nothing(monkeypatch):
  monkeypatch.delattr(verify.Checker, 'compile')
  tiny.plain_program().verify_collectives()


def with_own_data(real):
  """Each device uses its own data in place of its peers'."""
  return lambda x, *args, **options: jnp.resize(x, real(x, *args, **options).shape)


def in_another_group(real):
  return lambda x, _, *args, **options: real(x, ('fsdp', 'expert'), *args, **options)


def with_rows_reversed(real):
  return lambda *args, **options: real(*args, **options)[::-1]


@pytest.mark.parametrize('plant', [with_own_data, in_another_group, with_rows_reversed])
@pytest.mark.parametrize(
  ('kind', 'function'),
  [
    (kinds.ALL_GATHER, 'all_gather'),
    pytest.param(kinds.REDUCE_SCATTER, 'psum_scatter', marks=slow),
    pytest.param(kinds.ALL_REDUCE, 'psum', marks=slow),
    pytest.param(kinds.PERMUTE, 'ppermute', marks=slow),
    pytest.param(kinds.ALL_TO_ALL, 'all_to_all', marks=slow),
  ],
)
def test_each_kind_notices_a_wrong_exchange(kind, function, plant, monkeypatch):
  check(kind, ('data', 'expert'))
  monkeypatch.setattr(jax.lax, function, plant(getattr(jax.lax, function)))
  with pytest.raises(RunError, match=f'The {kind.name} over data x expert gives wrong values'):
    check(kind, ('data', 'expert'))


@slow
def test_a_ragged_exchange_that_sends_a_row_too_few_names_the_way_around_it(monkeypatch):
  real = all_to_all._padded_all_to_all

  def short(operand, output, sources, sent, *rest, **options):
    return real(operand, output, sources, sent - 1, *rest, **options)

  monkeypatch.setattr(all_to_all, '_padded_all_to_all', short)
  with pytest.raises(RunError, match='ragged all-to-all over expert gives wrong.*DISPATCH=ring'):
    tiny.program_of(ICI_MESH_SHAPE={'expert': 4}, **ALL_TO_ALL).verify_collectives()


def test_one_wrong_value_on_one_device_stops_the_launch(launch, monkeypatch, tmp_path):
  real = jax.lax.psum_scatter

  def faulty(x, axes, **options):
    return real(x, axes, **options).at[1, 2].add(jax.lax.axis_index(axes))

  monkeypatch.setattr(jax.lax, 'psum_scatter', faulty)
  status, _, printed = launch(*FSDP)
  assert status == 1 and not list(tmp_path.rglob('metrics.jsonl'))
  assert 'The reduce-scatter over fsdp gives wrong values on device 1. The likely cause' in printed


def test_a_hang_stops_the_launch_and_leaves_the_calling_program_running(launch, monkeypatch):
  real, released = jax.lax.all_gather, threading.Event()

  def stuck(x, *args, **options):
    return real(io_callback(lambda x: released.wait() * x, x, x), *args, **options)

  monkeypatch.setattr(jax.lax, 'all_gather', stuck)
  monkeypatch.setenv('PAXML_MOE_COLLECTIVE_SECONDS', '0.2')
  try:
    status, _, printed = launch(*FSDP)
  finally:
    released.set()
  assert status == 1
  assert 'The all-gather over fsdp hangs: it did not end within 0.2 s. The likely cause' in printed


def test_an_error_at_run_time_is_quoted(monkeypatch):
  def refuse(_):
    raise RuntimeError('fallback to NCCL is not allowed')

  checker()  # The model is traced before its collective is replaced.
  monkeypatch.setattr(jax.lax, 'psum', lambda x, _: io_callback(refuse, x, x))
  with pytest.raises(RunError, match='The all-reduce over data fails with ".+"'):
    check(kinds.ALL_REDUCE, ('data',))


def test_a_limit_of_0_skips_the_check_and_says_so(monkeypatch, caplog):
  monkeypatch.setenv('PAXML_MOE_COLLECTIVE_SECONDS', '0')
  with caplog.at_level(logging.INFO, 'paxml_moe'):
    assert check(kinds.ALL_REDUCE, ('data',)) == [] and 'not checked' in caplog.text


def collectives_in(jaxpr):
  for equation in jaxpr.eqns:
    if name := PRIMITIVES.get(equation.primitive.name):
      axes = equation.params.get('axis_name', equation.params.get('axes'))
      yield from ((name, axis) for axis in ([axes] if isinstance(axes, str) else axes))
    for inner in core.jaxprs_in_params(equation.params):
      yield from collectives_in(inner)


@slow
@pytest.mark.parametrize(
  ('mesh', 'knobs'),
  [
    ({'data': 2, 'fsdp': 2, 'expert': 2}, {'ZERO1': True}),
    ({'expert': 4, 'tensor': 2}, ALL_TO_ALL),
    ({'fsdp': 16, 'expert': 2}, {'NUM_EXPERTS': 32, 'MODEL_DIMS': 32, 'GLOBAL_BATCH_SIZE': 32}),
    ({'expert': 2, 'context': 2, 'tensor': 2}, {}),
    ({'pipeline': 2, 'fsdp': 2, 'expert': 2}, {'GRADIENT_ACCUMULATION_STEPS': 2}),
  ],
  ids=str,
)
def test_the_checks_cover_each_kind_on_each_axis_of_the_traced_step(mesh, knobs):
  topology = f'h100-{math.prod(mesh.values())}'
  program = tiny.abstract_program_of(
    TOPOLOGY=topology, ICI_MESH_SHAPE=mesh, PLAIN_KERNELS='all', **knobs
  )
  traced = program.trace()
  used = {(name, axis) for name, axis in collectives_in(traced.jaxpr.jaxpr) if axis in mesh}
  checked = {(kind.name, axis) for kind, axes in checked_by(program) for axis in axes}
  assert len(used) > 3 and used <= checked


def test_only_the_groups_that_the_step_uses_are_connected():
  program = tiny.program_of(ICI_MESH_SHAPE={'data': 2, 'fsdp': 4})
  assert set(map(str, checked_by(program))) == {
    'all-gather over fsdp',
    'reduce-scatter over fsdp',
    'all-reduce over data',
    'all-reduce over data x fsdp',
  }


@slow
def test_an_accelerator_makes_and_compares_the_data_itself(monkeypatch):
  monkeypatch.setattr(verify.Checker, 'is_timed', True)
  monkeypatch.setattr(verify, '_TIMED_SHAPE', (64, 8))
  assert all(timing.seconds > 0 for _, timing in verify.verify_every_kind(jax.devices()[:3]))
  check(kinds.ALL_TO_ALL, ('data', 'expert'))
  monkeypatch.setattr(jax.lax, 'all_to_all', in_another_group(jax.lax.all_to_all))
  with pytest.raises(RunError, match='gives wrong values'):
    check(kinds.ALL_TO_ALL, ('data', 'expert'))


def test_an_accelerator_is_timed_and_a_slow_one_is_reported(monkeypatch, caplog):
  monkeypatch.setattr(verify.Checker, 'is_timed', True)
  monkeypatch.setattr(verify.Checker, 'chip', H100)
  monkeypatch.setattr(verify, '_TIMED_SHAPE', (1024, 1024))
  with caplog.at_level(logging.INFO, 'paxml_moe'):
    ((_, timing),) = check(kinds.ALL_REDUCE, ('data', 'expert'))
  assert timing.bytes_sent == 2 * 3 / 4 * 2**22
  assert re.search(r'over data x expert \(4 devices\): [\d.]+ GB/s, of a nominal 450', caplog.text)
  assert 'The links between devices are far slower' in caplog.text


@slow
def test_the_checks_lower_for_a_tpu():
  program = tiny.abstract_program_of(TOPOLOGY='v5p-8', ICI_MESH_SHAPE={'expert': 4})
  spec = jax.P(program.mesh.axis_names)

  def count_wrong(kind):
    device = jax.lax.axis_index(program.mesh.axis_names)
    group = kinds.Group(program.mesh, ('expert',), 4096, 2048, device)
    return jnp.sum(kind.run(group, kind.input(group)) != kind.expected(group))[None]

  with program.tracing():
    for kind, _ in in_use.of_every_kind(program.backend):
      mapped = jax.shard_map(
        functools.partial(count_wrong, kind), in_specs=(), out_specs=spec, check_vma=False
      )
      text = jax.jit(mapped).trace().lower(lowering_platforms=('tpu',)).as_text()
      assert re.sub('[ -]', '_', kind.name) in text


def complaints_at(**rates):
  """The rates are in GB/s, for 128 MiB on H100s."""
  groups = {
    'inside': (kinds.ALL_GATHER, 8, 1),
    'ragged': (kinds.RAGGED_ALL_TO_ALL, 8, 1),
    'between': (kinds.ALL_GATHER, 32, 4),
    'permute': (kinds.PERMUTE, 32, 4),
  }
  timings = []
  for name, rate in rates.items():
    kind, size, nodes = groups[name]
    seconds = 2**27 * (size - 1) / size / (rate * 1e9)
    timings.append(
      bandwidth.Timing(Collective(kind, ('fsdp',)), size, Span(nodes, nodes), 2**27, seconds)
    )
  return list(bandwidth.complaints(timings, H100))


def test_healthy_links_get_no_warning_even_if_one_collective_is_slow():
  assert complaints_at(inside=300, ragged=200, between=150, permute=5) == []


@pytest.mark.parametrize(
  ('rates', 'variables', 'has_rdma', 'cause'),
  [
    ({'inside': 300, 'between': 12}, {}, False, '12 GB/s.*TCP.*no RDMA device'),
    ({'between': 12}, {}, True, 'TCP.*libibverbs'),
    ({'between': 12}, {'NCCL_IB_DISABLE': '1'}, True, 'NCCL_IB_DISABLE=1'),
    ({'inside': 20, 'ragged': 10}, {}, True, 'host memory.*NVLink'),
    ({'inside': 20}, {'NCCL_P2P_DISABLE': '1'}, True, 'NCCL_P2P_DISABLE=1'),
    ({'inside': 300, 'ragged': 20}, {}, True, 'ragged all-to-all is far slower.*ring'),
  ],
)
def test_a_slow_link_is_named_with_its_cause(rates, variables, has_rdma, cause, monkeypatch):
  monkeypatch.setattr(host, 'has_rdma', lambda: has_rdma)
  for name, value in variables.items():
    monkeypatch.setenv(name, value)
  (complaint,) = complaints_at(**rates)
  assert re.search(cause, complaint)
