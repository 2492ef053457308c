"""mHC's kernels for Hopper GPUs, against float32 formulas and against the XLA fallback."""

import dataclasses

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.inference.sampling import Sampler
from paxml_moe.inference.scoring import Scorer, stack_examples
from paxml_moe.kernels import backend, verify
from paxml_moe.kernels.mhc import choice
from paxml_moe.kernels.mhc.choice import ConnectionSpec, SinkhornSpec
from paxml_moe.kernels.mhc.gates import Gates
from paxml_moe.layers import hyper_connections as mhc
from tests import tiny
from tests.gpu.programs import job_of, needs_devices
from tests.l2_error import relative_error
from tests.layers import harness
from tests.layers.mhc_model import Model

pytestmark = pytest.mark.kernels
OTHER_KERNELS = [name for name in backend.SWITCHES if name != 'mhc']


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
  assert np.max(errors) < tolerance


@pytest.mark.parametrize(
  ('rate', 'iterations', 'epsilon'),
  [(3, 2, 0.1), (2, 1, 0.0), slow(4, 20, 1e-6), slow(4, 56, 1e-6), slow(8, 28, 1e-6)],
)
def test_sinkhorn_and_its_gradient(hopper, rate, iterations, epsilon):
  assert_matches_formula(SinkhornSpec(rate, iterations, epsilon), hopper, 3e-6)


@pytest.mark.slow
def test_sinkhorns_gradient_survives_entries_at_the_floor_of_epsilon(hopper):
  """Its backward pass restores each matrix from the next, which saturated logits could spoil."""
  case = SinkhornSpec(4, 20, 1e-6).case(hopper)
  grad, logits = case.make_inputs(np.random.default_rng(0))
  found, expected = (
    f(grad, 20 * logits) for f in (verify.jit(case, hopper), jax.jit(case.formula))
  )
  harness.assert_close(found, expected, tolerance=1e-5)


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
    slow('sinkhorn', 'explicit', {'fsdp': 2}),
    slow('lite', 'auto', {'data': 2, 'tensor': 2}),
    slow('sinkhorn', 'explicit', {'context': 2, 'tensor': 2}),
  ],
  ids=str,
)
def test_a_rematerialized_stack_on_a_mesh_agrees_with_the_fallback(hopper, mixing, mode, mesh):
  needs_devices(mesh)
  model = Model(fdl.Config(mhc.MIXINGS[mixing]), rate=2, dims=64)
  x = np.random.default_rng(0).normal(size=(2, 32, 64)).astype(jnp.bfloat16)
  ctx = harness.context(np.ones((2, 32)))
  with backend.use(dataclasses.replace(hopper, plain=frozenset({'mhc'}))):
    params = jax.tree.map(lambda w: w / 4, harness.random_weights(model, x, ctx))
    expected = harness.with_gradients(model.run)(params, np.float32(x), ctx)
  with backend.use(hopper):
    found = harness.on_mesh(mode, mesh, model.run, params, x, ctx)
  harness.assert_close(found, expected, tolerance=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('name', 'mesh', 'settings'),
  [
    ('DeepSeekV4Flash', {}, {'NUM_LAYERS': 1, 'CHECKPOINT_POLICY': 'save_everything'}),
    ('Mistral7B', {'pipeline': 2}, {'NUM_LAYERS': 2, 'CHECKPOINT_POLICY': 'save_nothing'}),
    # The first connection's streams and weights then need no gradient.
    ('Mistral7B', {}, {'NUM_LAYERS': 1, 'LORA_RANK': 4, 'CHECKPOINT_POLICY': ['*']}),
  ],
  ids=str,
)
def test_a_models_gradients_are_as_accurate_as_the_fallbacks(hopper, name, mesh, settings):
  """No router chooses an expert in these models, so rounding cannot change a token's route."""
  needs_devices(mesh)
  sizes = {
    'MODEL_DIMS': 64,
    'GLOBAL_BATCH_SIZE': 2,
    'MHC_EXPANSION_RATE': 2,
    'ICI_MESH_SHAPE': mesh,
  }
  gradients, random = [], np.random.default_rng(0)
  for dtype, plain in [('float32', ['mhc']), ('bfloat16', ['mhc']), ('bfloat16', [])]:
    knobs = {'FPROP_DTYPE': dtype, 'PLAIN_KERNELS': OTHER_KERNELS + plain}
    job = job_of(name, mini=True, **sizes | settings | knobs)
    with backend.use(hopper):
      program = job.program(jax.devices()[: job.task.mesh.fixed_size])
    assert sum(impl.is_tuned for impl in program.implementations) == (0 if plain else 2)
    if not gradients:
      batch = next(job.train_input.open(program.limits))
      weights = jax.device_get(program.initial_weights())
      for path, value in weights.items():  # At their first values, the streams would stay equal.
        if path.endswith(('residual.scale', 'residual.bias')) or not value.any():
          weights[path] = random.normal(0, 0.3, value.shape).astype(value.dtype)
    shapes = program.partitioning.shapes.weights
    cast = {path: value.astype(shapes[path].dtype) for path, value in weights.items()}
    gradients.append(tiny.one_step(program, batch, cast)[1])
  exact, by_xla, by_kernels = gradients
  for path, expected in exact.items():
    errors = [relative_error(side[path], expected) for side in (by_kernels, by_xla)]
    assert errors[0] <= max(2 * errors[1], 0.03), path


@pytest.mark.slow
def test_decoding_gives_the_scores_of_the_float32_fallback(hopper, monkeypatch, tmp_path, caplog):
  """The prompts go through all the forward kernels, and the new tokens only through Sinkhorn's."""
  monkeypatch.setenv('PAXML_MOE_CACHE', str(tmp_path))
  sizes = {'MODEL_DIMS': 64, 'MHC_EXPANSION_RATE': 2, 'FFN_PATTERN': ['dense'], 'NUM_LAYERS': 1}
  with backend.use(hopper):
    exact = tiny.program_of(**sizes, PLAIN_KERNELS=list(backend.SWITCHES))
    program = tiny.program_of(
      **sizes, FPROP_DTYPE='bfloat16', PLAIN_KERNELS=OTHER_KERNELS, MAX_DECODE_STEPS=3
    )
  random = np.random.default_rng(0)
  weights = {
    path: random.normal(0, 0.5, value.shape).astype(value.dtype) if 'residual' in path else value
    for path, value in jax.device_get(exact.initial_weights()).items()
  }
  with caplog.at_level('INFO', 'paxml_moe'):
    rollouts = Sampler(program, shape=(2, 8))(weights, list(random.integers(61, size=(2, 6))))
  assert 'mhc: XLA fallback for the streams' in caplog.text
  assert f'mhc: {choice.SINKHORN_KERNELS}' in caplog.text
  rows = stack_examples(rollouts)
  scores = Scorer(exact)(weights, rows['input_ids'], rows['segment_ids'])
  for rollout, logprobs in zip(rollouts, scores.logprobs, strict=True):
    np.testing.assert_allclose(
      rollout.logprobs[1:], logprobs[: len(rollout.input_ids) - 1], atol=0.05
    )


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
    program = tiny.program_of(**sizes, PLAIN_KERNELS=OTHER_KERNELS)
  program.verify_kernels()
  assert program.backend.failed == {failed}
  assert sum(impl.is_tuned for impl in program.implementations) == 1
