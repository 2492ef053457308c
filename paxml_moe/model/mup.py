"""muP, the maximal-update parametrization, worked out from the weights' recorded shapes and axes.

With r the ratio of a weight's fan-in to its fan-in in the base model:

  weight                              initial std     AdamW's rate
  embeddings, gains, biases           as at the base  as at the base
  hidden matrices, experts            / sqrt(r)       / r
  readouts: output head, routers      / r             / r

This form of muP has no multipliers in the forward pass, so the model computes the same function of
its weights as without it, and exports as usual.
"""

import dataclasses
import math
import re
from collections.abc import Mapping

import jax

from paxml_moe.errors import UserError, check_range
from paxml_moe.templates import Template
from paxml_moe.weights import Constant, Normal, ScaledNormal, WeightSpec

Specs = Mapping[str, WeightSpec]
_FINAL_NORM = re.compile(r'(^|\.)final_norm\.(gain|bias)$')


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class MuP:
  """The base model, whose learning rate and initialization carry over to this one.

  Attributes:
    base_dims: Its width D.
    base_tpl: The base model itself. None means that all widths are in proportion to D.
  """

  base_dims: int
  base_tpl: Template | None = None

  def __post_init__(self) -> None:
    check_range('MUP_BASE_DIMS', self.base_dims, at_least=1)

  def applied(self, weights: Specs, width: int, base: Specs | None) -> dict[str, WeightSpec]:
    """The weights with muP's initializers and `width_ratios`. `base` has those of `base_tpl`."""
    if base is not None and (odd := sorted(weights.keys() ^ base.keys())):
      raise UserError(f'MUP_BASE_DIMS may change only widths, but only one model has {odd[0]}.')

    def ratio(path: str, dims: tuple[int, ...]) -> float:
      if base is None:
        return width / self.base_dims
      return math.prod(weights[path].shape[dim] / base[path].shape[dim] for dim in dims)

    scaled = dict(weights)
    for path, spec in weights.items():
      if spec.role == 'buffer':
        continue
      if spec.matrix:
        fan_in, fan_out = (ratio(path, dims) for dims in spec.matrix)
        scaled[path] = _scaled(path, spec, (fan_in, fan_out), power=0.5)
      elif _is_readout(spec):
        scaled[path] = _scaled(path, spec, (ratio(path, (spec.axes.index('embed'),)), 1), power=1)
      elif spec.decays and not (spec.is_table or path.endswith('_conv')):
        raise UserError(
          f'MUP_BASE_DIMS cannot tell which dimensions of {path} are its inputs. Build it with '
          '`Linear`, or declare it with `matrix=(inputs, outputs)`.'
        )
    if not any('vocab' in spec.axes and _is_readout(spec) for spec in weights.values()):
      scaled |= _for_tied_head(weights, width / self.base_dims)
    return scaled


def _is_readout(spec: WeightSpec) -> bool:
  """Whether it projects the model's width to a fixed number of logits, as a router does."""
  if spec.axes in (('vocab', 'embed'), (None, 'embed')):
    return isinstance(spec.init, ScaledNormal)  # Otherwise its rows are looked up.
  return spec.axes in (('embed', 'expert_scores'), ('embed', None))


def _scaled(path: str, spec: WeightSpec, ratios: tuple[float, float], power: float) -> WeightSpec:
  """The weight with an initial std of the base model's, over its fan-in ratio to this power."""
  if isinstance(init := spec.init, Normal):
    if isinstance(init, ScaledNormal) and init.follows_fan_in:
      power -= 0.5
    init = Normal(init.std / ratios[0] ** power)
  elif init != Constant(0):
    raise UserError(f'MUP_BASE_DIMS cannot scale the initializer of {path}. Use `scaled_normal`.')
  return dataclasses.replace(spec, init=init, width_ratios=ratios)


def _for_tied_head(weights: Specs, ratio: float) -> dict[str, WeightSpec]:
  """Divides the logits by `ratio` through the final norm, since the table is the embedding too."""
  norms = {path: spec for path, spec in weights.items() if _FINAL_NORM.search(path)}
  if not any(path.endswith('gain') for path in norms):
    raise UserError(
      'MUP_BASE_DIMS scales a tied output head by the gain of the final norm, and this model has '
      'none. Set TIE_EMBEDDINGS=False.'
    )
  scaled = {}
  for path, spec in norms.items():
    if not isinstance(init := spec.init, Constant):
      raise UserError(f'MUP_BASE_DIMS cannot scale the initializer of {path}. Use `Constant`.')
    if path.endswith('gain'):  # It starts at 1, though a norm may store it with an offset.
      init = Constant(init.value + (1 / ratio - 1))
    scaled[path] = dataclasses.replace(spec, init=init, width_ratios=(ratio, 1))
  return scaled
