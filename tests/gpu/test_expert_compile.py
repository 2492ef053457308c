"""The fused expert kernels in whole steps, compiled for H100s."""

import re

import pytest

from paxml_moe.compilation import memory_traffic
from paxml_moe.compilation.step import compile_step
from paxml_moe.kernels.activations import ACTIVATIONS
from paxml_moe.kernels.expert_mlp.choice import FUSED
from tests.compilers import needs_gpu_compiler, needs_tokamax
from tests.gpu.programs import program_of

pytestmark = [needs_gpu_compiler, needs_tokamax]
slow = pytest.mark.slow
SMALL = {'NUM_LAYERS': 1, 'MODEL_DIMS': 128, 'EXPERT_DIMS': 256, 'PLAIN_KERNELS': 'attention'}
ONE_GPU = {'TOPOLOGY': 'h100-1', 'ICI_MESH_SHAPE': {}}
MATMULS = ('grouped_glu', 'grouped_matmul', 'grouped_glu_gradient', 'grouped_dgrad')
BOTH_PASSES = dict.fromkeys(MATMULS, 1) | {'gather_rows': 3, 'grouped_wgrad': 3}


def launches(name, **settings):
  program = program_of(name, mini=True, **SMALL | settings)
  assert FUSED in [impl.name for impl in program.implementations]
  kernels = memory_traffic.count(compile_step(program).hlo).kernels
  return {kernel: traffic.launches for kernel, traffic in kernels.items()}


def assert_stays_in_registers(capfd):
  report = ''.join(capfd.readouterr())
  spills = re.findall(r'properties for grouped_glu\w+\s+.*?(\d+) bytes spill stores', report)
  # One piece of a tile takes 128 bytes of each thread.
  assert len(spills) >= 2 and max(map(int, spills)) < 128
  assert 'wgmma.mma_async instructions are serialized' not in report


@pytest.mark.parametrize(
  ('policy', 'again'),
  [
    (['*'], {}),
    pytest.param('save_everything', {}, marks=slow),
    pytest.param('save_nothing', {'gather_rows': 4, 'grouped_glu': 2}, marks=slow),
  ],
  ids=str,
)
def test_only_full_remat_runs_a_kernel_again_and_never_the_last_matmul(policy, again):
  assert launches('Mixtral8x7B', **ONE_GPU, CHECKPOINT_POLICY=policy) == BOTH_PASSES | again


@slow
def test_frozen_experts_get_no_gradient():
  frozen = {'FROZEN_WEIGHTS': '*.experts.*', 'CHECKPOINT_POLICY': 'save_everything'}
  found = launches('Mixtral8x7B', **ONE_GPU, **frozen)
  assert 'grouped_wgrad' not in found and found['gather_rows'] == 2


@slow
def test_under_lora_only_the_five_factors_get_a_gradient():
  found = launches('GptOss120B', **ONE_GPU, LORA_RANK=16, CHECKPOINT_POLICY=['*'])
  assert found['grouped_wgrad'] == 5 and found['grouped_glu'] == 1


@slow
@pytest.mark.parametrize('dispatch', ['ring', 'all_to_all'])
def test_on_a_mesh_with_biases(dispatch):
  mesh = {'TOPOLOGY': 'h100-8', 'ICI_MESH_SHAPE': {'fsdp': 2, 'expert': 2, 'tensor': 2}}
  found = launches('GptOss120B', **mesh, MOE_DISPATCH=dispatch, CHECKPOINT_POLICY=['*'])
  assert found['grouped_wgrad'] == 6 and found['grouped_glu'] == 1


@slow
@pytest.mark.parametrize('activation', ACTIVATIONS)
def test_each_activation_keeps_its_work_in_registers(activation, monkeypatch, capfd):
  monkeypatch.setenv('MOSAIC_GPU_DUMP_PTXAS', '1')
  assert launches('Mixtral8x7B', **ONE_GPU, ACTIVATION=activation)['grouped_glu_gradient'] == 1
  assert_stays_in_registers(capfd)


@slow
@pytest.mark.parametrize(
  ('width', 'latent', 'hidden', 'top_k'), [(2688, None, 1856, 6), (4096, 1024, 2688, 22)], ids=str
)
def test_experts_without_a_gate_take_the_same_kernels(
  width, latent, hidden, top_k, monkeypatch, capfd
):
  """At the widths of Nemotron 3 Nano and Super, neither of which is a whole number of tiles."""
  monkeypatch.setenv('MOSAIC_GPU_DUMP_PTXAS', '1')
  sizes = {'MODEL_DIMS': width, 'EXPERT_LATENT_DIMS': latent, 'EXPERT_DIMS': hidden}
  sizes |= {'LAYER_PATTERN': 'E', 'NUM_EXPERTS': 32, 'EXPERTS_PER_TOKEN': top_k}
  found = launches('Nemotron3Super120B', **ONE_GPU, **sizes, CHECKPOINT_POLICY=['*'])
  assert found == BOTH_PASSES | {'grouped_wgrad': 2}
  assert_stays_in_registers(capfd)
