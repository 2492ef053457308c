"""Chunks bound an expert layer's memory, and the ways to gather experts agree."""

import dataclasses

import jax
import pytest

from benchmarks.dispatch_problem import DispatchProblem, mesh_of
from paxml_moe.expert_parallel import weights
from paxml_moe.layers.moe.dispatch import AllToAllDispatch, RingDispatch
from tests.expert_parallel.reference import LLAMA4, PROBLEM, assert_matches_formula


@pytest.mark.parametrize(
  ('dispatch', 'problem'),
  [
    (RingDispatch(chunk_tokens=5, buffer_factor=1), LLAMA4),
    (AllToAllDispatch(chunk_experts=2), PROBLEM),
  ],
)
def test_chunks_match_the_formula(dispatch, problem):
  with jax.set_mesh(mesh_of({'fsdp': 2, 'expert': 2})):
    assert_matches_formula(problem, problem.step(dispatch, jax.checkpoint))


def test_experts_that_are_regrouped_before_their_gather_match_the_formula(monkeypatch):
  monkeypatch.setattr(weights, 'FEWEST_TO_REGROUP', 4)
  with jax.set_mesh(mesh_of({'fsdp': 2, 'context': 2, 'expert': 2})):
    step = PROBLEM.step(RingDispatch())
    assert 'all_to_all' in step.lower(*PROBLEM.make_inputs()).as_text()
    assert_matches_formula(PROBLEM, step)


def test_in_chunks_the_experts_buffers_do_not_grow_with_the_rows():
  few = DispatchProblem(batch=2, length=256, width=16, hidden=512, experts=4, top_k=2)

  def working_bytes(problem, dispatch):
    def forward(inputs, ids):
      return problem.forward(dispatch, inputs, ids)[0]

    compiled = jax.jit(forward).lower(*problem.make_inputs()[:2]).compile()
    return compiled.memory_analysis().temp_size_in_bytes

  many = dataclasses.replace(few, batch=16)
  growth = {
    size: working_bytes(many, layer) - working_bytes(few, layer)
    for size in (None, 256)
    for layer in [RingDispatch(chunk_tokens=size)]
  }
  one_buffer = 4 * 14 * few.length * few.top_k * few.hidden
  assert growth[None] > one_buffer > 10 * growth[256]
