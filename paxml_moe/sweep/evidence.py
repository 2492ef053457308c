"""Signs in a traced step that a setting has acted, where the results cannot show it.

Each function raises `Mismatch` if it finds none.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core

from paxml_moe.base_layer import remat
from paxml_moe.sharding.axes import PIPELINE
from paxml_moe.sweep.compare import Mismatch
from paxml_moe.sweep.subject import Variant


class _Operation(NamedTuple):
  equation: Any
  is_local: bool  # Whether it is inside `per_shard`.
  scope: str


def keeps_names(variant: Variant) -> None:
  """For a policy that lists every name."""
  if again := remat.named_bytes(variant.trace, only_recomputed=True):
    raise Mismatch(f'The backward pass computes {", ".join(again)} again.')
  if not any(one.equation.params.get('differentiated') for one in _operations(variant.trace)):
    raise Mismatch('The backward pass computes nothing again, not even what has no name.')


def offloads(variant: Variant) -> None:
  """For the optimizer, the layers' inputs and their mixers' products."""
  program = variant.program
  if not program.offloaded_state_bytes:
    raise Mismatch("The optimizer's state is not on the host.")
  moves = (one.equation for one in _operations(variant.trace, 'device_put'))
  arrays = (result.aval for move in moves for result in move.outvars)
  if sum(array.memory_space == jax.memory.Space.Host for array in arrays) < 2:
    raise Mismatch("The layers' inputs and products do not all go to the host.")


def prefetches(variant: Variant) -> None:
  weights = variant.program.blueprint.weights.values()
  shapes = {spec.shape for spec in weights if len(spec.layers or ()) > 1 and len(spec.shape) > 1}
  loops = (one.equation for one in _operations(variant.trace, 'scan') if not one.is_local)
  # Whatever else a loop gives has a leading axis of its turns.
  if shapes and not any(result.aval.shape in shapes for loop in loops for result in loop.outvars):
    raise Mismatch("No loop hands a layer's weights to its next turn.")


def pipes(variant: Variant) -> None:
  ticks = variant.program.blueprint.pipeline.ticks
  loops = (one.equation for one in _operations(variant.trace, 'scan'))
  bodies = (loop.params['jaxpr'].jaxpr for loop in loops if loop.params['length'] == ticks)
  sends = (one.equation for body in bodies for one in _operations(body, 'ppermute'))
  if not any(PIPELINE in send.params['axis_name'] for send in sends):
    raise Mismatch(f'No loop of {ticks} ticks hands activations from stage to stage.')


def chunks_tokens(variant: Variant) -> None:
  most, top_k = variant.knobs['MOE_CHUNK_TOKENS'], variant.knobs['EXPERTS_PER_TOKEN']
  if not any(len(one) == 2 and one[0] <= most and one[1] == top_k for one in _chunks(variant)):
    raise Mismatch(f'No loop takes the routes of {most} tokens or fewer at a time.')


def chunks_experts(variant: Variant) -> None:
  most = variant.knobs['MOE_CHUNK_EXPERTS']
  if not any(len(one) == 3 and one[0] == most for one in _chunks(variant)):
    raise Mismatch(f'No loop takes {most} experts at a time.')


def rounds_operands(variant: Variant) -> None:
  dtype = variant.knobs['MATMUL_DTYPE']
  casts = _operations(variant.trace, 'convert_element_type')
  narrow = [one for one in casts if one.equation.params['new_dtype'] == dtype]
  wanted = {False: 'dense matmul'}
  wanted |= {True: "experts' matmul"} if variant.program.blueprint.routers else {}
  for is_of_experts, what in wanted.items():
    if not any(('/dispatch' in one.scope) == is_of_experts for one in narrow):
      raise Mismatch(f'No {what} takes {dtype}.')


def _chunks(variant: Variant) -> Iterator[tuple[int, ...]]:
  """The shape of what each turn takes, for a device's own loops of several turns."""
  for loop, is_local, _ in _operations(variant.trace, 'scan'):
    if is_local and (turns := loop.params['length']) > 1:
      yield from (x.aval.shape[1:] for x in loop.invars if x.aval.shape[:1] == (turns,))


def _operations(
  jaxpr: Any, primitive: str | None = None, is_local: bool = False, scope: str = ''
) -> Iterator[_Operation]:
  for equation in jaxpr.eqns:
    name, place = equation.primitive.name, f'{scope}/{equation.source_info.name_stack}'
    if primitive in (None, name):
      yield _Operation(equation, is_local, place)
    for inner in core.jaxprs_in_params(equation.params):
      yield from _operations(inner, primitive, is_local or name == 'shard_map', place)
