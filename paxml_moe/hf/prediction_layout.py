"""The tensor names of a family's multi-token-prediction (MTP) layers.

Some families number them on from the model's last layer. We call those `model.layers.+0`, `+1` and
so on, so that the names stay valid when NUM_LAYERS changes.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from paxml_moe.hf.mapping import Rule, linear, norm, under

_LAYER = re.compile(r'(?<=^model\.layers\.)\+?\d+(?=\.)')
_DEPTH = re.compile(r'model\.layers\.\+(\d+)\.|(?:model\.)?mtp\.(?:(?:layers\.)?(\d+)\.)?')


@dataclasses.dataclass(frozen=True)
class PredictionLayout:
  """The names of a family's MTP tensors.

  If only `fields` is given, the layers are never loaded, but exports copy them from the base model.

  Attributes:
    fields: The config fields that describe the MTP layers. The first is their number.
      There are none if the family publishes no MTP layers.
    block: The module name of an MTP layer's transformer block. `{depth}` counts from 0.
    parts: The module name for each other child of a `PredictionLayer`. It may start with `{block}`.
    copies: Maps each tensor that duplicates the model's embedding or head to the original's name.
    most: The largest number of MTP layers that the format can name.
  """

  fields: tuple[str, ...]
  block: str = ''
  parts: Mapping[str, str] = dataclasses.field(default_factory=dict)
  copies: Mapping[str, str] = dataclasses.field(default_factory=dict)
  most: int = 0

  def rules(self, block: Sequence[Rule]) -> list[Rule]:
    rules: list[Rule] = []
    for depth in range(self.most):
      rules += under(self._at('{block}', depth), f'mtp_{depth}.stack.layers.0', block)
      for ours, theirs in self.parts.items():
        rule = linear if ours == 'projection' else norm
        rules += rule(self._at(theirs, depth), f'mtp_{depth}.{ours}')
    return rules

  def copies_at(self, depth: int) -> dict[str, str]:
    return {self._at(name, depth): table for name, table in self.copies.items()}

  def our_name(self, name: str, layers: int, count: int) -> str:
    """Renumbers a stored tensor if it is in the `count` MTP layers after the model's `layers`."""
    number = _LAYER.search(name) if '+' in self.block else None
    is_mtp = number and (depth := int(number[0]) - layers) in range(count)
    return _LAYER.sub(f'+{depth}', name) if is_mtp else name

  def depths_in(self, names: Collection[str]) -> int:
    """The number of MTP layers in these tensors. A block without its projection does not count."""
    depth, found = 0, set(map(depth_of, names))
    projection = self.parts.get('projection')
    while depth in found and (not projection or f'{self._at(projection, depth)}.weight' in names):
      depth += 1
    return depth

  def _at(self, name: str, depth: int) -> str:
    return name.format(block=self.block.format(depth=depth))


def depth_of(name: str) -> int | None:
  """A tensor's MTP depth, from 0. None for a tensor of the model itself."""
  match = _DEPTH.match(name)
  return match and int(match[1] or match[2] or 0)


def published_name(name: str, layers: int) -> str:
  return _LAYER.sub(lambda number: str(int(number[0]) + layers * ('+' in number[0])), name)
