"""The expert kernels for Hopper GPUs, against float32 formulas.

The interpreter has its race detector on, and leaves NaN wherever a kernel has not written.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.dispatch_problem import DispatchProblem, mesh_of
from paxml_moe.kernels import backend, verify
from paxml_moe.kernels.activations import ACTIVATIONS, Glu, Ungated
from paxml_moe.kernels.expert_mlp import case
from paxml_moe.kernels.expert_mlp.case import ExpertOptions
from paxml_moe.kernels.expert_mlp.choice import FUSED, UNFUSED, ExpertsSpec
from paxml_moe.kernels.expert_mlp.routing import take
from paxml_moe.layers.moe.dispatch import AllToAllDispatch, RingDispatch
from paxml_moe.sharding.storage import InStack
from tests import tiny
from tests.expert_parallel.reference import formula, routings
from tests.gpu.programs import job_of, needs_devices
from tests.l2_error import dispatch_error, relative_error

pytestmark = pytest.mark.kernels
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
GPT_OSS = ExpertOptions(Glu('quick_gelu', limit=7.0, up_offset=1.0), has_biases=True)
NEMOTRON = {'LAYER_PATTERN': 'E', 'EXPERT_LATENT_DIMS': 64, 'MODEL_DIMS': 96}


@pytest.fixture
def target(hopper, monkeypatch, tmp_path):
  """The interpreter is slow, so it gets one small call of each case."""
  monkeypatch.setenv('PAXML_MOE_CACHE', str(tmp_path))
  if hopper.interpret:
    monkeypatch.setattr(case, 'MAX_TOKENS', 160)  # The first expert takes two tiles.
    monkeypatch.setattr(verify, '_SEEDS', (0,))
  return hopper


@pytest.fixture
def quick_gather(target, monkeypatch):
  """The interpreter spends most of its time on the gather's many blocks. Other tests run them."""
  from paxml_moe.kernels.expert_mlp.gpu import gather, mlp

  def gather_rows(x, plan):
    return take(jnp.concatenate([x, jnp.nan * x[:1]]), gather.source_of_row(plan))

  if target.interpret:
    monkeypatch.setattr(mlp, 'gather_rows', gather_rows)


def assert_matches_formula(target, use, path=FUSED):
  assert use.implementation(target).name == path
  result = verify.check('experts', use.case(target), target)
  assert result.fault is None and result.max_error < 0.01, result


def test_quickstarts_own_experts(target):
  job = job_of('Quickstart', TOPOLOGY='h100-1')
  (spec,) = (spec for spec in job.program(1).blueprint.op_specs if isinstance(spec, ExpertsSpec))
  assert spec.options.weight_input
  assert_matches_formula(target, spec)


@pytest.mark.parametrize(
  ('width', 'hidden', 'maths'),
  [
    (320, 192, ExpertOptions(Glu())),  # The last tile overhangs in every kernel.
    (64, 64, dataclasses.replace(GPT_OSS, lora_rank=8)),
    (64, 320, ExpertOptions(Ungated('relu2'))),  # Its tiles have 256 columns, so it takes two.
    slow(128, 64, ExpertOptions(Ungated('relu2'), has_biases=True, lora_rank=8)),
    slow(64, 128, ExpertOptions(Ungated('sigmoid'), weight_input=True)),
    slow(192, 320, GPT_OSS),
    slow(128, 64, ExpertOptions(Glu(limit=10.0), lora_rank=80)),
    slow(64, 128, dataclasses.replace(GPT_OSS, lora_rank=64)),
    # Its padding rows would have a hidden value, in spite of their weight of 0.
    slow(64, 64, ExpertOptions(Glu('sigmoid', up_offset=1.0), weight_input=True, lora_rank=4)),
    *(slow(64, 64, ExpertOptions(Glu(name))) for name in ACTIVATIONS),
  ],
  ids=str,
)
def test_the_fused_op(target, quick_gather, width, hidden, maths):
  assert_matches_formula(target, ExpertsSpec('bfloat16', width, hidden, options=maths))


@pytest.mark.slow
@pytest.mark.parametrize('maths', [GPT_OSS, ExpertOptions(Ungated())], ids=['gated', 'ungated'])
def test_no_buffer_is_overwritten_while_the_tensor_cores_read_it(
  target, watched, quick_gather, maths
):
  assert_matches_formula(watched, ExpertsSpec('bfloat16', 192, 128, options=maths))


def test_experts_with_maths_of_their_own_take_the_same_matmuls_unfused(target):
  assert_matches_formula(target, ExpertsSpec('bfloat16', 64, 128), UNFUSED)


def test_a_nan_in_a_token_reaches_only_its_own_experts(target, quick_gather):
  call = ExpertsSpec('bfloat16', 64, 64, options=ExpertOptions(Glu())).case(target)
  ids, grad, x, *others = call.make_inputs(np.random.default_rng(0))
  ids[[0, -1]], x[[0, -1]], grad[[0, -1]] = 3, np.nan, np.nan
  y, (d_x, _, d_params) = verify.jit(call, target)(ids, grad, x, *others)
  assert np.isfinite(np.float32([y, d_x])[:, 1:-1]).all()
  for gradient in jax.tree.leaves(d_params):
    assert np.isfinite(np.float32(gradient)).all((1, 2)).tolist() == [True, True, True, False]


@pytest.mark.slow
def test_a_wrong_slope_in_experts_without_a_gate_fails_the_first_run_check(
  target, quick_gather, monkeypatch
):
  from paxml_moe.kernels.expert_mlp.gpu import activations

  def halved(activation, up, right=activations.value_and_pullback):
    value, pullback = right(activation, up)
    return value, lambda grad: pullback(grad / 2)

  monkeypatch.setattr(activations, 'value_and_pullback', halved)
  # JAX keeps a kernel's trace by its shapes, so no other test may have this width.
  sizes = NEMOTRON | {'NUM_LAYERS': 1, 'EXPERT_DIMS': 256, 'FPROP_DTYPE': 'bfloat16'}
  job = job_of(
    'Nemotron3Super120B', mini=True, ICI_MESH_SHAPE={}, **sizes, PLAIN_KERNELS='attention'
  )
  with backend.use(target):
    program = job.program(jax.devices()[:1])
  program.verify_kernels()
  assert program.backend.failed == {FUSED}
  assert UNFUSED in [impl.name for impl in program.implementations]


def test_a_sign_flip_in_one_experts_gradient_fails_the_first_run_check(
  target, quick_gather, monkeypatch
):
  from paxml_moe.kernels.expert_mlp.gpu import matmuls

  wgrad = matmuls.grouped_wgrad
  monkeypatch.setattr(matmuls, 'grouped_wgrad', lambda *all: wgrad(*all).at[2].multiply(-1))
  sizes = {'MODEL_DIMS': 64, 'EXPERT_DIMS': 64, 'FPROP_DTYPE': 'bfloat16'}
  # tokamax's kernel, which would be tried third, cannot be interpreted.
  with backend.use(dataclasses.replace(target, failed=frozenset({"tokamax's grouped matmul"}))):
    program = tiny.program_of(**sizes, PLAIN_KERNELS='attention')
  program.verify_kernels()
  assert program.backend.failed >= {FUSED, UNFUSED} and len(program.kernel_failures) == 2
  assert all('differs from the float32 formula' in line for line in program.kernel_failures)
  assert not any(impl.is_tuned for impl in program.implementations)


@pytest.mark.parametrize(
  ('dispatch', 'mesh', 'names'),
  [
    (RingDispatch(), {'expert': 2}, ['empty experts and slots']),
    slow(RingDispatch(), {}, ['all padding', 'all to one expert, repeated']),
    slow(RingDispatch(buffer_factor=1), {'fsdp': 2, 'expert': 2}, ['all to one expert, repeated']),
    slow(AllToAllDispatch(chunk_experts=2), {'expert': 2, 'tensor': 2}, ['uneven']),
  ],
  ids=lambda value: type(value).__name__ if hasattr(value, 'apply') else str(value),
)
def test_a_dispatch_on_a_mesh(target, quick_gather, dispatch, mesh, names):
  needs_devices(mesh)
  problem = DispatchProblem(
    batch=4, length=6, width=64, hidden=128, experts=8, top_k=2, dtype='bfloat16'
  )
  inputs, drawn, y_grad = problem.make_inputs()
  for ids in map(routings(drawn).get, names):
    expected = formula(problem, jax.tree.map(np.float32, inputs), ids, np.float32(y_grad))
    with jax.set_mesh(mesh_of(mesh)), backend.use(target):
      assert (
        dispatch_error(problem.step(dispatch, jax.checkpoint)(inputs, ids, y_grad), expected) < 0.01
      )


def gradients_by_kernels(target, name, mesh, settings):
  """The experts' gradients from the tuned kernels and from the XLA fallback, on the same inputs."""
  needs_devices(mesh)
  sizes = {'NUM_LAYERS': 1, 'EXPERT_DIMS': 128, 'GLOBAL_BATCH_SIZE': 2, 'FPROP_DTYPE': 'bfloat16'}
  gradients, random = [], np.random.default_rng(0)
  for plain in (['attention'], ['attention', 'experts']):
    job = job_of(name, mini=True, ICI_MESH_SHAPE=mesh, PLAIN_KERNELS=plain, **sizes | settings)
    with backend.use(target):
      program = job.program(jax.devices()[: job.task.mesh.fixed_size])
    assert (FUSED in [impl.name for impl in program.implementations]) == ('experts' not in plain)
    if not gradients:
      batch = next(job.train_input.open(program.limits))
      weights = {  # Biases and B start at zero, which would hide them.
        path: value if value.any() else random.normal(0, 0.1, value.shape).astype(value.dtype)
        for path, value in jax.device_get(program.initial_weights()).items()
      }
    gradients.append(tiny.one_step(program, batch, weights)[1])
  return {path: [side[path] for side in gradients] for path in gradients[1] if '.ffn.' in path}


@pytest.mark.slow
@pytest.mark.parametrize(
  ('name', 'mesh', 'settings'),
  [
    ('GptOss120B', {'fsdp': 2, 'tensor': 2}, {'CHECKPOINT_POLICY': ['*']}),
    ('GptOss120B', {'fsdp': 2, 'tensor': 2}, {'LORA_RANK': 4, 'CHECKPOINT_POLICY': ['*']}),
    ('GptOss120B', {}, {'LORA_RANK': 4, 'FROZEN_DTYPE': 'nf4'}),
    ('Nemotron3Super120B', {'fsdp': 2, 'tensor': 2}, NEMOTRON),
    ('Nemotron3Super120B', {}, NEMOTRON | {'LORA_RANK': 4, 'FROZEN_DTYPE': 'nf4'}),
    ('Mixtral8x7B', {'expert': 2}, {'MOE_TOKEN_DTYPE': 'float8_e4m3fn'}),
  ],
  ids=str,
)
def test_a_models_gradients_are_those_of_the_xla_fallback(
  target, quick_gather, name, mesh, settings
):
  """In its one layer, both have the same routes."""
  gradients = gradients_by_kernels(target, name, mesh, settings)
  assert len(gradients) >= 4
  for path, sides in gradients.items():
    assert relative_error(*sides) < 0.03, path


@pytest.mark.slow
@pytest.mark.parametrize(
  'targets', [['gate_proj'], ['up_proj', 'down_proj'], ['down_proj']], ids=str
)
def test_adapters_on_some_projections_have_the_fallbacks_gradients(target, quick_gather, targets):
  settings = {'LORA_RANK': 4, 'LORA_TARGETS': targets}
  gradients = gradients_by_kernels(target, 'Qwen3Moe30B', {}, settings)
  assert len(gradients) == 2 * len(targets)
  for path, sides in gradients.items():
    assert relative_error(*sides) < 0.03, path


# JAX keeps a kernel's trace by its shapes, so they differ, or the spy would see only the first.
@pytest.mark.parametrize(('policy', 'hidden'), [('save_nothing', 64), slow('save_everything', 128)])
def test_frozen_experts_are_read_from_their_own_layer_of_the_stack(
  target, quick_gather, monkeypatch, policy, hidden
):
  """Each token takes both experts, so no route can flip between the two sides."""
  from paxml_moe.kernels.expert_mlp.gpu import matmuls

  located, in_place = matmuls._located, []

  def spy(term, plan):
    in_place.append(isinstance(term[1], InStack))
    return located(term, plan)

  monkeypatch.setattr(matmuls, '_located', spy)
  sizes = {'NUM_LAYERS': 2, 'NUM_EXPERTS': 2, 'EXPERT_DIMS': hidden, 'MAX_SEQ_LEN': 16}
  settings = sizes | {'LORA_RANK': 4, 'CHECKPOINT_POLICY': policy}
  gradients = gradients_by_kernels(target, 'Mixtral8x7B', {}, settings)
  assert any(in_place) and len(gradients) == 5
  for path, sides in gradients.items():
    assert relative_error(*sides) < 0.03, path
