"""Optimizers, as settings that make an optax transformation for a given set of weights."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import optax

from paxml_moe.errors import UserError
from paxml_moe.weights import WeightSpec

_log = logging.getLogger(__name__)
# With a beta above this, one step's decay is less than bfloat16's precision, so rounding undoes it.
_SLOWEST_DECAY_IN_BFLOAT16 = 1 - 2**-7

Specs = Mapping[str, WeightSpec]


@dataclasses.dataclass(frozen=True)
class Optimizer:
  """Turns gradients into an update, which is scaled by the learning rate and subtracted.

  Attributes:
    weight_decay: Decoupled weight decay. It applies to matrices, and not to biases.
  """

  weight_decay: float = 0.0

  def transformation(self, specs: Specs) -> optax.GradientTransformation:
    decays = {path: spec.decays for path, spec in specs.items()}
    # muP's factors leave weight decay alone, so that it forgets at the same pace at every width.
    factors = {path: self.mup_factor(spec) for path, spec in specs.items() if spec.width_ratios}
    direction = _times(factors, self.direction(specs))
    return optax.chain(direction, optax.add_decayed_weights(self.weight_decay, decays))

  def direction(self, specs: Specs) -> optax.GradientTransformation:
    raise NotImplementedError

  def mup_factor(self, spec: WeightSpec) -> float:
    """What muP multiplies the `direction` of a weight by, given its `width_ratios`."""
    raise UserError(
      f'MUP_BASE_DIMS has no rule for {type(self).__name__}. Use adamw, adafactor or muon.'
    )


@dataclasses.dataclass(frozen=True)
class Sgd(Optimizer):
  momentum: float = 0.0

  def direction(self, specs: Specs) -> optax.GradientTransformation:
    return optax.trace(self.momentum) if self.momentum else optax.identity()


@dataclasses.dataclass(frozen=True)
class AdamW(Optimizer):
  beta1: float = 0.9
  beta2: float = 0.95
  epsilon: float = 1e-8
  moment_dtype: Literal['float32', 'bfloat16'] = 'float32'
  _: dataclasses.KW_ONLY
  second_moment_dtype: Literal['float32', 'bfloat16'] | None = None

  def __post_init__(self) -> None:
    for name in ('beta1', 'beta2', 'momentum'):
      if self._dtype_for(name) != self._wanted_for(name):
        decay = getattr(self, name)
        _log.warning('With %s=%s a moment cannot decay in bfloat16, so it is float32.', name, decay)

  def direction(self, specs: Specs) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(self.beta1, self.beta2, self.epsilon)
    return _stored_as(self._dtype_for('beta1'), self._dtype_for('beta2'), adam)

  def mup_factor(self, spec: WeightSpec) -> float:
    return _over_fan_in(spec)

  def _wanted_for(self, decay: str) -> str:
    return (decay == 'beta2' and self.second_moment_dtype) or self.moment_dtype

  def _dtype_for(self, decay: str) -> str:
    """The storage dtype of a moment. `decay` names its decay rate, such as 'beta1'."""
    is_too_slow = getattr(self, decay, 0) > _SLOWEST_DECAY_IN_BFLOAT16
    return 'float32' if is_too_slow else self._wanted_for(decay)


@dataclasses.dataclass(frozen=True)
class Adafactor(Optimizer):
  """Keeps a row and a column of second moments for each large matrix, and no first moment."""

  decay_rate: float = 0.8
  max_update_rms: float = 1.0

  def direction(self, specs: Specs) -> optax.GradientTransformation:
    factored = optax.scale_by_factored_rms(decay_rate=self.decay_rate)
    clip = optax.clip_by_block_rms(self.max_update_rms)
    return _for_each_layer(specs, optax.chain(factored, clip))

  def mup_factor(self, spec: WeightSpec) -> float:
    return _over_fan_in(spec)


@dataclasses.dataclass(frozen=True)
class Muon(AdamW):
  """Orthogonalized momentum for weight matrices and LoRA factors, and AdamW for other weights.

  Updates are scaled to an RMS of 0.2, about AdamW's, so that both can use the same learning rate
  and weight decay.
  """

  momentum: float = 0.95
  newton_schulz_steps: int = 5

  def direction(self, specs: Specs) -> optax.GradientTransformation:
    def dimension_numbers(sides: Any, is_stacked: bool) -> Any:
      inputs, outputs = ([dim + is_stacked for dim in dims] for dims in sides)
      return optax.contrib.MuonDimensionNumbers(inputs, outputs)

    matrices = {
      path: dimension_numbers(sides, spec.layers is not None)
      for path, spec in specs.items()
      if (sides := spec.matrix or spec.factor)
    }
    labels = {path: 'muon' if path in matrices else 'adam' for path in specs}
    muon = optax.contrib.muon(
      learning_rate=-1.0,  # Cancels optax's sign flip. `train_step` applies the learning rate.
      ns_steps=self.newton_schulz_steps,
      beta=self.momentum,
      mu_dtype=self._dtype_for('momentum'),
      consistent_rms=0.2,
      muon_weight_dimension_numbers=lambda tree: {
        path: matrices.get(path, leaf) for path, leaf in tree.items()
      },
    )
    return optax.partition({'muon': muon, 'adam': super().direction(specs)}, labels)

  def mup_factor(self, spec: WeightSpec) -> float:
    """An update's spectral norm is 0.2 sqrt(its longer side). muP wants it as sqrt(out / in)."""
    if not (spec.matrix and spec.width_ratios):
      return super().mup_factor(spec)
    inputs, outputs = (math.prod(spec.shape[dim] for dim in dims) for dims in spec.matrix)
    fan_in, fan_out = spec.width_ratios
    longer_side = max(inputs, outputs) / max(inputs / fan_in, outputs / fan_out)
    return math.sqrt(fan_out / fan_in / longer_side)


def _over_fan_in(spec: WeightSpec) -> float:
  """muP's factor for updates whose entries have a fixed size, and so add up over the fan-in."""
  return 1 / spec.width_ratios[0] if spec.width_ratios else 1.0


def _times(factors: Mapping[str, float], inner: Any) -> optax.GradientTransformation:
  """Multiplies some of `inner`'s updates. Unlike a chain, it adds no state to a checkpoint."""

  def update(gradients: Any, state: Any, weights: Any = None) -> Any:
    updates, state = inner.update(gradients, state, weights)
    scaled = {path: updates[path] * factor for path, factor in factors.items() if factor != 1}
    return updates | scaled, state

  return optax.GradientTransformation(inner.init, update)


def _stored_as(first: str, second: str, adam: Any) -> optax.GradientTransformation:
  """Keeps Adam's two moments in these dtypes, and still computes in float32."""

  def cast(state: Any, first: str, second: str) -> Any:
    return state._replace(mu=optax.tree.cast(state.mu, first), nu=optax.tree.cast(state.nu, second))

  def update(gradients: Any, state: Any, weights: Any = None) -> Any:
    updates, state = adam.update(gradients, cast(state, 'float32', 'float32'), weights)
    return updates, cast(state, first, second)

  return optax.GradientTransformation(
    lambda weights: cast(adam.init(weights), first, second), update
  )


def _for_each_layer(specs: Specs, inner: Any) -> optax.GradientTransformation:
  """Applies `inner` separately to each layer of a weight that is stacked as [layers, ...]."""

  def on(path: str, fn: Any) -> Any:
    return fn if specs[path].layers is None else jax.vmap(fn)

  def init(weights: Any) -> Any:
    return {path: on(path, inner.init)(weights[path]) for path in specs}

  def update(gradients: Any, state: Any, weights: Any = None) -> Any:
    pairs = {
      path: on(path, inner.update)(gradients[path], state[path], weights[path]) for path in specs
    }
    return tuple({path: pair[part] for path, pair in pairs.items()} for part in range(2))

  return optax.GradientTransformation(init, update)
