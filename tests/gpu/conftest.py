import dataclasses
import threading

import jax
import pytest

from paxml_moe.kernels import backend, mosaic_gpu, verify
from paxml_moe.kernels.attention import hopper_backward

_interpreter_lock = threading.Lock()


def interpreted_kernel(body, *, name, out_type, flops=0, unread_bytes=0, **options):
  """`hopper.kernel` in Pallas's GPU interpreter, through a host callback.

  The interpreter can simulate only one kernel on one device at a time, hence the lock. The callback
  lets the kernel run inside a scan, under remat and on several simulated devices.
  """
  from jax.experimental.pallas import mosaic_gpu as plgpu

  launch = jax.jit(plgpu.kernel(body, out_type=out_type, kernel_name=name, **options))

  def run(*inputs):
    with (
      _interpreter_lock,
      plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
      return jax.device_get(launch(*jax.device_get(inputs)))

  return lambda *inputs: jax.pure_callback(run, out_type, *inputs)


@pytest.fixture
def hopper(monkeypatch):
  """The back end of this host's Hopper GPU, or else of Mosaic GPU's interpreter."""
  if (own := backend.current()).name == 'gpu':
    return own
  if jax.__version_info__ < (0, 11, 2):
    pytest.skip("not run: Mosaic GPU's interpreter needs jax 0.11.2, as in make test-gpu")
  monkeypatch.setattr(mosaic_gpu, 'unsupported_reason', lambda *_: None)
  monkeypatch.setattr(mosaic_gpu, 'generation', lambda _: mosaic_gpu.HOPPER)
  # Few multiprocessors, since the interpreter runs thread blocks one after another.
  monkeypatch.setattr(mosaic_gpu, 'multiprocessors', lambda _: 2)
  monkeypatch.setattr('paxml_moe.kernels.hopper.kernel', interpreted_kernel)
  if jax.__version_info__ < (0, 12):
    reason = 'needs jax 0.12 to be interpreted'
    monkeypatch.setattr(hopper_backward, 'unsupported_reason', lambda _: reason)
  monkeypatch.setattr(verify, '_HANG_SECONDS', 1200)
  return backend.Backend('gpu', 'interpreted Hopper', interpret=True)


@pytest.fixture
def watched(hopper, monkeypatch):
  """The race detector does not see what a wgmma reads, so here its warpgroup reads the same."""
  from jax.experimental.pallas import mosaic_gpu as plgpu

  def wgmma_and_read(accumulator, *operands, wgmma=plgpu.wgmma):
    wgmma(accumulator, *operands)
    for operand in operands:
      operand[...]
    plgpu.commit_smem()  # Unlike a wgmma's reads, a thread's need this before TMA writes there.

  if not hopper.interpret:
    pytest.skip('not run: only the interpreter detects races')
  monkeypatch.setattr(plgpu, 'wgmma', wgmma_and_read)
  return dataclasses.replace(hopper, device_kind='watched')  # JAX keeps traces by back end.
