"""What XLA's real GPU compiler makes of our steps, and the reading of its HLO."""

import functools
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from benchmarks.dispatch_problem import mesh_of
from paxml_moe import experiment_registry
from paxml_moe.compilation import hlo, hlo_flops
from paxml_moe.compilation.step import StepWork, compile_decoding_step, compile_step
from paxml_moe.hardware import topologies
from paxml_moe.hardware.chips import GIB
from paxml_moe.kernels import mosaic_gpu, verify
from paxml_moe.kernels.attention.choice import OUR_BACKWARD
from tests.compilers import needs_gpu_compiler, needs_tokamax
from tests.gpu.expectations import assert_suits_a_gpu
from tests.gpu.programs import FULL_REMAT, PLAIN, all_reduced_bytes, compiled, program_of

pytestmark = needs_gpu_compiler
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SLURM_EXAMPLE = {'TOPOLOGY': 'h100-32', 'ICI_MESH_SHAPE': {'fsdp': -1}, 'GLOBAL_BATCH_SIZE': 64}


def assert_checks_compile(program):
  whole = NamedSharding(mesh_of({}, program.task.mesh.target.devices(), AxisType.Auto), jax.P())
  with program.tracing():
    cases = [spec.case(program.backend) for spec in program.blueprint.op_specs]
  assert len(cases) >= 2
  for case in cases:
    inputs = case.make_inputs(np.random.default_rng(0))
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), inputs)
    op = verify.jit(case, program.backend, program.xla_flags)
    with mosaic_gpu.building_for(program.backend.device_kind):
      assert 'mosaic_gpu' in op.lower(*inputs).compile().as_text()


@needs_tokamax
def test_quickstart_compiles_for_one_h100_on_the_tuned_path_in_bfloat16():
  program = program_of('Quickstart', TOPOLOGY='h100-1')
  assert program.task.model.fprop_dtype == 'bfloat16'
  assert all(impl.is_tuned for impl in program.implementations)
  step = compile_step(program)
  assert step.fits and 'flash_attention_sm90' in step.hlo and 'grouped_glu_gradient' in step.hlo
  assert 'attention_dq' in step.hlo and 'attention_dkv' in step.hlo
  assert 'ragged_contracting_dim_dot' not in step.hlo  # It gives wrong gradients on an H100.
  assert_suits_a_gpu(step.hlo)


@pytest.mark.parametrize(
  'name', ['Qwen3Next80B', slow('DeepSeekV32Sparse'), slow('Gemma4Moe26B'), slow('DeepSeekV4Flash')]
)
def test_the_plain_path_has_fixed_loops_and_keeps_to_bfloat16(name):
  sizes = {'MAX_SEQ_LEN': 2048, 'GLOBAL_BATCH_SIZE': 4}
  mesh = {'TOPOLOGY': 'a100-8', 'ICI_MESH_SHAPE': {'expert': 4, 'context': 2}}
  settings = PLAIN | sizes | mesh | {'MOE_DISPATCH': 'all_to_all'}
  assert_suits_a_gpu(compile_step(program_of(name, mini=True, **settings)).hlo)


def test_float32_is_not_tf32():
  program = program_of('Mistral7B', mini=True, TOPOLOGY='h100-2', FPROP_DTYPE='float32')
  assert 'not float32' in program.implementations[0].unsupported_reason
  steps = (
    part for step, _, _ in hlo.schedule(compile_step(program).hlo) for part in step.with_contents()
  )
  matmuls = list(filter(hlo_flops.is_gpu_matmul, steps))
  assert len(matmuls) > 10 and all('highest' in one.attributes.lower() for one in matmuls)


@needs_tokamax
def test_latent_attention_on_split_rows_and_the_kernels_checks_compile():
  mesh = {'TOPOLOGY': 'h100-2', 'ICI_MESH_SHAPE': {'context': 2}}
  program = program_of('DeepSeekV2Lite', **mesh, NUM_LAYERS=2)
  assert_checks_compile(program)


@pytest.mark.slow
@needs_tokamax
def test_all_else_that_quickstart_runs_on_an_h100_compiles():
  """Its first-run checks, its evaluation and its closing sample."""
  program = program_of('Quickstart', TOPOLOGY='h100-1')
  assert_checks_compile(program)
  weights = program.abstract_state.weights
  with mosaic_gpu.building_for(program.backend.device_kind):
    evaluation = program.eval_step.lower(weights, program.abstract_batch())
    assert 'grouped_glu' in evaluation.compile().as_text()
  assert compile_decoding_step(program, [0]).fits


@pytest.mark.slow
@needs_tokamax
@pytest.mark.parametrize('head_dims', [32, 256])
@pytest.mark.parametrize('gpu', ['a100', 'h200', 'b200'])
def test_every_generation_compiles_the_tuned_path(gpu, head_dims, tmp_path):
  """Each in its own process: after one generation of GPUs, Mosaic fails for a later one."""
  knobs = [f'TOPOLOGY={gpu}-1', f'DIMS_PER_HEAD={head_dims}', 'NUM_LAYERS=1', 'FFN_PATTERN=[moe]']
  command = [sys.executable, '-m', 'paxml_moe', '--exp=Quickstart', f'--job_log_dir={tmp_path}']
  command += ['--mode=compile', *(f'--fdl.{knob}' for knob in knobs)]
  log = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
  assert "attention: tokamax's" in log
  assert ('experts: fused' if gpu == 'h200' else "experts: tokamax's") in log
  assert_suits_a_gpu((tmp_path / 'train_step.hlo.txt').read_text())


@pytest.mark.parametrize('gpu', ['l40s', 'rtx4090'])
def test_an_ada_gpu_compiles_the_xla_fallback(gpu):
  program = program_of('Quickstart', TOPOLOGY=f'{gpu}-1', NUM_LAYERS=1, FFN_PATTERN=['moe'])
  step = compile_step(program)
  assert step.fits and 'mosaic' not in step.hlo


def test_collectives_know_the_nodes_that_they_span_and_flops_follow_the_formula():
  mesh = {'TOPOLOGY': 'h100-16', 'ICI_MESH_SHAPE': {'data': 2, 'tensor': 8}}
  settings = PLAIN | mesh | {'GLOBAL_BATCH_SIZE': 2, 'CHECKPOINT_POLICY': 'save_everything'}
  # A device's piece of the MLP or the vocabulary must be aligned, or padding is multiplied too.
  sizes = {'NUM_KV_HEADS': 8, 'DIMS_PER_HEAD': 32, 'HIDDEN_DIMS': 128, 'VOCAB_SIZE': 1024}
  program = program_of('Qwen3Dense8B', mini=True, **settings, **sizes)
  work = StepWork.of(compile_step(program).hlo, program)
  spans = {(one.group_size, one.nodes) for one in work.collectives}
  assert {(2, 2), (8, 1)} <= spans <= {(2, 2), (8, 1), (16, 2)}
  assert 0 < work.bytes_between_nodes < work.bytes_sent
  # One tile multiplies the pairs that the causal mask hides too.
  hidden = 3 * 2 * 2 * 8 * 2 * 2 * 32 * (32 * 31 // 2)
  # Each device sums the embedding's gradient over its 32 tokens by a matmul, which no model counts.
  embedding = 2 * 32 * 32 * program.blueprint.width
  assert work.flops == ((program.flops_per_step + hidden) / 16 + embedding, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('settings', 'most_gib', 'most_flops'),
  [pytest.param({}, 28, 1.25, marks=needs_tokamax), (PLAIN, 32, 1.3)],
)
def test_two_layers_of_qwen3_30b_have_no_term_in_tokens_times_experts(
  settings, most_gib, most_flops
):
  alone = {'TOPOLOGY': 'h100-1', 'ICI_MESH_SHAPE': {}, 'PERCORE_BATCH_SIZE': 2, 'NUM_LAYERS': 2}
  program = program_of('Qwen3Moe30B', **alone, **settings, **FULL_REMAT)
  step, _ = compiled(program)
  assert step.peak_bytes <= most_gib * GIB
  # Remat adds a third to the layers, which are two fifths of the FLOPs. It spares the head.
  assert 1.1 < hlo_flops.count(step.hlo).executed / program.flops_per_step <= most_flops
  assert_suits_a_gpu(step.hlo)


@pytest.mark.slow
@needs_tokamax
@pytest.mark.parametrize(
  ('name', 'settings'),
  [
    *((entry.experiment.__name__, {}) for entry in experiment_registry.select(tags=['gpu'])),
    ('Qwen3Moe30BH100', FULL_REMAT),
    (
      'Mixtral8x7B',
      FULL_REMAT | {'TOPOLOGY': 'h100-32', 'ICI_MESH_SHAPE': {'fsdp': 4, 'expert': 8}},
    ),
    ('Qwen35Dense', FULL_REMAT | {'TOPOLOGY': 'h100-8'}),
    ('DeepSeekV2Lite', FULL_REMAT | SLURM_EXAMPLE),
    ('Llama4Explicit128E', FULL_REMAT | {'TOPOLOGY': 'h200-512'}),
  ],
)
def test_whole_models_compile_on_the_tuned_path_and_fit(name, settings):
  program = program_of(name, **settings)
  assert all(impl.is_tuned for impl in program.implementations)
  step, work = compiled(program)
  assert step.fits
  # Every axis here shards the weights, so only vectors' gradients may be all-reduced.
  assert all_reduced_bytes(work) < 0.01 * GIB
  assert_suits_a_gpu(step.hlo)


@needs_tokamax
def test_sinks_and_biases_keep_the_tuned_kernels():
  settings = {'TOPOLOGY': 'h100-1', 'ICI_MESH_SHAPE': {}, 'EXPERT_DIMS': 64, 'DIMS_PER_HEAD': 64}
  program = program_of('GptOss120B', mini=True, ATTENTION_PATTERN=['sliding'], **settings)
  names = [impl.name for impl in program.implementations if impl.is_tuned]
  assert names == [OUR_BACKWARD, 'fused Hopper kernels']
  text = compile_step(program).hlo
  assert 'flash_attention_sm90' in text and 'grouped_glu_gradient' in text


@pytest.mark.slow
@needs_tokamax
def test_lora_with_dpo_keeps_the_tuned_kernels_for_the_base():
  program = program_of('Olmoe7B', LORA_RANK=16, OBJECTIVE='dpo')
  step, _ = compiled(program)
  assert step.fits and 'flash_attention_sm90' in step.hlo and 'grouped_glu_gradient' in step.hlo
  assert program.state_bytes_per_device < 3 * program.blueprint.parameters / 8


@pytest.mark.slow
@needs_tokamax
def test_gpt_oss_on_as_many_h200s_needs_less_than_its_tpu_has():
  step, _ = compiled(program_of('GptOss120B', TOPOLOGY='h200-128', **FULL_REMAT))
  assert step.peak_bytes < 94.74 * GIB


@pytest.mark.parametrize('name', ['a100-1', 'h100-64', 'h200-4', 'b200-24', 'l40s-8', 'rtx4090-1'])
def test_the_compiler_takes_each_gpu_and_its_default_flags(name):
  topology = topologies.find(name)
  devices = topology.devices()
  assert len(devices) == int(name.partition('-')[2])
  assert devices[0].device_kind in topology.chip.device_kinds
  assert float(devices[0].compute_capability) == topology.chip.capability
  whole = NamedSharding(jax.sharding.Mesh(devices, 'all'), jax.P())
  flags = dict(topology.chip.xla_flags)
  assert jax.jit(lambda: 0, out_shardings=whole, compiler_options=flags).lower().compile().as_text()
