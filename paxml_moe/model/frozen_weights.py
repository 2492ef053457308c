"""FROZEN_DTYPE: how the matrices of a LoRA base, a teacher or a reference are held."""

import collections
import logging
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from paxml_moe.errors import check_choice
from paxml_moe.kernels import block_formats
from paxml_moe.kernels.block_formats import BlockFormat
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import WeightSource
from paxml_moe.model.weight_names import in_any_layer
from paxml_moe.utils.formatting import first_few, format_bytes
from paxml_moe.weights import WeightSpec

_log = logging.getLogger(__name__)

PLAIN = ('bfloat16', 'float32')
PUBLISHED = 'published'


def held_as(
  dtype: str, blueprint: Blueprint, paths: Collection[str], source: WeightSource | None
) -> Blueprint:
  """The blueprint with the matrices among `paths` held as FROZEN_DTYPE says.

  Routers, norms and biases stay in float32. Beside quantized matrices, the embedding and the head
  are in bfloat16.
  """
  check_choice('FROZEN_DTYPE', dtype, (*PLAIN, *block_formats.BY_NAME, PUBLISHED))
  if dtype in PLAIN or not paths:
    return blueprint.with_matrices_in(dtype, paths)
  if dtype == PUBLISHED:
    formats = stored_formats(source, blueprint.without(blueprint.weights.keys() - {*paths}))
  elif dtype == 'nf4':
    formats = _nf4_formats({path: blueprint.weights[path] for path in paths})
  else:
    formats = dict.fromkeys(paths, block_formats.INT8)
  return blueprint.quantized_as(formats).with_matrices_in('bfloat16', paths)


def _nf4_formats(specs: Mapping[str, WeightSpec]) -> dict[str, BlockFormat]:
  """In an MoE, only the routed experts take nf4, and the other matrices int8.

  Every token passes through those others. In Granite they are 6% of the weights, but would cause
  half of nf4's rise in loss.
  """
  experts = [path for path, spec in specs.items() if spec.matrix and 'experts' in spec.axes]
  formats = dict.fromkeys(specs, block_formats.INT8)
  for path in experts or specs:
    in_bfloat16 = specs[path].cast == jnp.bfloat16
    formats[path] = block_formats.NF4_OF_BFLOAT16 if in_bfloat16 else block_formats.NF4
  return formats


def stored_formats(source: WeightSource | None, blueprint: Blueprint) -> dict[str, BlockFormat]:
  """The format of each matrix that the source has quantized already, from its own such method."""
  find = getattr(source, 'stored_formats', None)
  return find(blueprint) if find else {}


def log_formats(dtype: str, blueprint: Blueprint, source: WeightSource | None) -> None:
  """Says what is quantized in a model that `held_as` has returned."""
  if any(spec.quantized for spec in blueprint.weights.values()):
    _log.info('Holding the weights (%s) as: %s.', source or 'random', _describe(blueprint))
  elif dtype == PUBLISHED:  # No error: one setting serves a base, a teacher and --mini's stand-ins.
    _log.warning(
      'FROZEN_DTYPE=published finds no FP8, MXFP4, NVFP4 or int4 matrices to keep in these '
      'weights: %s. They are held in bfloat16. To quantize them on loading, choose int8 or nf4.',
      source or 'random',
    )


def _describe(blueprint: Blueprint) -> str:
  """The size of the weights in each format, with the names of those that are quantized."""
  sizes, names = collections.Counter[str](), collections.defaultdict(set)
  for path, spec in blueprint.weights.items():
    dtype = np.dtype(spec.held.dtype)
    kind = spec.quantized.name if spec.quantized else dtype.name
    sizes[kind] += spec.held.size * dtype.itemsize
    if spec.quantized:
      names[kind].add(in_any_layer(path).rpartition('*.')[2].removesuffix('.kernel'))
  return '; '.join(
    f'{format_bytes(size)} in {kind}' + f' ({first_few(sorted(names[kind]))})' * bool(names[kind])
    for kind, size in sizes.most_common()
  )
