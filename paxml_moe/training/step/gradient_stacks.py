"""On a GPU, writes each unrolled layer's gradient straight into the stacked [layers, ...] array.

The backward pass of unrolled layers ends by stacking each weight's gradients, which copies them.
XLA can instead have a kernel or cuBLAS write straight into a slice of a buffer. It does so only
where the `dynamic_update_slice` is a result of a loop's body, and the kernel is in that body too.
So this evaluates the backward pass's jaxpr with each such pair in a loop of one iteration.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core, source_info_util

from paxml_moe.kernels import backend

# Below this size, copying one layer's gradient is faster than launching a loop.
MIN_BYTES = 2**23
# Without this attribute, XLA inlines a loop of one iteration.
_KEEP_LOOP = {'skip-simplify-while-loops_trip-count-one': 'true'}
_VIEWS = ('transpose', 'reshape', 'squeeze')  # Ops that XLA folds into the matmul before them.


def pull_back(backward: Callable[[Any], Any], cotangent: Any) -> Any:
  """Returns `backward(cotangent)`. On a GPU, it avoids copying gradients into their stacks."""
  if backend.current().name != 'gpu':
    return backward(cotangent)
  closed, shapes = jax.make_jaxpr(lambda: backward(cotangent), return_shape=True)()
  results = _evaluate(closed, [], {})
  return jax.tree.unflatten(jax.tree.structure(shapes), results)


@dataclasses.dataclass(eq=False)
class _Stack:
  """A stacked gradient [layers, ...], as far as it has been written."""

  value: jax.Array


class _StackSlice(NamedTuple):
  """The slice of a stack that a value is written to, after the reshapes in `views`."""

  stack: _Stack
  layer: int
  views: tuple[core.JaxprEqn, ...] = ()


def _evaluate(
  closed: Any, args: Sequence[Any], result_places: Mapping[int, _StackSlice]
) -> list[Any]:
  """Evaluates a closed jaxpr. A result that was written into a stack is returned as None."""
  jaxpr = closed.jaxpr
  values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

  def read(atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else values[atom]

  wanted = [(jaxpr.outvars[index], place) for index, place in result_places.items()]
  stacking = {} if result_places else _stacking_equations(jaxpr)
  stacks = {result: _Stack(_empty_like(result)) for result in filter(_is_worth_a_loop, stacking)}
  for result, stack in stacks.items():
    wanted += [
      (atom, _StackSlice(stack, layer)) for layer, atom in enumerate(stacking[result].invars)
    ]
  places = _places_of_producers(jaxpr, wanted)

  for eqn in jaxpr.eqns:
    inputs, first = list(map(read, eqn.invars)), next(iter(eqn.outvars), None)
    own = {index: places[var] for index, var in enumerate(eqn.outvars) if var in places}
    if first in stacking:
      stacked = _completed(stacks[first], inputs) if first in stacks else _bind(eqn, inputs)[0]
      # Without the barrier, XLA fuses the stacking of the layers' gradients into the optimizer's
      # update, which then takes twice as long.
      outputs = [jax.lax.optimization_barrier(stacked)]
    elif eqn.primitive.name in _VIEWS and inputs[0] is None:
      outputs = [None]
    elif not own or eqn.effects:
      outputs = _bind(eqn, inputs)
    elif eqn.primitive.name == 'jit' and len(eqn.outvars) > 1:
      with _context_of(eqn):
        outputs = _evaluate(eqn.params['jaxpr'], inputs, own)
    else:
      outputs = _write_in_loop(eqn, inputs, own)
    values.update(zip(eqn.outvars, outputs, strict=True))
  return list(map(read, jaxpr.outvars))


def _stacking_equations(jaxpr: core.Jaxpr) -> dict[Any, core.JaxprEqn]:
  """The equations that stack layers into a result of the jaxpr, by that result."""
  results = set(_variables(jaxpr.outvars))
  stacks = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == 'stack' and not eqn.params['axis'])
  return {eqn.outvars[0]: eqn for eqn in stacks if eqn.outvars[0] in results}


def _is_worth_a_loop(stacked: Any) -> bool:
  """True for a large gradient on one device.

  On several devices a collective produces the gradient, and inside a loop it could not overlap with
  other work.
  """
  layers, size = stacked.aval.shape[0], stacked.aval.size * stacked.aval.dtype.itemsize
  return jax.sharding.get_abstract_mesh().size <= 1 and layers > 1 and size >= layers * MIN_BYTES


def _empty_like(var: Any) -> jax.Array:
  return jax.lax.empty(var.aval.shape, var.aval.dtype, out_sharding=var.aval.sharding)


def _places_of_producers(
  jaxpr: core.Jaxpr, wanted: Sequence[tuple[Any, _StackSlice]]
) -> dict[Any, _StackSlice]:
  """Traces each wanted value back through reshapes to the op that computes it.

  A value with a second consumer is left out, since it must also exist outside the stack.
  """
  readers = collections.Counter(_variables(jaxpr.outvars))
  for eqn in jaxpr.eqns:
    readers.update(_variables(eqn.invars))

  def has_one_reader(atom: Any) -> bool:
    return isinstance(atom, core.Var) and readers[atom] == 1

  places = {atom: place for atom, place in wanted if has_one_reader(atom)}
  for eqn in reversed(jaxpr.eqns):
    if eqn.primitive.name in _VIEWS and eqn.outvars[0] in places and has_one_reader(eqn.invars[0]):
      place = places.pop(eqn.outvars[0])
      places[eqn.invars[0]] = place._replace(views=(eqn, *place.views))
  return places


def _write_in_loop(
  eqn: core.JaxprEqn, inputs: Sequence[Any], places: Mapping[int, _StackSlice]
) -> list[Any]:
  """Runs the equation in a loop. Outputs in `places` go into their stacks, and return as None."""
  stacks = list(dict.fromkeys(place.stack for place in places.values()))
  others = [None if index in places else _empty_like(var) for index, var in enumerate(eqn.outvars)]

  def body(carry: tuple[Any, list[jax.Array], Any]) -> tuple[Any, list[jax.Array], Any]:
    outputs, stacked = _bind(eqn, inputs), dict(zip(stacks, carry[1], strict=True))
    for index, (stack, layer, views) in places.items():
      value, outputs[index] = outputs[index], None
      for view in views:
        (value,) = _bind(view, [value])
      stacked[stack] = jax.lax.dynamic_update_index_in_dim(stacked[stack], value, layer, 0)
    return carry[0] + 1, list(stacked.values()), outputs

  with set_xla_metadata(**_KEEP_LOOP):
    start = (0, [stack.value for stack in stacks], others)
    _, written, outputs = jax.lax.while_loop(lambda carry: carry[0] < 1, body, start)
  for stack, value in zip(stacks, written, strict=True):
    stack.value = value
  return outputs


def _completed(stack: _Stack, layers: Sequence[Any]) -> jax.Array:
  """Copies into the stack the layers' gradients that no loop has written there."""
  stacked = stack.value
  for layer, value in enumerate(layers):
    if value is not None:
      stacked = jax.lax.dynamic_update_index_in_dim(stacked, value, layer, 0)
  return stacked


def _bind(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
  with _context_of(eqn), eqn.ctx.manager:
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
  return list(outputs) if eqn.primitive.multiple_results else [outputs]


def _context_of(eqn: core.JaxprEqn) -> Any:
  """Restores the equation's name scope, which profiles and HLO reports show."""
  names = source_info_util.current_name_stack() + eqn.source_info.name_stack
  return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def _variables(atoms: Sequence[Any]) -> list[Any]:
  return [atom for atom in atoms if isinstance(atom, core.Var)]
