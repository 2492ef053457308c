"""The recurrence's kernels for Hopper GPUs, against the token-by-token recurrence in float32."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from paxml_moe.kernels import verify
from paxml_moe.kernels.recurrence import choice, chunked
from paxml_moe.kernels.recurrence.problem import RecurrenceProblem
from paxml_moe.kernels.recurrence.tokens import FORGET
from tests.l2_error import relative_error

pytestmark = pytest.mark.kernels
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SMALL = {'length': 150, 'key_heads': 1, 'starts': ((0.1, 0.5),)}
KINDS = {
  'gated_delta_net': RecurrenceProblem('bfloat16', 2, 64, 64, True, False, **SMALL),
  'kimi': RecurrenceProblem('bfloat16', 1, 64, 64, True, True, **SMALL),
  'mamba': RecurrenceProblem('bfloat16', 2, 64, 64, False, False, **SMALL),
}


@pytest.fixture(autouse=True)
def needs_a_recent_interpreter(hopper):
  if hopper.interpret and jax.__version_info__ < (0, 12):
    pytest.skip("not run: Mosaic GPU's interpreter needs jax 0.12 for these kernels")


def results(target, problem, edit=lambda *inputs: inputs):
  """Those of the kernels, of XLA in bfloat16, and of the recurrence in float32."""
  from paxml_moe.kernels.recurrence import gpu

  scans = gpu.scan, functools.partial(chunked.scan, chunk_size=64)
  cases = [problem.case(functools.partial(scan, delta_rule=problem.delta_rule)) for scan in scans]
  inputs = edit(*cases[0].make_inputs(np.random.default_rng(0)))
  with jax.default_matmul_precision('highest'):
    expected = jax.jit(cases[0].formula)(*jax.tree.map(np.float32, inputs))
  return *(verify.jit(case, target)(*inputs) for case in cases), expected


def assert_matches(target, problem, *edit):
  """The inputs decide how far bfloat16's rounding is amplified, so XLA's error sets the scale."""
  *sides, expected = results(target, problem, *edit)
  ours, of_xla = (
    np.array(jax.tree.leaves(jax.tree.map(relative_error, x, expected))) for x in sides
  )
  np.testing.assert_array_less(ours, np.minimum(2 * of_xla, 0.02))


@pytest.mark.parametrize('kind', KINDS)
def test_packed_documents_with_no_race(watched, kind):
  assert_matches(watched, KINDS[kind])


@pytest.mark.slow
@pytest.mark.parametrize(
  ('kind', 'sizes'),
  [
    ('gated_delta_net', {'key_dims': 128, 'value_dims': 128, 'key_heads': 2}),
    ('gated_delta_net', {'key_dims': 24, 'value_dims': 200, 'starts': ((0.3,), ())}),
    ('kimi', {'key_dims': 128, 'value_dims': 128}),
    ('kimi', {'key_dims': 80, 'heads_per_key': 2}),
    ('mamba', {'key_dims': 128, 'heads_per_key': 3}),
  ],
  ids=str,
)
def test_other_widths_and_heads(hopper, kind, sizes):
  assert_matches(hopper, dataclasses.replace(KINDS[kind], length=100, **sizes))


@pytest.mark.slow
@pytest.mark.parametrize('kind', KINDS)
def test_a_memory_that_lasts_through_many_chunks(hopper, kind):
  def barely_forgetting(tokens, *others):
    slow_decay = np.full_like(tokens.log_decay, -3e-4)
    return tokens._replace(log_decay=slow_decay, beta=tokens.beta / 20), *others

  problem = dataclasses.replace(KINDS[kind], length=1024, heads_per_key=1, starts=((),))
  found, _, expected = results(hopper, problem, barely_forgetting)
  # A few roundings to bfloat16, of 0.4% at most. Nothing may grow with the length.
  assert max(jax.tree.leaves(jax.tree.map(relative_error, found, expected))) < 0.01


@pytest.mark.slow
def test_one_repeated_key_at_full_strength(hopper):
  """The worst case of the triangular system. Gradients are small differences, so are left out.

  The true inverse is exact in bfloat16 here. Otherwise its rounding, which is alike in every row,
  would add up to several percent with any algorithm, and hide this one's error.
  """

  def repeated(tokens, *others):
    key = np.broadcast_to(np.sign(tokens.key[:, :1]) / 8, tokens.key.shape).astype('bfloat16')
    gates = np.ones_like(tokens.beta), np.zeros_like(tokens.log_decay)
    return type(tokens)(key, key, tokens.value, *gates), *others

  problem = dataclasses.replace(KINDS['gated_delta_net'], heads_per_key=1)
  (found, *_), _, (expected, *_) = results(hopper, problem, repeated)
  assert max(map(relative_error, found, expected)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize('kind', KINDS)
def test_a_documents_results_and_gradients_ignore_the_others_exactly(hopper, kind):
  problem = dataclasses.replace(KINDS[kind], heads_per_key=1)

  def with_others_edited(tokens, state, grads):
    (first, second), token = np.flatnonzero(tokens.log_decay[0, :, 0, 0] == FORGET), np.arange(150)
    scale = np.where((first <= token) & (token < second), 1, -2)[:, None, None]
    value, d_reads = ((scale * x).astype(x.dtype) for x in (tokens.value, grads[0]))
    return tokens._replace(value=value), 3 * state, (d_reads, 3 * grads[1])

  def of_second_document(*edit):
    (reads, _), grads, _ = results(hopper, problem, *edit)[0]
    of_gates = grads.beta.mT, grads.log_decay.reshape(1, 150, -1)
    return [np.asarray(x[:, 15:75], np.float32) for x in (reads, *grads[:3], *of_gates)]

  np.testing.assert_equal(of_second_document(with_others_edited), of_second_document())


@pytest.mark.slow
@pytest.mark.parametrize('kind', KINDS)
def test_the_start_up_check_passes_them(hopper, monkeypatch, kind):
  monkeypatch.setattr(choice, '_TRIAL_LENGTH', 70)
  options = KINDS[kind].delta_rule, KINDS[kind].decays_by_channel
  spec = choice.RecurrenceSpec('bfloat16', 1, 1, 64, 64, *options, 64)
  assert spec.implementation(hopper).is_tuned
  assert verify.check(kind, spec.case(hopper), hopper).fault is None
