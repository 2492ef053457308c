"""What the compiled step for one GPU copies into and out of the stacks of weights."""

import functools

import pytest

from paxml_moe.compilation import hlo, hlo_flops, memory_traffic
from paxml_moe.compilation.step import compile_decoding_step, compile_step
from tests.compilers import needs_gpu_compiler, needs_tokamax
from tests.gpu.programs import program_of

pytestmark = [needs_gpu_compiler, needs_tokamax]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
LAYERS, EXPERTS, WIDTH, HIDDEN = 2, 12, 1024, 384
SETTINGS = {
  'TOPOLOGY': 'h100-1',
  'ICI_MESH_SHAPE': {},
  'PLAIN_KERNELS': ['attention'],
  'NUM_LAYERS': LAYERS,
  'NUM_EXPERTS': EXPERTS,
  'MODEL_DIMS': WIDTH,
  'EXPERT_DIMS': HIDDEN,
  'VOCAB_SIZE': 512,
  'MAX_SEQ_LEN': 128,
}


def copies_of_the_experts(text):
  """How many times XLA's own code writes all of the experts' matrices in bfloat16."""
  written = 0
  for step, calls, _ in hlo.schedule(text):
    parts = list(step.with_contents())
    if step.opcode in ('fusion', 'fusion-start', 'copy') and not any(
      part.opcode == 'custom-call' for part in parts
    ):
      result = step.callees[0].instructions.values() if step.callees else [step]
      for array in list(result)[-1].arrays:
        if array.dtype == 'bf16' and sorted(array.dims[-3:]) == [EXPERTS, HIDDEN, WIDTH]:
          written += calls * array.bytes
  return written / (3 * LAYERS * EXPERTS * WIDTH * HIDDEN * 2)


def test_by_default_experts_are_cast_once_and_their_gradients_are_written_in_place():
  text = compile_step(program_of('Qwen3Moe30B', **SETTINGS)).hlo
  assert copies_of_the_experts(text) == 1
  assert hlo_flops.count(text).recomputed == 0
  kernels = memory_traffic.count(text).kernels
  assert kernels['grouped_wgrad'].launches == 3 * LAYERS
  assert kernels['grouped_glu'].launches == LAYERS


@pytest.mark.slow
@pytest.mark.parametrize(
  ('settings', 'casts'),
  [
    ({'CHECKPOINT_POLICY': ['*'], 'USE_REPEATED_LAYER': False}, 2),
    ({'LORA_RANK': 16}, 0),
    ({'LORA_RANK': 16, 'CHECKPOINT_POLICY': 'save_nothing'}, 0),
    ({'LORA_RANK': 16, 'CHECKPOINT_POLICY': 'save_nothing', 'USE_REPEATED_LAYER': False}, 0),
  ],
  ids=str,
)
def test_remat_only_casts_them_again_and_frozen_ones_are_not_copied(settings, casts):
  text = compile_step(program_of('Qwen3Moe30B', **SETTINGS, **settings)).hlo
  assert copies_of_the_experts(text) == casts


@pytest.mark.parametrize(
  ('step', 'settings'),
  [
    ('train', {}),
    slow('train', {'CHECKPOINT_POLICY': 'save_everything'}),
    slow('train', {'USE_REPEATED_LAYER': False}),
    slow('train', {'TOPOLOGY': 'rtx4090-1'}),
    slow('train', {'OBJECTIVE': 'dpo'}),
    slow('train', {'MOE_CHUNK_EXPERTS': 8, 'CHECKPOINT_POLICY': 'save_nothing'}),
    slow('train', {'MOE_CHUNK_EXPERTS': 8, 'CHECKPOINT_POLICY': 'save_everything'}),
    slow('decode', {}),
    slow('decode', {'GLOBAL_BATCH_SIZE': 32}),
    slow('decode', {'GLOBAL_BATCH_SIZE': 32, 'TOPOLOGY': 'rtx4090-1'}),
  ],
  ids=str,
)
def test_a_quantized_base_is_unpacked_a_layer_at_a_time(step, settings):
  """The other sizes are small, so that the experts are nearly all of the memory."""
  sizes = {'NUM_LAYERS': 6, 'NUM_EXPERTS': 64, 'NUM_HEADS': 4, 'GLOBAL_BATCH_SIZE': 2}
  base = {'LORA_RANK': 4, 'FROZEN_DTYPE': 'nf4', 'MODEL_DIMS': 2048, 'EXPERT_DIMS': 2048}
  program = program_of('Qwen3Moe30B', **SETTINGS | sizes | base | settings)
  compiled = compile_step(program) if step == 'train' else compile_decoding_step(program, [0])
  one_layer = 3 * 64 * 2048 * 2048 * 2
  layers = 1 if 'MOE_CHUNK_EXPERTS' in settings else 2
  assert compiled.peak_bytes - program.state_bytes_per_device < layers * one_layer
