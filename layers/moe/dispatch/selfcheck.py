"""Each sorted dispatch beside `dense` in float32, on all of this host's devices."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from paxml_moe.kernels.paths import Case
from paxml_moe.layers.moe import dispatch
from paxml_moe.layers.moe.dispatch.problem import Problem, mesh_of
from paxml_moe.sharding.axes import TABLE

_ON_CPU = Problem(batch=8, length=32, width=160, hidden=64, experts=8, top_k=2)
_ON_ACCELERATOR = Problem(8, 512, width=2048, hidden=1024, experts=16, top_k=4, dtype='bfloat16')
_FP8: dict[str, Any] = {'token_dtype': 'float8_e4m3fn', 'gradient_quantization': 'rowwise'}


def cases() -> Iterator[tuple[str, Case]]:
  """Their mesh is current for as long as the caller iterates."""
  devices = jax.local_devices()
  problem = _ON_CPU if devices[0].platform == 'cpu' else _ON_ACCELERATOR
  dense = dataclasses.replace(problem, dtype='float32').step(dispatch.DenseDispatch())

  def case(layer: dispatch.Dispatch) -> Case:
    return Case(
      op=lambda *inputs: problem.step(layer)(*inputs)[:2],
      formula=lambda *inputs: dense(*inputs)[:2],
      draw=lambda random: problem.draw(int(random.integers(2**31))),
      precision='8 bits' if layer.token_dtype else problem.dtype,
    )

  layers = {
    'ring': dispatch.RingDispatch(),
    'ring_3d': dispatch.Ring3DDispatch(),
    'all_to_all': dispatch.AllToAllDispatch(),
    'ring, fp8': dispatch.RingDispatch(**_FP8),
    'ring_3d, fp8': dispatch.Ring3DDispatch(**_FP8),
    'ring_3d, overflowing': dispatch.Ring3DDispatch(buffer_factor=0.75),
    'all_to_all, overflowing': dispatch.AllToAllDispatch(buffer_factor=0.75),
  }
  with jax.set_mesh(mesh_of({TABLE['experts'][0]: math.gcd(len(devices), problem.batch)}, devices)):
    for name, layer in layers.items():
      yield f'dispatch {name}', case(layer)
