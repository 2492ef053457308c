"""mHC's kernels, alone and in whole steps, compiled for H100s."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

from paxml_moe.compilation import memory_traffic
from paxml_moe.compilation.step import compile_decoding_step, compile_step
from paxml_moe.hardware import topologies
from paxml_moe.kernels import mosaic_gpu, verify
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.mhc.choice import ConnectionSpec, SinkhornSpec
from paxml_moe.kernels.mhc.gates import Gates
from tests.compilers import needs_gpu_compiler, needs_tokamax
from tests.gpu.programs import program_of

pytestmark = [needs_gpu_compiler, needs_tokamax, pytest.mark.slow]
TOKENS, WIDTH, SUB_LAYERS = 2 * 1024, 1024, 4
SETTINGS = {
  'TOPOLOGY': 'h100-1',
  'ICI_MESH_SHAPE': {},
  'NUM_LAYERS': SUB_LAYERS // 2,
  'MODEL_DIMS': WIDTH,
  'FFN_PATTERN': ['dense'],
  'GLOBAL_BATCH_SIZE': 2,
  'MAX_SEQ_LEN': TOKENS // 2,
  'MHC_EXPANSION_RATE': 4,
  'PLAIN_KERNELS': ['attention'],
}
FORWARD = 'mhc_project', 'mhc_sinkhorn'
BACKWARD = 'mhc_write_grad', 'mhc_sinkhorn_grad', 'mhc_gate_grad', 'mhc_stream_grad'


def traffic_of(**settings):
  return memory_traffic.count(compile_step(program_of('Quickstart', **SETTINGS | settings)).hlo)


def launches(traffic):
  return {name: one.launches for name, one in traffic.kernels.items() if name.startswith('mhc')}


@pytest.mark.parametrize(
  'spec',
  [
    ConnectionSpec('bfloat16', Gates(4, 1024, 1e-6, 1e-6), 24),
    ConnectionSpec('bfloat16', Gates(4, 7168, 1e-6, 1e-6), 32),
    ConnectionSpec('bfloat16', Gates(4, 64, 1e-6, 1e-6), 64),
    ConnectionSpec('bfloat16', Gates(3, 192, 1e-6, 1e-6), 15),
    SinkhornSpec(4, 56, 1e-6),
    SinkhornSpec(8, 28, 1e-6),
  ],
  ids=str,
)
def test_the_kernels_keep_their_work_in_registers(spec, monkeypatch, capfd):
  """Also at the largest sizes. The compiler refuses a kernel that needs too much shared memory."""
  monkeypatch.setenv('MOSAIC_GPU_DUMP_PTXAS', '1')
  devices = topologies.find('h100-1').devices()
  target = Backend('gpu', devices[0].device_kind)
  case, on_gpu = spec.case(target), NamedSharding(Mesh(devices, 'all'), jax.P())
  inputs = case.make_inputs(np.random.default_rng(0))
  shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_gpu) for x in inputs]
  with mosaic_gpu.building_for(target.device_kind):
    verify.jit(case, target).lower(*shapes).compile()
  report = ''.join(capfd.readouterr())
  spills = re.findall(r'properties for mhc_\w+\s+.*?(\d+) bytes spill stores', report)
  assert spills == ['0'] * (4 if isinstance(spec, ConnectionSpec) else 2)
  assert 'wgmma.mma_async instructions are serialized' not in report


def test_four_streams_add_few_passes_and_launches():
  one, four = traffic_of(MHC_EXPANSION_RATE=1), traffic_of()
  assert launches(four) == dict.fromkeys(FORWARD + BACKWARD, SUB_LAYERS)
  further = np.subtract(four.outside_kernels, one.outside_kernels) / SUB_LAYERS
  passes = np.array([further[0], four.in_kernels.bytes / SUB_LAYERS]) / (2 * TOKENS * WIDTH)
  # XLA reads and writes a stream 19 times in a sub-layer, and the kernels do 28 times.
  assert passes[0] < 24 and passes[1] < 29
  assert further[1] < 16


@pytest.mark.parametrize(
  'mesh', [{}, {'fsdp': 2, 'context': 2, 'tensor': 2}, {'data': 2, 'pipeline': 2}], ids=str
)
def test_full_remat_repeats_only_the_forward_kernels(mesh):
  gpus = {'TOPOLOGY': f'h100-{2 ** len(mesh)}', 'ICI_MESH_SHAPE': mesh, 'GLOBAL_BATCH_SIZE': 8}
  found = launches(traffic_of(**gpus, CHECKPOINT_POLICY='save_nothing'))
  once = found[BACKWARD[0]] if 'pipeline' in mesh else SUB_LAYERS
  assert found == dict.fromkeys(FORWARD, 2 * once) | dict.fromkeys(BACKWARD, once)


def test_a_decoding_step_takes_only_sinkhorns_kernel():
  step = compile_decoding_step(program_of('Quickstart', **SETTINGS), [0])
  assert launches(memory_traffic.count(step.hlo)) == {'mhc_sinkhorn': SUB_LAYERS}


def test_deepseek_v4_takes_every_kernel():
  sizes = {'MODEL_DIMS': 128, 'NUM_LAYERS': 1, 'FPROP_DTYPE': 'bfloat16'}
  gpus = {'TOPOLOGY': 'h100-2', 'ICI_MESH_SHAPE': {'expert': 2}}
  text = compile_step(program_of('DeepSeekV4Flash', mini=True, **sizes, **gpus)).hlo
  assert launches(memory_traffic.count(text)).keys() == {*FORWARD, *BACKWARD}
