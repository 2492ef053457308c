"""Gathers a device's experts from their stored sharding, with as few copies as can be."""

import jax

from paxml_moe.sharding import Stored
from paxml_moe.sharding.axes import mesh_size

_FEWEST_TO_REGROUP = 16  # Regrouping among n devices adds 1 / n to the traffic.


class Transposed(Stored):
  """Matrices [E, F, D], gathered, whose value is [E, D, F]."""


def gathered(weight: Stored) -> Stored:
  """Inside `per_shard`: the weight, spread over no axis."""
  if not any(weight.spread):
    return weight
  nowhere = ((),) * len(weight.spread)
  (dim, names), *others = [(dim, names) for dim, names in enumerate(weight.spread) if names]
  devices = mesh_size(names)
  if not others and devices >= _FEWEST_TO_REGROUP and len(weight.value) % devices == 0:
    # A gather along any axis but the first is followed by a copy of its result. So each device
    # first trades its small piece of all the experts for a few whole ones.
    few = jax.lax.all_to_all(weight.value, names, split_axis=0, concat_axis=dim, tiled=True)
    return weight.replace(value=jax.lax.all_gather(few, names, tiled=True), spread=nowhere)
  if (dim, weight.axes[-1]) == (2, 'embed'):
    # A TPU gathers along the last axis by transposing the whole weight. So transpose the piece.
    first, second, third = weight.spread
    piece = weight.replace(value=weight.value.mT, spread=(first, third, second))
    return Transposed(piece.gather(), weight.split, nowhere, weight.axes, weight.name)
  return weight.replace(value=weight.gather(), spread=nowhere)
