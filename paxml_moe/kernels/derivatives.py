"""Helpers for hand-written gradients, so that higher derivatives are either right or refused.

If a gradient rule reads a weight under `stop_gradient`, its own derivatives are silently wrong.
Code like that calls `first_order_only`, which turns a second derivative into an error.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from paxml_moe.errors import UserError


def with_gradients(
  function: Callable[..., jax.Array], *gradients: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
  """As `jax.custom_vjp`, but with a forward mode, which is the transpose of the gradients.

  Args:
    function: Maps arrays to one array.
    *gradients: `gradient(*arguments, grad)` for each of the first arguments, linear in `grad`.
      Further arguments get none.
  """

  def jvp(arguments: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = function(*arguments)
    terms = [
      jax.linear_transpose(functools.partial(gradient, *arguments), result)(tangent)[0]
      for gradient, tangent in zip(gradients, tangents, strict=False)
      if not isinstance(tangent, SymbolicZero)
    ]
    return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

  wrapped = jax.custom_jvp(function)
  wrapped.defjvp(jvp, symbolic_zeros=True)
  return wrapped


def with_reverse_gradients(
  function: Callable[..., jax.Array], *gradients: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
  """As `with_gradients`, but with no forward mode, so the gradients need not be linear."""

  def backward(arguments: Any, grad: jax.Array) -> Any:
    found = [gradient(*arguments, grad) for gradient in gradients]
    return *found, *[None] * (len(arguments) - len(found))

  wrapped = jax.custom_vjp(function)
  wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
  return wrapped


def with_transpose(
  function: Callable[..., Any], transpose: Callable[..., Any]
) -> Callable[..., Any]:
  """Gives the linear `function(settings, x, *indices)` a hand-written gradient.

  The gradient of x is `transpose(settings, grad, *indices)`. `settings` is static, and the indices
  get no gradient.
  """
  wrapped = jax.custom_vjp(function, nondiff_argnums=(0,))
  wrapped.defvjp(
    lambda settings, x, *indices: (function(settings, x, *indices), indices),
    lambda settings, indices, grad: (transpose(settings, grad, *indices), *[None] * len(indices)),
  )
  return wrapped


@jax.custom_jvp
def gradients_together(arrays: Any) -> Any:
  """The identity, with an optimization barrier across the arrays' gradients.

  The backward pass continues only when all those gradients are complete. Unlike a barrier on the
  arrays themselves, it lets the compiler drop the gradient of a frozen array.
  """
  return arrays


def _barrier_on_tangents(primals: Any, tangents: Any) -> tuple[Any, Any]:
  leaves, tree = jax.tree.flatten(tangents[0])
  live = [leaf for leaf in leaves if not isinstance(leaf, SymbolicZero)]
  joined = iter(jax.lax.optimization_barrier(live))
  leaves = [leaf if isinstance(leaf, SymbolicZero) else next(joined) for leaf in leaves]
  return primals[0], jax.tree.unflatten(tree, leaves)


gradients_together.defjvp(_barrier_on_tangents, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def last_derivative(feature: str, x: Any, weights: Any = None) -> Any:
  """Returns x. Differentiating by x or by `weights` raises an error that names `feature`."""
  return x


@last_derivative.defjvp
def _refuse(feature: str, primals: Any, tangents: Any) -> NoReturn:
  raise UserError(f'A gradient cannot be differentiated again with {feature}. Run without it.')


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def first_order_only(feature: str, x: Any, weights: Any) -> Any:
  """Returns x. A second derivative by x or by `weights` raises an error that names `feature`."""
  return x


def _first_derivative(feature: str, primals: Any, tangents: Any) -> tuple[Any, Any]:
  return last_derivative(feature, *primals), tangents[0]


first_order_only.defjvp(_first_derivative, symbolic_zeros=True)
