"""mHC's kernels for Hopper GPUs, against float32 formulas and against the XLA fallback."""

import dataclasses

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.kernels import backend, verify
from paxml_moe.kernels.mhc import choice
from paxml_moe.kernels.mhc.choice import ConnectionSpec, SinkhornSpec
from paxml_moe.kernels.mhc.gates import Gates
from paxml_moe.layers import hyper_connections as mhc
from tests import tiny
from tests.l2_error import relative_error
from tests.layers import harness
from tests.layers.mhc_model import Model

pytestmark = pytest.mark.kernels


def slow(*values):
  return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def one_block(monkeypatch):
  monkeypatch.setattr(choice, '_TRIAL_TOKENS', (2, 50))


def assert_matches_formula(spec, target, tolerance):
  assert spec.implementation(target).is_tuned
  case = spec.case(target)
  inputs = case.make_inputs(np.random.default_rng(0))
  with jax.default_matmul_precision('highest'):
    expected = jax.jit(case.formula)(*map(np.float32, inputs))
  found = verify.jit(case, target)(*inputs)
  errors = jax.tree.leaves(jax.tree.map(relative_error, found, expected))
  print(errors)
  assert np.max(errors) < tolerance


@pytest.mark.parametrize(
  ('rate', 'iterations', 'epsilon'),
  [(4, 20, 1e-6), (3, 2, 0.1), (2, 1, 0.0), slow(4, 56, 1e-6), slow(8, 28, 1e-6)],
)
def test_sinkhorn_and_its_gradient(hopper, rate, iterations, epsilon):
  assert_matches_formula(SinkhornSpec(rate, iterations, epsilon), hopper, 3e-6)


@pytest.mark.parametrize(
  ('rate', 'width', 'logits'), [(2, 192, 8), slow(4, 256, 24), slow(3, 64, 40), slow(1, 128, 3)]
)
def test_a_connection_and_its_gradients(watched_if_interpreted, one_block, rate, width, logits):
  """The epsilons are large enough to matter. Three tiles or more make a buffer be reused."""
  spec = ConnectionSpec('bfloat16', Gates(rate, width, 0.5, 0.1), logits)
  assert_matches_formula(spec, watched_if_interpreted, 0.01)


@pytest.fixture
def watched_if_interpreted(hopper, request):
  return request.getfixturevalue('watched') if hopper.interpret else hopper


@pytest.mark.parametrize(
  ('mixing', 'mode', 'mesh'),
  [
    ('sinkhorn', 'explicit', {'fsdp': 2}),
    slow('lite', 'auto', {'data': 2, 'tensor': 2}),
    slow('sinkhorn', 'explicit', {'context': 2, 'tensor': 2}),
  ],
  ids=str,
)
def test_a_rematerialized_stack_on_a_mesh_agrees_with_the_fallback(hopper, mixing, mode, mesh):
  if np.prod(list(mesh.values())) > jax.device_count():
    pytest.skip('not run: this host has too few GPUs')
  model = Model(fdl.Config(mhc.MIXINGS[mixing]), rate=2, dims=64)
  x = np.random.default_rng(0).normal(size=(2, 32, 64)).astype(jnp.bfloat16)
  ctx = harness.context(np.ones((2, 32)))
  with backend.use(dataclasses.replace(hopper, plain=frozenset({'mhc'}))):
    params = jax.tree.map(lambda w: w / 4, harness.random_weights(model, x, ctx))
    expected = harness.with_gradients(model.run)(params, np.float32(x), ctx)
  with backend.use(hopper):
    found = harness.on_mesh(mode, mesh, model.run, params, x, ctx)
  print(jax.tree.map(relative_error, found, expected))
  harness.assert_close(found, expected, tolerance=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('kernel', 'failed'),
  [('gate_gradients', choice.STREAM_KERNELS), ('sinkhorn_gradient', choice.SINKHORN_KERNELS)],
)
def test_a_wrong_gradient_fails_the_start_up_check(
  hopper, one_block, monkeypatch, tmp_path, kernel, failed
):
  from paxml_moe.kernels.mhc import token_kernels

  right = getattr(token_kernels, kernel)

  def wrong(*arguments):
    """Drops the norm's term of the streams' gradient, or the gradient of one of the logits."""
    found = right(*arguments)
    return (found[0], 0 * found[1], found[2]) if isinstance(found, tuple) else found.at[0].set(0)

  monkeypatch.setenv('PAXML_MOE_CACHE', str(tmp_path))
  monkeypatch.setattr(token_kernels, kernel, wrong)
  sizes = {'MODEL_DIMS': 64, 'FPROP_DTYPE': 'bfloat16', 'MHC_EXPANSION_RATE': 2}
  with backend.use(hopper):
    program = tiny.program_of(**sizes, PLAIN_KERNELS=['attention', 'experts'])
  program.verify_kernels()
  assert program.backend.failed == {failed}
  assert sum(impl.is_tuned for impl in program.implementations) == 1
