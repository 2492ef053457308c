"""Remat policies: which activations a block saves for its backward pass, and where."""

import dataclasses
import fnmatch
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Offloadable
from jax.extend import core

from paxml_moe.errors import UserError, check_choice, suggest
from paxml_moe.utils.scopes import Scoped

LAYER_INPUTS = 'layer_inputs'
ROUTED_OUTPUT = 'routed_output'  # The sum of the routed experts' results, if they work in a latent.
ROUTE_IDS = '_route_ids'
NOTHING, DOTS, EVERYTHING = 'save_nothing', 'save_dot_only', 'save_everything'
AUTO = 'auto'  # Stands for the remat policy that is chosen when the training step is compiled.
# The activation names that each built-in policy saves.
POLICIES = {
  NOTHING: (),
  'save_context': ('attention_context',),
  'save_out_proj': ('mixer_output', 'ffn_output'),
  DOTS: (),
  EVERYTHING: ('*',),
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Remat:
  """A policy for `jax.checkpoint`. Names are those of `checkpoint_name`, or globs over them.

  Attributes:
    policy: One of `POLICIES`, or the names of the activations to save on the device.
    offload: The names that are offloaded to the host, whether or not the policy saves them.
  """

  policy: str | tuple[str, ...] = NOTHING
  offload: tuple[str, ...] = ()

  @classmethod
  def of(cls, policy: str | Sequence[str], offload: Sequence[str] = ()) -> 'Remat':
    if isinstance(policy, str):
      check_choice('checkpoint policy', policy, POLICIES)
    if policy == EVERYTHING and offload:
      raise UserError(
        f'{EVERYTHING} has no use for {offload[0]} in OFFLOAD: it keeps all that follows on the '
        "device. Give CHECKPOINT_POLICY another policy, or a list of names such as ['*']."
      )
    return cls(policy if isinstance(policy, str) else tuple(policy), tuple(offload))

  @property
  def recomputes(self) -> bool:
    return self.policy != EVERYTHING

  def keeps(self, name: str) -> bool:
    """Whether the activation of this name is saved, on the device or on the host."""
    if name == ROUTE_IDS:
      # Recomputed routing could differ by rounding. It would then disagree with saved activations
      # that are sorted by expert, so the expert ids are saved along with any listed activation.
      return bool({*self._listed} - {LAYER_INPUTS})
    return _matches(name, self._saved) or self.offloads(name)

  def offloads(self, name: str) -> bool:
    return name != ROUTE_IDS and _matches(name, self.offload)

  def on_device(self) -> 'Remat':
    """A policy that saves the same activations, and offloads none."""
    return Remat((*self._saved, *self.offload)) if self.offload else self

  def check(self, names: Sequence[str]) -> None:
    """Raises if a name or glob in CHECKPOINT_POLICY or OFFLOAD matches none of these `names`."""
    for pattern in self._listed:
      if not fnmatch.filter(names, pattern):
        knob = 'OFFLOAD' if pattern in self.offload else 'CHECKPOINT_POLICY'
        choices = [*names, *['optimizer'] * (knob == 'OFFLOAD')]
        raise UserError(
          f'{pattern!r} in {knob} names nothing in this model. {suggest(pattern, choices)}'
        )

  def __call__(self, primitive: Any, *inputs: Any, **params: Any) -> Any:
    if primitive.name != 'name':
      dots = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
      return self.policy == DOTS and dots(primitive, *inputs, **params)
    if self.offloads(params['name']):
      return Offloadable('device', 'pinned_host')
    return self.keeps(params['name'])

  @property
  def _saved(self) -> tuple[str, ...]:
    return POLICIES[self.policy] if isinstance(self.policy, str) else self.policy

  @property
  def _listed(self) -> tuple[str, ...]:
    return self.offload if isinstance(self.policy, str) else self.policy + self.offload


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Choice:
  """A stack's remat policy, and whether it scans its layers. `AUTO` and None mean undecided."""

  policy: str | tuple[str, ...] = NOTHING
  scan: bool | None = True

  @classmethod
  def of(cls, policy: str | Sequence[str], scan: bool | None) -> 'Choice':
    return cls(policy if isinstance(policy, str) else tuple(policy), scan)

  @property
  def policy_knob(self) -> str | list[str]:
    """The policy as a value of CHECKPOINT_POLICY."""
    return self.policy if isinstance(self.policy, str) else list(self.policy)

  def settled(self) -> 'Choice':
    """Fills the undecided fields from `auto_choice`, or else with full remat in a scan."""
    chosen = (auto_choice.get() if self.policy == AUTO else None) or Choice()
    return Choice(
      chosen.policy if self.policy == AUTO else self.policy,
      chosen.scan if self.scan is None else self.scan,
    )

  def __str__(self) -> str:
    policy = self.policy if isinstance(self.policy, str) else f'[{", ".join(self.policy)}]'
    return f'{policy} with {"scanned" if self.scan else "unrolled"} layers'


auto_choice = Scoped[Choice | None](None)
"""What stacks whose policy is `AUTO` use while a step is traced."""

forced = Scoped[Remat | None](None)
"""A policy that all stacks use instead of their own while a step is traced."""


def named_bytes(jaxpr: Any, only_recomputed: bool = False) -> dict[str, int]:
  """The bytes of each `checkpoint_name` in a jaxpr, summed over layers, in order of first use."""
  sizes: dict[str, int] = {}

  def visit(jaxpr: Any, times: int, counts: bool) -> None:
    for step in jaxpr.eqns:
      if step.primitive.name == 'name' and counts and (name := step.params['name']) != ROUTE_IDS:
        array = step.outvars[0].aval
        sizes[name] = sizes.get(name, 0) + times * array.size * array.dtype.itemsize
      # A block's policy cannot save values inside a while loop, or inside another `jax.checkpoint`.
      is_foreign = 'policy' in step.params and not isinstance(step.params['policy'], Remat)
      if not is_foreign and step.primitive.name != 'while':
        length = step.params['length'] if step.primitive.name == 'scan' else 1
        for inner in core.jaxprs_in_params(step.params):
          visit(inner, times * length, counts or step.params.get('differentiated', False))

  visit(jaxpr, 1, not only_recomputed)
  return sizes


@functools.lru_cache(maxsize=2**16)  # The parallelism planner calls this millions of times.
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
  return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
