"""FROZEN_DTYPE: how the matrices of a LoRA base, a teacher or a reference are held."""

from collections.abc import Collection

from paxml_moe import block_formats
from paxml_moe.errors import check_choice
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import WeightSource

PLAIN = ('bfloat16', 'float32')


def held_as(
  dtype: str, blueprint: Blueprint, paths: Collection[str], source: WeightSource | None
) -> Blueprint:
  """The blueprint with the matrices among `paths` held as FROZEN_DTYPE says.

  Routers, norms and biases stay in float32. Beside quantized matrices, the embedding and the head
  are in bfloat16.
  """
  check_choice('FROZEN_DTYPE', dtype, (*PLAIN, *block_formats.BY_NAME))
  if dtype in PLAIN:
    return blueprint.with_matrices_in(dtype, paths)
  formats = dict.fromkeys(paths, block_formats.BY_NAME[dtype])
  return blueprint.quantized_as(formats).with_matrices_in('bfloat16', paths)
