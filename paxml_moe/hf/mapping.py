"""Maps our weights to Hugging Face tensors. The same rules serve for import and for export."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.weight_names import Shape
from paxml_moe.weights import WeightSpec

EMBEDDING, HEAD = 'model.embed_tokens.weight', 'lm_head.weight'


@dataclasses.dataclass(frozen=True)
class Rule:
  """How one Hugging Face tensor is made of our weights. It applies if the model has them all.

  Attributes:
    name: The tensor's name. `{layer}` stands for a layer's index. With `{expert}`, there is one
      tensor for each index along the weights' first axis.
    weights: Our weights' names, as `Blueprint.layer_names` gives them. Several weights are
      concatenated along their output dimension.
    layout: 'same' keeps the weight's shape, and 'flat' makes a vector. 'in_out' makes a matrix
      [inputs, outputs], and 'out_in' its transpose. The inputs are the dimensions that
      `WeightSpec.matrix` names, or else the first dimension.
    per_head_of: Interleaves the weights head by head. The number of heads is the size of this
      weight's first output axis.
    reshape: Maps the shape that `layout` gives to the tensor's stored shape.
    when: Further weights that the model must have for the rule to apply.
  """

  name: str
  weights: tuple[str, ...]
  layout: Literal['same', 'flat', 'in_out', 'out_in'] = 'same'
  per_head_of: str | None = None
  reshape: Callable[[Shape], Shape] | None = None
  when: tuple[str, ...] = ()

  def _renamed(self, theirs: Callable[[str], str], ours: Callable[[str], str]) -> 'Rule':
    return dataclasses.replace(
      self,
      name=theirs(self.name),
      weights=tuple(map(ours, self.weights)),
      per_head_of=self.per_head_of and ours(self.per_head_of),
      when=tuple(map(ours, self.when)),
    )


def same(name: str, weight: str) -> list[Rule]:
  return [Rule(name, (weight,))]


def norm(name: str, layer: str) -> list[Rule]:
  return same(f'{name}.weight', f'{layer}.gain')


def linear(name: str, *layers: str, per_head: bool | str = False) -> list[Rule]:
  """The rules for a `torch.nn.Linear` that concatenates the outputs of our `layers`.

  `per_head` interleaves them head by head. True takes the number of heads from the first layer, and
  a name takes it from that layer.
  """
  heads = f'{layers[0] if per_head is True else per_head}.kernel' if per_head else None
  return [
    Rule(f'{name}.weight', tuple(f'{layer}.kernel' for layer in layers), 'out_in', heads),
    Rule(f'{name}.bias', tuple(f'{layer}.bias' for layer in layers), 'flat', heads),
  ]


def convolution(name: str, *layers: str) -> list[Rule]:
  """The rules for a depthwise `torch.nn.Conv1d` over the concatenated outputs of our `layers`."""
  taps = tuple(f'{layer}_conv' for layer in layers)
  return [
    Rule(f'{name}.weight', taps, 'out_in', reshape=lambda shape: (shape[0], 1, shape[1])),
    Rule(f'{name}.bias', tuple(f'{layer}_conv_bias' for layer in layers), 'flat'),
  ]


def under(theirs: str, ours: str, *rules: Iterable[Rule], when: str | None = None) -> list[Rule]:
  """Prefixes the tensor names with `theirs`, and our weights' names with `ours`. '' adds none."""
  theirs, ours, needed = theirs and f'{theirs}.', ours and f'{ours}.', (when,) if when else ()
  guarded = (dataclasses.replace(rule, when=rule.when + needed) for rule in itertools.chain(*rules))
  return [rule._renamed(lambda name: theirs + name, lambda name: ours + name) for rule in guarded]


class Part(NamedTuple):
  """The slice of one of our weights that a Hugging Face tensor holds."""

  path: str
  indices: tuple[int, ...]  # Indices into the weight's layer and expert axes, if it has them.
  spec: WeightSpec

  @property
  def shape(self) -> Shape:
    return self.spec.stacked_shape[len(self.indices) :]


@dataclasses.dataclass(frozen=True)
class TensorLayout:
  """One Hugging Face tensor of a particular model, with the slices of our weights that it holds."""

  name: str
  rule: Rule
  parts: tuple[Part, ...]
  heads: int

  @property
  def shape(self) -> Shape:
    stacked, inputs, outputs = self.sizes
    shape = {
      'same': self.parts[0].shape,
      'flat': (sum(outputs),),
      'in_out': (*stacked, inputs, sum(outputs)),
      'out_in': (*stacked, sum(outputs), inputs),
    }[self.rule.layout]
    return shape if self.rule.reshape is None else self.rule.reshape(shape)

  def views(self, tensor: np.ndarray) -> list[np.ndarray]:
    """Splits the tensor into a writable view for each part, in the element order of our weight."""
    stacked, inputs, _ = self.sizes
    if self.rule.layout == 'out_in':
      return self.split(np.moveaxis(tensor.reshape(*stacked, self.heads, -1, inputs), -1, -3))
    return self.split(tensor.reshape(*stacked, inputs, self.heads, -1))

  def split(self, outputs: np.ndarray) -> list[np.ndarray]:
    """Splits an array [..., heads, outputs per head] into a view for each part."""
    return np.split(outputs, np.cumsum(self.sizes[2][:-1], dtype=int) // self.heads, axis=-1)

  @property
  def sizes(self) -> tuple[Shape, int, list[int]]:
    """Returns the leading (expert) dimensions, the input size, and each part's output size."""
    sizes = [math.prod(part.shape) for part in self.parts]
    if self.rule.layout in ('same', 'flat'):
      return (), 1, sizes
    spec = self.parts[0].spec
    dims = spec.matrix[0] if spec.matrix else (0,)
    stacked = spec.shape[len(spec.shape) - len(self.parts[0].shape) : dims[0]]
    inputs = math.prod(spec.shape[dim] for dim in dims)
    return stacked, inputs, [size // (math.prod(stacked) * inputs) for size in sizes]


def place(
  rules: Sequence[Rule], blueprint: Blueprint, present: Container[str] = (), partial: bool = False
) -> list[TensorLayout]:
  """Applies the rules to a model, and returns tensors that together hold each weight exactly once.

  If several rules match a weight, the first whose tensor name is in `present` wins, or else the
  first of all. A weight that no rule matches is an error, unless `partial` is set.
  """
  parts = {
    name: Part(path, indices, blueprint.weights[path])
    for name, (path, indices) in blueprint.locations.items()
  }
  layers = sum(map(len, blueprint.stacks.values()))
  fitting = [
    rule for rule in _for_each_layer(rules, layers) if parts.keys() >= {*rule.weights, *rule.when}
  ]
  placements: list[TensorLayout] = []
  unplaced = dict(parts)
  for rule in sorted(fitting, key=lambda rule: rule.name.format(expert=0) not in present):
    if unplaced.keys() >= set(rule.weights):
      heads = parts[rule.per_head_of].shape[1] if rule.per_head_of else 1
      placements += _for_each_expert(rule, [unplaced.pop(name) for name in rule.weights], heads)
  if unplaced and not partial:
    raise UserError(
      f"The model has the weight {next(iter(unplaced))}, and this family's published tensors have "
      'no place for it.'
    )
  return placements


def _for_each_layer(rules: Sequence[Rule], layers: int) -> Iterator[Rule]:
  yield from (rule for rule in rules if '{layer}' not in rule.name)
  for layer in range(layers):
    fill = operator.methodcaller('replace', '{layer}', str(layer))
    yield from (rule._renamed(fill, fill) for rule in rules if '{layer}' in rule.name)


def _for_each_expert(rule: Rule, parts: list[Part], heads: int) -> Iterator[TensorLayout]:
  if '{expert}' not in rule.name:
    yield TensorLayout(rule.name, rule, tuple(parts), heads)
    return
  for expert in range(parts[0].shape[0]):
    own = tuple(part._replace(indices=(*part.indices, expert)) for part in parts)
    yield TensorLayout(rule.name.format(expert=expert), rule, own, heads)
