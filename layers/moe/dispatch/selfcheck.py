"""Checks each expert kernel and dispatch against the plain version on this host, and times it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe.kernels import backend
from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.choice import ExpertsUse
from paxml_moe.kernels.experts.plain import Kernels
from paxml_moe.kernels.selfcheck import Check
from paxml_moe.layers.moe import dispatch
from paxml_moe.layers.moe.dispatch.problem import Problem, mesh_of
from paxml_moe.sharding.axes import TABLE

_ON_CPU = Problem(batch=8, length=32, width=160, hidden=64, experts=8, top_k=2)
_ON_ACCELERATOR = Problem(8, 512, width=2048, hidden=1024, experts=16, top_k=4, dtype='bfloat16')

# Of relative L2 error. fp8 has two or three bits of mantissa.
_TOLERANCES = {'float32': 1e-5, 'bfloat16': 2e-2, 'fp8': 0.12}
_FP8: dict[str, Any] = {'token_dtype': 'float8_e4m3fn', 'gradient_quantization': 'rowwise'}


def run() -> list[dict[str, Any]]:
  """For each check: `name`, `max_error` (relative L2), `passed`, and `seconds` for one call."""
  devices = jax.local_devices()
  problem = _ON_CPU if devices[0].platform == 'cpu' else _ON_ACCELERATOR
  path = ExpertsUse(problem.dtype, problem.width, problem.hidden).path(backend.current())
  results = [check.run() for check in kernel_checks(path.code, problem)]
  shape = {TABLE['experts'][0]: math.gcd(len(devices), problem.batch)}
  with jax.set_mesh(mesh_of(shape, devices)):
    return results + [check.run() for check in dispatch_checks(problem)]


def kernel_checks(kernels: Kernels, problem: Problem) -> Iterator[Check]:
  """Each operation of `kernels` against NumPy."""
  inputs, ids, _ = problem.draw()
  ids = ids.reshape(-1, problem.top_k)
  plan = kernels.plan(jnp.asarray(ids), problem.experts, ids.size)
  wide = layout.row_shape(problem.width, kernels.needs_3d)
  tokens = np.asarray(layout.unflatten(inputs.x.reshape(len(ids), -1), wide))
  token_of_row = np.asarray(plan.token_of_row)
  bounds = np.cumsum(plan.group_rows)
  live = bounds[-1]

  def check(name: str, function: Callable[..., Any], args: tuple[Any, ...], expected: Any) -> Check:
    return Check(f'kernel {name}', function, (*args, plan), expected, _TOLERANCES[problem.dtype])

  def gathered(tokens: np.ndarray) -> np.ndarray:
    return np.concatenate([tokens, np.zeros_like(tokens[:1])])[token_of_row]

  def by_group(rows: np.ndarray, width: int) -> list[np.ndarray]:
    return np.split(rows.reshape(len(rows), -1)[:live, :width].astype(np.float32), bounds[:-1])

  def product(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    groups = by_group(rows, weights.shape[1])
    return np.concatenate(list(map(np.matmul, groups, weights.astype(np.float32))))

  rows = gathered(tokens)
  gather = functools.partial(kernels.gather, dtype=tokens.dtype)
  yield check('gather', gather, (tokens, None), rows[:live])

  quantized, scales = tokens.astype(jnp.float8_e4m3fn), inputs.weights[..., 0].ravel()
  restored = (quantized.astype(np.float32).T * scales).T
  yield check('gather from fp8', gather, (quantized, scales), gathered(restored)[:live])
  yield check('combine', kernels.combine, (rows,), problem.top_k * tokens.astype(np.float32))

  hidden = product(rows, inputs.gate)
  matmul = functools.partial(kernels.matmul, row_shape=(problem.hidden,), transposed=False)
  yield check('grouped matmul', matmul, ([rows], [[inputs.gate]]), hidden)

  hidden = np.pad(hidden, ((0, len(rows) - live), (0, 0))).astype(rows.dtype)
  matmul = functools.partial(kernels.matmul, row_shape=wide, transposed=True)
  expected = layout.unflatten(jnp.asarray(product(hidden, inputs.up.mT)), wide)
  yield check('grouped matmul, input gradient', matmul, ([hidden], [[inputs.up]]), expected)

  outer = functools.partial(kernels.outer_products, shape=inputs.gate.shape)
  pairs = zip(by_group(rows, problem.width), by_group(hidden, problem.hidden), strict=True)
  gradient = np.stack([left.T @ right for left, right in pairs])
  yield check('grouped matmul, weight gradient', outer, ([rows], [hidden]), gradient)


def dispatch_checks(problem: Problem) -> Iterator[Check]:
  """Each dispatch's result and gradients against `dense` in float32, on the current mesh."""
  inputs, ids, y_grad = problem.draw()
  exact, exact_grad = jax.tree.map(lambda array: array.astype(np.float32), (inputs, y_grad))
  with jax.default_matmul_precision('highest'):
    expected = problem.step(dispatch.DenseDispatch())(exact, ids, exact_grad)[:2]

  def check(name: str, layer: dispatch.Dispatch, precision: str = problem.dtype) -> Check:
    step, args = problem.step(layer), (inputs, ids, y_grad)
    return Check(
      f'dispatch {name}', lambda *a: step(*a)[:2], args, expected, _TOLERANCES[precision]
    )

  yield check('dense', dispatch.DenseDispatch())
  yield check('ring', dispatch.RingDispatch())
  yield check('ring_3d', dispatch.Ring3DDispatch())
  yield check('all_to_all', dispatch.AllToAllDispatch())
  yield check('ring, fp8', dispatch.RingDispatch(**_FP8), 'fp8')
  yield check('ring_3d, fp8', dispatch.Ring3DDispatch(**_FP8), 'fp8')
  yield check('ring_3d, overflowing', dispatch.Ring3DDispatch(buffer_factor=0.75))
  yield check('all_to_all, overflowing', dispatch.AllToAllDispatch(buffer_factor=0.75))
