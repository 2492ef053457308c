"""Remat by name, offload, chunks and 8 bits, and the planner's view of them, as compiled."""

import pytest

from paxml_moe.compilation import hlo, hlo_flops
from paxml_moe.compilation.step import compile_step
from paxml_moe.hardware.chips import GIB
from paxml_moe.planning import advice
from tests.compilers import needs_gpu_compiler, needs_tokamax
from tests.gpu.programs import FULL_REMAT, PLAIN, compiled, job_of, program_of, recomputed_share

pytestmark = needs_gpu_compiler
PROJECTIONS = ('query', 'key', 'value', 'output')


def operands_of(text, *layers):
  """The dtypes that the matmuls of these layers multiply."""
  steps = (part for step, _, _ in hlo.schedule(text) for part in step.with_contents())
  matmuls = filter(hlo_flops.is_gpu_matmul, steps)
  chosen = (one for one in matmuls if set(layers) & set(one.scope.split('/')))
  # The router's input gradient is fused with this sum, and takes its name.
  chosen = (one for one in chosen if not one.scope.endswith('/dispatch/add_any'))
  return {operand.arrays[0].dtype for one in chosen for operand in one.operands[:2]}


def on(topology, rows, **mesh):
  return {'TOPOLOGY': topology, 'PERCORE_BATCH_SIZE': rows, 'ICI_MESH_SHAPE': mesh}


@pytest.mark.parametrize(('dtype', 'in_hlo'), [('float8_e4m3fn', 'f8e4m3fn'), ('int8', 's8')])
def test_the_compiler_leaves_projections_and_plain_experts_in_8_bits(dtype, in_hlo):
  sizes = {'NUM_LAYERS': 1, 'FFN_PATTERN': ['moe'], 'TOPOLOGY': 'h100-1'}
  text = compile_step(program_of('Quickstart', **sizes, **PLAIN, MATMUL_DTYPE=dtype)).hlo
  assert operands_of(text, *PROJECTIONS) == operands_of(text, 'dispatch') == {in_hlo}
  assert operands_of(text, 'router') == {'bf16'}


@pytest.mark.parametrize('policy', ['save_nothing', pytest.param(['*'], marks=pytest.mark.slow)])
def test_the_xla_fallbacks_attention_needs_no_quadratic_memory(policy):
  length, sizes = 2**15, {'MODEL_DIMS': 64, 'VOCAB_SIZE': 256, 'NUM_LAYERS': 2}
  sizes |= {'NUM_HEADS': 2, 'NUM_KV_HEADS': 2, 'DIMS_PER_HEAD': 32, 'MAX_SEQ_LEN': length}
  program = program_of(
    'Mixtral8x7B', **sizes, **on('rtx4090-1', 1), EXPERT_DIMS=64, CHECKPOINT_POLICY=policy
  )
  assert compile_step(program).peak_bytes < length**2 / 2  # The causal half of one mask.


@needs_tokamax
def test_offloading_the_inputs_frees_as_much_of_the_device_as_it_takes_of_the_host():
  sizes = {'MODEL_DIMS': 512, 'HIDDEN_DIMS': 512, 'NUM_HEADS': 4, 'NUM_KV_HEADS': 4}
  settings = sizes | FULL_REMAT | on('h100-1', 8) | {'NUM_LAYERS': 64}
  kept, moved = (
    compile_step(program_of('Mistral7B', **settings, OFFLOAD=names))
    for names in ([], ['layer_inputs'])
  )
  inputs = 64 * 8 * 4096 * 512 * 2
  assert kept.host_bytes == 0 and moved.host_bytes == pytest.approx(inputs, rel=0.02)
  assert kept.peak_bytes - moved.peak_bytes == pytest.approx(inputs, rel=0.1)


@pytest.mark.slow
@needs_tokamax
def test_qwen3_30b_under_fp8_has_8_bit_projections_and_says_that_its_experts_do_not():
  program = program_of('Qwen3Moe30BH100', MATMUL_DTYPE='float8_e4m3fn')
  step, _ = compiled(program)
  assert step.fits and operands_of(step.hlo, *PROJECTIONS) == {'f8e4m3fn'}
  (experts,) = (impl for impl in program.implementations if impl.kernel == 'experts')
  assert 'not in float8_e4m3fn' in str(experts)


@pytest.mark.slow
@needs_tokamax
def test_qwen3_30b_on_h100s_fits_with_next_to_nothing_recomputed():
  step, work = compiled(program_of('Qwen3Moe30BH100'))
  assert step.fits and recomputed_share(work) < 0.05


@pytest.mark.slow
@needs_tokamax
def test_deepseek_v3_under_fsdp_alone_fits_in_less_than_its_tpu_has():
  step, _ = compiled(program_of('DeepSeekV3Fsdp', TOPOLOGY='h200-256', **FULL_REMAT))
  assert step.fits and step.peak_bytes < 94 * GIB and step.host_bytes > 0


# Held out: the memory model's constants are chosen on other settings, never to suit these.
UNSEEN = [
  ('Qwen3Dense8B', on('h100-8', 2, fsdp=8) | {'CHECKPOINT_POLICY': ['*']}),
  ('Qwen3Dense8B', on('h100-8', 0.5, fsdp=4, context=2) | {'MAX_SEQ_LEN': 32768}),
  ('Mistral7B', on('h100-8', 4, fsdp=4, tensor=2) | {'CHECKPOINT_POLICY': 'save_context'}),
  ('Mixtral8x7B', on('h100-16', 4, fsdp=2, expert=8) | {'OFFLOAD': ['layer_inputs']}),
  ('Qwen3CustomMoe30B', on('h100-32', 2, fsdp=32) | {'MOE_CHUNK_EXPERTS': 8}),
  ('DeepSeekV2Lite', on('h100-8', 2, expert=8) | {'CHECKPOINT_POLICY': 'save_dot_only'}),
  ('Llama4Explicit16EZero1', on('h100-128', 8, data=2, fsdp=8, expert=8)),
  ('Gemma4Moe26B', on('h100-32', 4, fsdp=4, expert=8)),
  ('EnvySwitchBase', on('h100-8', 4, expert=8) | {'OFFLOAD': ['optimizer']}),
  ('Qwen35Moe35B', on('h100-16', 2, fsdp=2, expert=8) | {'MOE_CHUNK_TOKENS': 4096}),
]


@pytest.mark.slow
@needs_tokamax
@pytest.mark.parametrize(('name', 'settings'), UNSEEN)
def test_the_planners_peak_is_within_a_fifth_of_the_compilers(name, settings):
  job = job_of(name, **FULL_REMAT | settings)
  program = job.program(job.task.mesh.target.devices())
  estimated, real = advice.setting_of(job, program, ()).peak_bytes, compile_step(program).peak_bytes
  print(f'estimated {estimated / GIB:.1f} GiB, compiled {real / GIB:.1f} GiB')
  assert estimated == pytest.approx(real, rel=0.2)
