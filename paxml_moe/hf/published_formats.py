"""For FROZEN_DTYPE=published: the format in which a Hugging Face model stores each matrix."""

import collections
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from paxml_moe.errors import UserError
from paxml_moe.hf.mapping import TensorLayout
from paxml_moe.hf.quantization_config import QuantizationConfig
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.kernels.block_formats import BlockFormat
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger('paxml_moe.hf')


def stored_format(placement: TensorLayout, tensor: Tensor) -> BlockFormat | None:
  """The format in which the placement's weights can hold the tensor unchanged, if there is one."""
  # Our blocks run along the inputs.
  if tensor.coding is None or (placement.rule.layout == 'out_in') == tensor.coding.is_transposed:
    return None
  return _fitted(placement, tensor.coding.format)


def likely_format(
  placement: TensorLayout, stored_as: str, config: QuantizationConfig, index: Collection[str]
) -> BlockFormat | None:
  """`stored_format`, as far as the config tells, and the names of all tensors if they are known."""
  name, module = placement.name, placement.name.removesuffix('.weight')
  scales = (f'{name}_scale', f'{name}_scale_inv', f'{module}.scale')
  if name in index and not any(one in index for one in scales):
    return None
  nested = f'language_model.{module}', module.replace('model.', 'model.language_model.', 1)
  return _fitted(placement, config.format_for((module, stored_as.removesuffix('.weight'), *nested)))


def by_path(
  placements: Iterable[TensorLayout], format_of: Callable[[TensorLayout], BlockFormat | None]
) -> dict[str, BlockFormat]:
  """The format of each array whose layers and experts all have the same one."""
  found = collections.defaultdict(set)
  for placement in placements:
    format = format_of(placement) if placement.parts[0].spec.matrix else None
    for part in placement.parts:
      found[part.path].add(format)
  return {path: first for path, (first, *others) in found.items() if first and not others}


def check(placements: Sequence[TensorLayout], tensors: Mapping[str, Tensor], model: str) -> None:
  """Raises unless each weight that keeps a published format has its tensors' format."""
  specs = [part.spec for placement in placements for part in placement.parts]
  if not any(spec.quantized and spec.quantized.is_published for spec in specs):
    return
  unpacked = []
  for placement in placements:
    tensor = tensors[placement.name]
    for spec in (part.spec for part in placement.parts):
      if spec.quantized and spec.quantized != (found := stored_format(placement, tensor)):
        raise UserError(
          f'FROZEN_DTYPE=published took the tensor {tensor.stored_as} of {model} to be '
          f'{spec.quantized}, from the config, but it is {found or "not stored so"}. In a folder, '
          f'the files themselves decide: name the one that `hf download {model}` prints.'
        )
    # What stays in float32, such as a router or a layer that trains, loses nothing.
    first = placement.parts[0].spec
    if tensor.coding and not first.quantized and first.dtype != 'float32':
      unpacked.append(tensor.stored_as)
  if unpacked:
    _log.warning(
      'These quantized tensors are held unpacked, in bfloat16: %s. A matrix stays packed only if '
      'it has one format in all layers of its kind. Embeddings, upcycled MLPs and blocks that run '
      'along the outputs are always unpacked.',
      first_few(unpacked, most=4),
    )


def _fitted(placement: TensorLayout, format: BlockFormat | None) -> BlockFormat | None:
  return format and placement.parts[0].spec.quantized_as(format).quantized
