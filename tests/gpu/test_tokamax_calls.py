"""What we hand to tokamax (masks, group sizes, layouts) gives the plain formulas' values."""

import jax
import numpy as np
import pytest

from benchmarks.dispatch_problem import DispatchProblem, mesh_of
from paxml_moe.expert_parallel.all_to_all import ExchangeSpec
from paxml_moe.kernels import backend, mosaic_gpu, op_spec
from paxml_moe.kernels.attention import flash
from paxml_moe.layers.moe.dispatch import AllToAllDispatch, Ring3DDispatch, RingDispatch
from tests.compilers import needs_tokamax
from tests.expert_parallel.reference import assert_matches_formula
from tests.gpu import stand_ins
from tests.layers.attention_reference import MASKS, check, check_sinks
from tests.layers.harness import set_mesh

each_stand_in = pytest.mark.parametrize(
  'kind', ['formulas', pytest.param('tokamax', marks=needs_tokamax)]
)
PROBLEM = DispatchProblem(batch=4, length=6, width=64, hidden=128, experts=8, top_k=2)


def test_a_querys_keys_start_with_its_document_or_its_window():
  groups = np.array([[1, 1, 1, 1, 2, 2, 0, 0]])
  assert flash.first_keys(groups, window=3).tolist() == [[0, 0, 0, 1, 4, 4, 6, 6]]
  assert flash.first_keys(groups, window=None).tolist() == [[0, 0, 0, 0, 4, 4, 6, 6]]


@each_stand_in
@pytest.mark.parametrize('mask', MASKS)
def test_attention_on_packed_rows(kind, mask, monkeypatch):
  with backend.use(stand_ins.install(monkeypatch, kind)):
    check(150, mask, block_size=None)


@each_stand_in
def test_attention_with_sinks(kind, monkeypatch):
  # tokamax's XLA reference ignores the statistics that its kernels work from.
  monkeypatch.setattr(mosaic_gpu, 'attention_gradients', stand_ins.attention_gradients)
  with backend.use(stand_ins.install(monkeypatch, kind)):
    check_sinks(150, block_size=None)


@each_stand_in
def test_attention_on_split_rows_with_fewer_key_heads_than_shards(kind, monkeypatch):
  target = stand_ins.install(monkeypatch, kind)
  with set_mesh('auto', {'context': 2, 'tensor': 4}), backend.use(target):
    check(150, {'window': 100}, block_size=None)


@each_stand_in
def test_attention_whose_keys_go_round_the_ring(kind, monkeypatch):
  monkeypatch.setattr(mosaic_gpu, 'attention_gradients', stand_ins.attention_gradients)
  with set_mesh('auto', {'context': 4}), backend.use(stand_ins.install(monkeypatch, kind)):
    check(160, {}, block_size=None)


@each_stand_in
@pytest.mark.parametrize(
  ('dispatch', 'mesh'),
  [
    (Ring3DDispatch(buffer_factor=1), {'fsdp': 2, 'expert': 2}),
    (AllToAllDispatch(row_tile=32), {'expert': 2, 'tensor': 2}),
    (RingDispatch(), {'fsdp': 2}),
  ],
)
def test_every_dispatch_despite_unwritten_rows(kind, dispatch, mesh, monkeypatch):
  target = stand_ins.install(monkeypatch, kind)
  with jax.set_mesh(mesh_of(mesh)), backend.use(target), op_spec.record_specs() as uses:
    assert_matches_formula(PROBLEM, PROBLEM.step(dispatch))
  kernels = [use for use in uses if not isinstance(use, ExchangeSpec)]
  assert [use.implementation(target).is_tuned for use in kernels] == [True]
