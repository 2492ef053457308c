"""Registers the checks of `--mode=selfcheck`. The launcher cannot, as it imports no layers."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import backend, verify
from paxml_moe.kernels.attention.choice import AttentionSpec
from paxml_moe.kernels.expert_mlp.case import ExpertsProblem
from paxml_moe.kernels.expert_mlp.choice import ExpertsSpec
from paxml_moe.kernels.expert_mlp.params import ExpertParams
from paxml_moe.kernels.mhc.choice import ConnectionSpec, SinkhornSpec
from paxml_moe.kernels.mhc.gates import Gates
from paxml_moe.kernels.op_spec import Case, OpSpec
from paxml_moe.kernels.recurrence.choice import RecurrenceSpec
from paxml_moe.layers.moe import dispatch
from paxml_moe.layers.moe.experts import ExpertBank, Routing
from paxml_moe.sharding.axes import MESH_AXES, TABLE

_BATCH = 8


def kernels() -> Iterator[tuple[str, Case]]:
  target = backend.current()
  dtype, width, hidden = _expert_sizes()
  key_dims = 16 if target.name == 'cpu' else 128
  specs: dict[str, OpSpec] = {
    'attention': AttentionSpec(dtype, 2, 128, 128, window=None, block_size=None),
    'attention with a window and sinks': AttentionSpec(
      dtype, 2, 64, 64, window=300, block_size=None, has_sinks=True, is_windowed=True
    ),
    'experts': ExpertsSpec(dtype, width, hidden),
    'the delta rule': RecurrenceSpec(dtype, 1, 2, key_dims, key_dims, True, False, 64),
    'the delta rule by channel': RecurrenceSpec(dtype, 1, 1, key_dims, key_dims, True, True, 64),
    'Mamba-2': RecurrenceSpec(dtype, 1, 2, key_dims, key_dims // 2, False, False, 64),
    "mHC's streams": ConnectionSpec(dtype, Gates(4, 256, 1e-6, 1e-6), num_logits=24),
    "mHC's Sinkhorn iterations": SinkhornSpec(rate=4, iterations=20, epsilon=1e-6),
  }
  for name, spec in specs.items():
    yield f'{name}, by {spec.implementation(target).name}', spec.case(target)


def dispatches() -> Iterator[tuple[str, Case]]:
  """On all of this host's devices. Their mesh stays current while the caller iterates."""
  fp8: dict[str, Any] = {'token_dtype': 'float8_e4m3fn', 'gradient_quantization': 'rowwise'}
  layers = {
    'ring': dispatch.RingDispatch(),
    'ring_3d': dispatch.Ring3DDispatch(),
    'all_to_all': dispatch.AllToAllDispatch(),
    'ring, fp8': dispatch.RingDispatch(**fp8),
    'ring_3d, fp8': dispatch.Ring3DDispatch(**fp8),
    'ring_3d, overflowing': dispatch.Ring3DDispatch(buffer_factor=0.75),
    'all_to_all, overflowing': dispatch.AllToAllDispatch(buffer_factor=0.75),
  }
  count, sizes = math.gcd(jax.local_device_count(), _BATCH), _expert_sizes()
  routing_shape = (256, 8, 2) if backend.current().name == 'cpu' else (4096, 16, 4)
  shape = [count if axis == TABLE['experts'][0] else 1 for axis in MESH_AXES]
  devices = np.array(jax.local_devices()[:count]).reshape(shape)
  with jax.set_mesh(Mesh(devices, MESH_AXES, axis_types=(AxisType.Explicit,) * len(shape))):
    for name, layer in layers.items():
      case = ExpertsProblem(*sizes).case_for(functools.partial(_dispatched, layer), *routing_shape)
      yield f'dispatch {name}', case._replace(precision='8 bits') if layer.token_dtype else case


verify.suites += [kernels, dispatches]


def _expert_sizes() -> tuple[str, int, int]:
  """The dtype, the model width and the hidden width of the experts that are checked."""
  return ('float32', 160, 64) if backend.current().name == 'cpu' else ('bfloat16', 2048, 1024)


def _dispatched(
  layer: dispatch.Dispatch, x: jax.Array, routing: Routing, params: ExpertParams
) -> jax.Array:
  """Shards tokens x [N, D] and the experts over the mesh, and returns the layer's [N, D]."""
  inputs = jax.tree.map(
    lambda array: sharding.constrain(array.reshape(_BATCH, -1, array.shape[1]), TOKEN_AXES),
    (x, routing),
  )
  assert params.gate is not None
  bank = ExpertBank(
    gate=sharding.Stored.of(params.gate.value, ('experts', 'embed', 'mlp')),
    up=sharding.Stored.of(params.up.value, ('experts', 'embed', 'mlp')),
    down=sharding.Stored.of(params.down.value, ('experts', 'mlp', 'embed')),
    activation=params.activation,
  )
  y: Any = layer.apply({}, *inputs, bank)
  return sharding.constrain(y, (None,)).reshape(x.shape)
