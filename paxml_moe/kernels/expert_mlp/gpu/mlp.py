"""The fused expert MLP on the Hopper kernels, with one custom VJP.

It saves only the tokens and the pre-activations: no sorted copy, and no output of `down`. The
routing weight is applied before `down`, so combining is an unweighted sum.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.kernels.activations import Glu, Ungated
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.gpu import matmuls
from paxml_moe.kernels.expert_mlp.gpu.gather import gather_rows
from paxml_moe.kernels.expert_mlp.gpu.matmuls import RowScales, Term
from paxml_moe.kernels.expert_mlp.gpu.pipeline import DEPTH
from paxml_moe.kernels.expert_mlp.params import ExpertParams, Transposed
from paxml_moe.kernels.expert_mlp.routing import SortPlan, take
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.sharding import Stored
from paxml_moe.sharding.storage import InStack, stacks_of


class _Projection(NamedTuple):
  """Matrices that share an input x. Each computes `x @ matrix + narrow @ b`.

  The second term holds both LoRA and the bias. The first columns of `narrow` [R, P] are `x @ a`,
  and the first rows of b are LoRA's B. The last column of `narrow` multiplies the last row of b,
  which is the bias. So both cost one more step along the same matmul's contraction, and need no
  kernels of their own. P is padded with zeros to a multiple of 64.
  """

  matrices: list[Array]  # Each [G, I, O].
  stacks: list[InStack] | None  # If the matrices need no cast, the kernels read them here instead.
  a: Array | None  # [G, I, P], times LoRA's scale. None without LoRA.
  bs: list[Array]  # Each [G, P, O]. Empty if there is neither LoRA nor a bias.

  @property
  def sources(self) -> list[Array] | list[InStack]:
    return self.stacks or self.matrices

  def narrow(self, x: Array, plan: SortPlan, bias_factor: Array | None) -> Array | None:
    if not self.bs:
      return None
    size = self.bs[0].shape[1]
    if self.a is None:
      narrow = jnp.zeros((len(x), size), x.dtype)
    else:
      narrow = matmuls.grouped_matmul([(x, self.a)], plan)
    if bias_factor is None:
      return narrow
    return jnp.where(jnp.arange(size) == size - 1, bias_factor[:, None].astype(x.dtype), narrow)

  def terms(self, x: Array, narrow: Any) -> list[Term]:
    return [(x, *self.sources), *([(narrow, *self.bs)] if self.bs else [])]

  def backward_terms(self, grads: Sequence[Array], plan: SortPlan) -> tuple[list[Term], Any]:
    """The terms whose transposed products sum to the gradient of x, and that of `narrow`."""
    own: list[Term] = list(zip(grads, self.sources, strict=True))
    if not self.bs:
      return own, None
    d_narrow = matmuls.grouped_matmul(list(zip(grads, self.bs, strict=True)), plan, transposed=True)
    return own if self.a is None else [*own, (d_narrow, self.a)], d_narrow

  def gradients(
    self, x: Array, narrow: Array, grads: Sequence[Array], d_narrow: Array, plan: SortPlan
  ) -> '_Projection':
    """The weight gradients. Each is a separate kernel call, so that XLA can drop frozen ones."""
    return _Projection(
      [matmuls.grouped_wgrad(x, grad, plan) for grad in grads],
      None,
      None if self.a is None else matmuls.grouped_wgrad(x, d_narrow, plan),
      [matmuls.grouped_wgrad(narrow, grad, plan) for grad in grads if self.bs],
    )


@dataclasses.dataclass(frozen=True)
class _Settings:
  kernels: Kernels
  activation: Glu | Ungated
  weight_input: bool
  has_biases: bool
  names: tuple[str, ...]  # The remat names of the products with any gate, up and LoRA's two As.

  def scales(self, weights: Array, plan: SortPlan) -> RowScales:
    if self.weight_input:
      return RowScales(outer=plan.has_token.astype(jnp.float32), inner=plan.per_row(weights))
    return RowScales(outer=plan.per_row(weights))


def run(kernels: Kernels, x: Array, weights: Array, plan: SortPlan, params: ExpertParams) -> Array:
  """The result [N, D] for tokens x [N, D], with the router's `weights` [N, K]."""
  inward, in_name = _projection(params, params.inward, params.biases[:-1])
  outward, out_name = _projection(params, [params.down], params.biases[-1:])
  names = (*(matrix.name for matrix in params.inward), in_name, out_name)
  activation = cast(Glu | Ungated, params.activation)
  settings = _Settings(kernels, activation, params.weight_input, bool(params.biases), names)
  return _mlp(settings, plan, x, weights.astype(jnp.float32), inward, outward)


def _projection(
  params: ExpertParams, matrices: Sequence[Stored], biases: Sequence[Stored]
) -> tuple[_Projection, str]:
  """Packs matrices with their LoRA factors and biases. Also returns the name of LoRA's A."""
  values, stacks = list(map(_value, matrices)), stacks_of(matrices)
  a, name, bs = None, '', [jnp.zeros_like(matrix[:, :0]) for matrix in values]
  if params.adapters and (factors := params.adapters.of(matrices)):
    # Several A's stand side by side. A matrix's B has zeros in the rows of the others' A's.
    a = jnp.concatenate([_value(factor) for factor, _ in factors], 2) * params.adapters.scale
    name = factors[0][0].name
    for factor, by_name in factors:
      for at, matrix in enumerate(matrices):
        zeros = jnp.zeros((len(a), _value(factor).shape[2], bs[at].shape[2]), a.dtype)
        b = _value(by_name[matrix.name]) if matrix.name in by_name else zeros
        bs[at] = jnp.concatenate([bs[at], b], 1)
  elif not biases:
    return _Projection(values, stacks, None, []), ''
  rank = bs[0].shape[1]
  spare = layout.round_up(rank + bool(biases), DEPTH) - rank
  bs = [jnp.pad(b, [(0, 0), (0, spare - bool(biases)), (0, 0)]) for b in bs]
  if biases:
    bs = [jnp.concatenate([b, bias.value[:, None]], 1) for b, bias in zip(bs, biases, strict=True)]
  a = None if a is None else jnp.pad(a, [(0, 0), (0, 0), (0, spare)])
  return _Projection(values, stacks, a, bs), name


def _value(matrices: Stored) -> Array:
  return matrices.value.mT if isinstance(matrices, Transposed) else matrices.value


def _forward(save: bool, settings: _Settings, *inputs: Any) -> tuple[Array, Any]:
  """The output, and if `save` the residuals for the backward pass."""
  plan, x, weights, inward, outward = inputs
  scales = settings.scales(weights, plan)
  rows, has_biases = gather_rows(x, plan), settings.has_biases
  narrow_in = inward.narrow(rows, plan, jnp.ones(len(rows)) if has_biases else None)
  terms = inward.terms(rows, narrow_in)
  hidden, *kept = matmuls.grouped_glu(terms, scales, plan, settings.activation, save)
  narrow_out = outward.narrow(hidden, plan, scales.outer if has_biases else None)
  outputs = matmuls.grouped_matmul(outward.terms(hidden, narrow_out), plan)
  products = zip((*kept, narrow_in, narrow_out), settings.names, strict=True) if save else ()
  named = [checkpoint_name(product, name) if name else product for product, name in products]
  return settings.kernels.combine(outputs, plan), (plan, x, scales, inward, outward, *named)


def _backward(settings: _Settings, saved: Any, grad: Array) -> Any:
  plan, x, scales, inward, outward, *kept, narrow_in, narrow_out = saved
  d_outputs = [gather_rows(grad, plan)]

  terms, d_narrow = outward.backward_terms(d_outputs, plan)
  hidden, *d_kept, d_weights = matmuls.grouped_glu_gradient(
    terms, kept, scales, plan, settings.activation
  )
  if settings.has_biases:
    d_weights += d_narrow[:, -1]
  d_outward = outward.gradients(hidden, narrow_out, d_outputs, d_narrow, plan)

  # Without the barrier, XLA reuses the forward pass's sorted copy, and so keeps it alive.
  x, _ = jax.lax.optimization_barrier((x, d_kept))
  terms, d_narrow = inward.backward_terms(d_kept, plan)
  d_inward = inward.gradients(gather_rows(x, plan), narrow_in, d_kept, d_narrow, plan)
  d_x = settings.kernels.combine(matmuls.grouped_matmul(terms, plan, transposed=True), plan)
  return None, d_x, take(d_weights, plan.row_of_slot).T, d_inward, d_outward


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(settings: _Settings, *inputs: Any) -> Array:
  return _forward(False, settings, *inputs)[0]


_mlp.defvjp(functools.partial(_forward, True), _backward)
