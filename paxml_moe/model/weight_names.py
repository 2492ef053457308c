"""Per-layer weight names, which do not depend on how layers are stacked into arrays for a scan.

The array at the path `stack.stage_0.block_1.mixer.query.kernel` holds the weights that are named
`layers.1.mixer.query.kernel`, `layers.3.mixer.query.kernel` and so on. The names in any stack but
the main one start with that stack's path. Outside a stack, a weight's name is its path.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping

FROZEN_MODELS = 'frozen_models.'  # The path prefix of a teacher's or reference model's weights.
_MAIN_STACK = 'stack.'
_BLOCK = re.compile(r'((?:.*\.)?)stage_(\d+)\.block_(\d+)\.')

Shape = tuple[int, ...]
Location = tuple[str, tuple[int, ...]]
"""(key, indices) of one layer's weight, `arrays[key][indices]`. An unstacked one has no indices."""


@dataclasses.dataclass(frozen=True)
class Folding:
  """Which layers each stacked array holds.

  Attributes:
    blocks: For each block's path prefix, the indices of its layers within their own `Stack`.
  """

  blocks: Mapping[str, tuple[int, ...]]

  @classmethod
  def of_arrays(cls, shapes: Mapping[str, Shape]) -> 'Folding':
    """Infers the stacking from the paths and shapes of stored arrays."""
    stages: dict[tuple[str, int], dict[int, int]] = collections.defaultdict(dict)
    for path, shape in shapes.items():
      if match := _BLOCK.match(path):
        stages[match[1], int(match[2])][int(match[3])] = shape[0]
    blocks, ends = {}, collections.Counter[str]()
    for (stack, stage), times in sorted(stages.items()):
      first, period = ends[stack], max(times) + 1
      ends[stack] += period * max(times.values())
      for block in times:
        layers = range(first + block, ends[stack], period)
        blocks[f'{stack}stage_{stage}.block_{block}.'] = tuple(layers)
    return cls(blocks)

  def names(self, key: str, shape: Shape) -> list[str]:
    """The name of each layer in a stacked array, or just `key` if the array is not stacked.

    `key` is a weight's path, or contains one, as the keys of optimizer state do.
    """
    prefix = max((path for path in self.blocks if f'.{path}' in f'.{key}'), key=len, default=None)
    if prefix is None or shape[:1] != (len(self.blocks[prefix]),):
      return [key]
    stack = '' if _stack_of(prefix) == self._stacks[0] else _stack_of(prefix)
    return [key.replace(prefix, f'{stack}layers.{layer}.', 1) for layer in self.blocks[prefix]]

  def locations(self, shapes: Mapping[str, Shape]) -> dict[str, Location]:
    """Maps each per-layer name to its place in the arrays that have these shapes."""
    return {
      name: (key, () if name == key else (index,))
      for key, shape in shapes.items()
      for index, name in enumerate(self.names(key, shape))
    }

  def shapes_by_name(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Converts the shapes of stacked arrays, by path, to per-layer shapes, by name."""
    return {name: shapes[key][len(at) :] for name, (key, at) in self.locations(shapes).items()}

  def numbered_through(self) -> dict[str, tuple[int, ...]]:
    """Like `blocks`, but each stack's layer indices continue from those of the previous stack."""
    numbered: dict[str, tuple[int, ...]] = {}
    for stack in self._stacks:
      first = sum(map(len, numbered.values()))
      for prefix, layers in self.blocks.items():
        if _stack_of(prefix) == stack:
          numbered[prefix] = tuple(first + layer for layer in layers)
    return numbered

  @functools.cached_property
  def _stacks(self) -> list[str]:
    """The stacks' path prefixes. The main stack's comes first."""
    found = set(map(_stack_of, self.blocks))
    return sorted(found, key=lambda key: (key.startswith(FROZEN_MODELS), key != _MAIN_STACK, key))


def in_any_layer(path: str) -> str:
  """Turns a stacked array's path into a glob for that weight in any layer: 'layers.*.ffn.up'."""
  return _BLOCK.sub(lambda match: f'{match[1].removeprefix(_MAIN_STACK)}layers.*.', path)


def _stack_of(prefix: str) -> str:
  return ''.join(f'{name}.' for name in prefix.split('.')[:-3])
