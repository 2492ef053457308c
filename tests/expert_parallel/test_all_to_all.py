"""Where the all-to-all dispatch is ragged, the pieces that it sends, and its compiler flags."""

import dataclasses
import logging
import re

import jax
import numpy as np
import pytest

from benchmarks.dispatch_problem import mesh_of
from paxml_moe.distributed.nodes import Span
from paxml_moe.expert_parallel import all_to_all
from paxml_moe.hardware import chips, host
from paxml_moe.kernels import backend
from paxml_moe.layers.moe.dispatch import AllToAllDispatch
from tests import tiny
from tests.expert_parallel.reference import PROBLEM, assert_matches_formula

H100 = backend.Backend('gpu', 'NVIDIA H100 80GB HBM3')
GPU_STAND_IN = backend.Backend('gpu', 'cpu')
BARRIER = 'xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl'
FALLBACK = 'xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback'


@pytest.mark.parametrize(
  ('topology', 'mesh', 'is_forced', 'is_ragged', 'warning'),
  [
    ('h100-16', {'fsdp': 2, 'expert': 8}, False, True, None),
    ('h100-16', {'expert': 16}, False, False, 'spans 2 nodes.*MOE_FORCE_ALL_TO_ALL=True'),
    ('h100-16', {'expert': 16}, True, True, 'may be slow or hang.*spans 2 nodes'),
    pytest.param('v5p-32', {'expert': 16}, False, True, None, marks=pytest.mark.slow),
  ],
)
def test_on_gpus_it_is_ragged_only_within_a_node_unless_forced(
  topology, mesh, is_forced, is_ragged, warning, caplog
):
  knobs = {'MOE_DISPATCH': 'all_to_all', 'MOE_FORCE_ALL_TO_ALL': is_forced, 'NUM_EXPERTS': 16}
  program = tiny.abstract_program_of(
    TOPOLOGY=topology, ICI_MESH_SHAPE=mesh, PLAIN_KERNELS='all', **knobs
  )
  traced = program.eval_step.trace(program.abstract_state.weights, program.abstract_batch())
  assert ('ragged_all_to_all' in str(traced.jaxpr)) == is_ragged
  with caplog.at_level(logging.WARNING):
    program.log_kernels()
  said = [line for line in caplog.messages if 'token exchange' in line]
  assert [bool(re.search(warning, line)) for line in said] == [True] * bool(warning)


def test_with_a_process_for_each_gpu_the_ring_takes_its_place_and_matches_the_formula():
  target = dataclasses.replace(GPU_STAND_IN, expert_span=Span(nodes=1, processes=2))
  with jax.set_mesh(mesh_of({'expert': 2})), backend.use(target):
    assert 'one process for each node' in str(all_to_all.ExchangeSpec().implementation(target))
    step = PROBLEM.step(AllToAllDispatch())
    assert 'all_to_all[' not in str(step.trace(*PROBLEM.make_inputs()).jaxpr)
    assert_matches_formula(PROBLEM, step)


@pytest.mark.parametrize(
  ('target', 'peers', 'buffer_bytes', 'pieces'),
  [
    (H100, 8, 2**28, 256),
    (H100, 6, 2**28, 256),
    (H100, 2, 2**28, 1024),
    (H100, 8, 2**16, 1),  # A decoding step.
    (dataclasses.replace(H100, expert_span=Span(2, 2)), 16, 2**28, 128),
    (dataclasses.replace(H100, expert_span=Span(1, 8)), 8, 2**28, 1),
    (backend.Backend('gpu', 'NVIDIA GeForce RTX 4090'), 8, 2**28, 8),
    (backend.Backend('tpu', 'TPU v5'), 8, 2**28, 1),
  ],
)
def test_the_number_of_pieces(target, peers, buffer_bytes, pieces):
  assert all_to_all.count_pieces(target, peers, buffer_bytes) == pieces


def test_pieces_deliver_the_same_rows_as_whole_runs(monkeypatch):
  monkeypatch.setattr(all_to_all, 'count_pieces', lambda *_: 4)
  sizes = np.array([[0, 1, 4, 7], [9, 3, 0, 2], [5, 8, 6, 1], [2, 0, 13, 4]])
  sources, targets = np.cumsum(sizes + 1, axis=1) - sizes, np.cumsum(sizes, axis=0) - sizes
  rows, expected = np.arange(1.0, 97).reshape(4, 24, 1), np.zeros((4, 30, 1))
  for (sender, receiver), size in np.ndenumerate(sizes):
    sent = rows[sender, sources[sender, receiver] :][:size]
    expected[receiver, targets[sender, receiver] :][:size] = sent

  def send(own):
    runs = all_to_all.Runs(*map(jax.numpy.asarray, (sizes, sources, targets)))
    return all_to_all.exchange((24, 30), own[0], runs)[None]

  with jax.set_mesh(mesh_of({'expert': 4})):
    spec = jax.P('expert')
    mapped = jax.shard_map(send, in_specs=spec, out_specs=spec, check_vma=False)
    np.testing.assert_array_equal(jax.jit(mapped)(jax.device_put(rows, spec)), expected)


@pytest.mark.parametrize(
  ('release', 'flags'),
  [
    ((0, 10, 2), {BARRIER: False}),
    ((0, 11, 0), {BARRIER: False}),
    ((0, 11, 1), {BARRIER: False, FALLBACK: True}),
    ((0, 12, 1), {BARRIER: False, FALLBACK: True}),
  ],
)
def test_each_jax_gets_only_the_flags_that_it_knows(release, flags, monkeypatch):
  monkeypatch.setattr(host, 'jaxlib_release', lambda: release)
  given = chips.default_xla_flags('gpu', H100.device_kind, 8)
  assert {name: given[name] for name in given if 'ragged' in name} == flags


def test_the_installed_jax_knows_the_flags_that_it_gets():
  given = chips.default_xla_flags('gpu', H100.device_kind, 8)
  flags = {name: given[name] for name in given if 'ragged' in name}
  assert jax.jit(lambda: 1, compiler_options=flags)() == 1
