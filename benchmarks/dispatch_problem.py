"""One expert layer with random inputs, for timing and testing dispatches."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from paxml_moe import sharding
from paxml_moe.base_layer.variables import SUMMARIES
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels.activations import Glu
from paxml_moe.layers.moe.dispatch import Dispatch
from paxml_moe.layers.moe.experts import ExpertBank, Routing
from paxml_moe.sharding import Stored
from paxml_moe.sharding.axes import MESH_AXES, as_spec, spec
from paxml_moe.sharding.storage import weight_split

_GATE_AXES = ('experts', 'embed', 'mlp')
_DOWN_AXES = ('experts', 'mlp', 'embed')


class Inputs(NamedTuple):
  """The arrays that a dispatch has gradients for."""

  x: Any
  weights: Any
  gate: Any
  up: Any
  down: Any


class DispatchResult(NamedTuple):
  y: Any
  grads: Inputs
  summaries: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class DispatchProblem:
  batch: int
  length: int
  width: int
  hidden: int
  experts: int
  top_k: int
  dtype: str = 'float32'
  weight_input: bool = False

  def make_inputs(self, seed: int = 0) -> tuple[Inputs, np.ndarray, np.ndarray]:
    """Inputs, expert ids with loads that differ about fourfold, and the result's gradient."""
    random = np.random.default_rng(seed)
    tokens = (self.batch, self.length)

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
      return (scale * random.standard_normal(shape, np.float32)).astype(jnp.dtype(self.dtype))

    gate, up = normal(2, self.experts, self.width, self.hidden, scale=self.width**-0.5)
    down = normal(self.experts, self.hidden, self.width, scale=self.hidden**-0.5)
    x, y_grad = normal(2, *tokens, self.width)
    weights = random.uniform(0.1, 1, (*tokens, self.top_k)).astype(np.float32)
    scores = random.gumbel(size=(*tokens, self.experts)) + np.log(np.linspace(4, 1, self.experts))
    ids = np.argsort(-scores)[..., : self.top_k].astype(np.int32)
    return Inputs(x, weights, gate, up, down), ids, y_grad

  def forward(self, dispatch: Dispatch, inputs: Inputs, ids: Any) -> tuple[jax.Array, Any]:
    """The result and the summaries, on the current mesh."""
    x, ids, weights = (sharding.constrain(a, TOKEN_AXES) for a in (inputs.x, ids, inputs.weights))
    experts = ExpertBank(
      gate=Stored.of(inputs.gate, _GATE_AXES),
      up=Stored.of(inputs.up, _GATE_AXES),
      down=Stored.of(inputs.down, _DOWN_AXES),
      activation=Glu('silu', None),
      weight_input=self.weight_input,
    )
    y, state = dispatch.apply({}, x, Routing(ids, weights), experts, mutable=[SUMMARIES])
    return y, {name: statistic.compute() for name, statistic in state[SUMMARIES].items()}

  def step(
    self, dispatch: Dispatch, wrap: Callable[[Any], Any] = lambda forward: forward
  ) -> Callable[[Inputs, Any, Any], DispatchResult]:
    """A jitted forward and backward pass on `make_inputs()`. `wrap` may be `jax.checkpoint`."""

    def run(inputs: Inputs, ids: jax.Array, y_grad: jax.Array) -> DispatchResult:
      forward = wrap(lambda inputs: self.forward(dispatch, inputs, ids))
      y, pullback, summaries = jax.vjp(forward, inputs, has_aux=True)
      return DispatchResult(y, pullback(sharding.constrain(y_grad, TOKEN_AXES))[0], summaries)

    return jax.jit(run)


def mesh_of(
  shape: Mapping[str, int],
  devices: Sequence[Any] | None = None,
  axis_type: AxisType = AxisType.Explicit,
) -> Mesh:
  """A mesh on the first devices. An axis that `shape` leaves out has size 1."""
  sizes = [shape.get(name, 1) for name in MESH_AXES]
  grid = np.array((devices or jax.devices())[: math.prod(sizes)]).reshape(sizes)
  return Mesh(grid, MESH_AXES, axis_types=(axis_type,) * len(sizes))


def compile_for(problem: DispatchProblem, step: Any, mesh: Mesh) -> jax.stages.Compiled:
  """Compiles what `problem.step` returned for `mesh`, whose devices need not be present."""

  def tokens(size: int, dtype: str) -> jax.ShapeDtypeStruct:
    layout = NamedSharding(mesh, spec(TOKEN_AXES))
    return jax.ShapeDtypeStruct((problem.batch, problem.length, size), dtype, sharding=layout)

  def matrices(axes: sharding.Axes, *sizes: int) -> jax.ShapeDtypeStruct:
    shape = (problem.experts, *sizes)
    layout = NamedSharding(mesh, as_spec(weight_split(axes, shape)))
    return jax.ShapeDtypeStruct(shape, problem.dtype, sharding=layout)

  with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
    x, gate = (
      tokens(problem.width, problem.dtype),
      matrices(_GATE_AXES, problem.width, problem.hidden),
    )
    down = matrices(_DOWN_AXES, problem.hidden, problem.width)
    inputs = Inputs(x, tokens(problem.top_k, 'float32'), gate, gate, down)
    lowered = step.lower(inputs, tokens(problem.top_k, 'int32'), x)
  return lowered.compile()
