"""mHC's Mosaic GPU kernels that read no stream. Each thread has one token, in its registers.

Coefficients are float32 arrays [n, N]. Inside a kernel they are lists of n vectors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import hopper
from paxml_moe.kernels.hopper import Ref
from paxml_moe.kernels.mhc.gates import Gates
from paxml_moe.kernels.mhc.tokens import TOKEN_UNIT, total

Vectors = list[Array]
_ONE_FOR_EACH_THREAD = plgpu.Layout.WG_STRIDED((TOKEN_UNIT,), vec_size=1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def sinkhorn(rate: int, iterations: int, epsilon: float, logits: Array) -> Array:
  """Logits [k², N] to matrices [k², N], both in row-major order."""

  def body(logits: Ref, out: Ref) -> None:
    _store(out, _iterate(_softmax(_load(logits), rate), rate, iterations, epsilon))

  return _kernel('mhc_sinkhorn', body, jax.ShapeDtypeStruct(logits.shape, jnp.float32))(logits)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def sinkhorn_gradient(
  rate: int, iterations: int, epsilon: float, logits: Array, grad: Array
) -> Array:
  """The gradient of `sinkhorn`'s logits, from that of its result.

  It repeats the iterations, and keeps their divisors in shared memory. On the way back, multiplying
  by those restores each earlier matrix.
  """
  lines = _lines(rate)

  def body(logits: Ref, grad: Ref, out: Ref, divisors: Ref) -> None:
    def keep(step: Any, line: int, divisor: Array) -> None:
      divisors[step * len(lines) + line] = divisor

    def undo(step: Any, matrix: Vectors, grads: Vectors, first: int = 0) -> tuple[Vectors, Vectors]:
      matrix, grads = list(matrix), list(grads)
      for line in reversed(range(first, len(lines))):
        divisor = plgpu.load(divisors.at[step * len(lines) + line], layout=_ONE_FOR_EACH_THREAD)
        along, factor = total(grads[at] * matrix[at] for at in lines[line]), 1 / divisor
        for at in lines[line]:
          matrix[at], grads[at] = matrix[at] * divisor, (grads[at] - along) * factor
      return matrix, grads

    shares = _softmax(_load(logits), rate)
    last = _iterate(shares, rate, iterations, epsilon, keep), _load(grad)
    second = lax.fori_loop(1, iterations, lambda done, now: undo(iterations - done, *now), last)
    _, grads = undo(0, second[0], second[1], first=rate)
    along = [total(grads[at] * shares[at] for at in row) for row in lines[:rate]]
    _store(out, [share * (grads[at] - along[at // rate]) for at, share in enumerate(shares)])

  out = jax.ShapeDtypeStruct(logits.shape, jnp.float32)
  divisors = plgpu.SMEM((iterations * len(lines), TOKEN_UNIT), jnp.float32)
  return _kernel('mhc_sinkhorn_grad', body, out, scratch_types=[divisors])(logits, grad)


@functools.partial(jax.jit, static_argnums=(0, 1))
def gate_gradients(
  gates: Gates, rows: int, sums: Array, grads: Sequence[Array], affine: Array
) -> tuple[Array, Array, Array]:
  """The backward pass of `gates`, which has M logits.

  Args:
    gates: The function.
    rows: M, padded as the projection's matrix is.
    sums: [M + 1, N]: the projections, and then the sum of squares.
    grads: The gradients of its results, in order. They have M rows in all.
    affine: [3 + M], its scales and biases.

  Returns:
    The gradients of the projections [rows, N] in bfloat16, and of the sum of squares [1, N]. Then
    each token's share of the gradient of `affine`, [3 + M, N].
  """

  def body(sums: Ref, grads: Sequence[Ref], affine: Ref, *outs: Ref) -> None:
    *projected, squares = _load(sums)
    weights = [affine[at] for at in range(affine.shape[0])]
    d_results = [vector for ref in grads for vector in _load(ref)]
    d_projected, d_squares, d_affine = gates.gradients(projected, squares, weights, d_results)
    zero = plgpu.layout_cast(jnp.zeros_like(squares), _ONE_FOR_EACH_THREAD)
    d_projected += [zero] * (rows - len(projected))
    for out, vectors in zip(outs, (d_projected, [d_squares], d_affine), strict=True):
      _store(out, vectors)

  shapes = (rows, jnp.bfloat16), (1, jnp.float32), (len(affine), jnp.float32)
  outs = [jax.ShapeDtypeStruct((count, sums.shape[1]), dtype) for count, dtype in shapes]
  return tuple(_kernel('mhc_gate_grad', body, outs)(sums, grads, affine))


def _lines(rate: int) -> list[range]:
  """Where the entries of each row of a flattened matrix lie, and then those of each column."""
  rows = [range(row * rate, (row + 1) * rate) for row in range(rate)]
  return rows + [range(column, rate * rate, rate) for column in range(rate)]


def _softmax(logits: Vectors, rate: int) -> Vectors:
  shares = []
  for row in _lines(rate)[:rate]:
    largest = functools.reduce(jnp.maximum, (logits[at] for at in row))
    terms = [jnp.exp(logits[at] - largest) for at in row]
    factor = 1 / total(terms)
    shares += [term * factor for term in terms]
  return shares


def _iterate(
  shares: Vectors,
  rate: int,
  iterations: int,
  epsilon: float,
  keep: Callable[[Any, int, Array], None] = lambda *_: None,
) -> Vectors:
  """Normalizes rows and columns in turn. `keep(iteration, line, divisor)` sees each divisor."""
  lines = _lines(rate)

  def normalize(step: Any, matrix: Vectors, first: int = 0) -> Vectors:
    matrix = list(matrix)
    for line in range(first, len(lines)):
      divisor = total(matrix[at] for at in lines[line]) + epsilon
      keep(step, line, divisor)
      factor = 1 / divisor
      for at in lines[line]:
        matrix[at] *= factor
    return matrix

  # In the first iteration, the softmax has already normalized the rows.
  first = normalize(0, [share + epsilon for share in shares], first=rate)
  return lax.fori_loop(1, iterations, normalize, first)


def _kernel(name: str, body: Callable[..., None], outs: Any, **options: Any) -> Callable[..., Any]:
  blocks = jax.tree.leaves(outs)[0].shape[1] // TOKEN_UNIT
  return hopper.kernel(
    body, name=name, out_type=outs, grid=(blocks,), grid_names=('block',), **options
  )


def _own_tokens() -> Any:
  return pl.ds(lax.axis_index('block') * TOKEN_UNIT, TOKEN_UNIT)


def _load(ref: Ref) -> Vectors:
  return [
    plgpu.load(ref.at[row, _own_tokens()], layout=_ONE_FOR_EACH_THREAD, optimized=False)
    for row in range(ref.shape[0])
  ]


def _store(ref: Ref, vectors: Vectors) -> None:
  for row, vector in enumerate(vectors):
    ref[row, _own_tokens()] = vector.astype(ref.dtype)
