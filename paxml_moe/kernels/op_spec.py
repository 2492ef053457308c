"""Records which implementation runs each op, so that the log can name it and a run can verify it.

An op describes each call by an `OpSpec`, which picks the `Implementation` for the current back end.
The model's abstract pass records the specs, so the choices are known before a step is traced.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paxml_moe import sharding
from paxml_moe.kernels import backend
from paxml_moe.kernels.backend import Backend
from paxml_moe.utils.scopes import Scoped

XLA_FALLBACK, XLA_ON_CPU = 'XLA fallback', 'XLA (CPU)'

_recorded: Scoped[Any] = Scoped(None)  # The list that `record_specs` yields, while it is open.


@dataclasses.dataclass(frozen=True)
class Implementation:
  """One way to compute an op. Its `str` is the op's line in the log.

  Attributes:
    kernel: The op's name, such as 'attention'.
    name: The implementation's name, in the log and in `Backend.failed`.
    code: The functions or settings that the op needs to run it.
    is_tuned: Whether it is a TPU or GPU kernel, which a run verifies before its first step.
    unsupported_reason: Why a faster implementation cannot be used. The log makes it a warning.
    notes: Further remarks for the log.
  """

  kernel: str
  name: str
  code: Any = dataclasses.field(default=None, compare=False)
  is_tuned: bool = False
  unsupported_reason: str | None = None
  notes: tuple[str, ...] = ()

  def __str__(self) -> str:
    because = f', because {self.unsupported_reason}' if self.unsupported_reason else ''
    return '; '.join([f'{self.kernel}: {self.name}{because}', *self.notes])


class Case(NamedTuple):
  """A small test of an op against its reference formula, for `verify.check`.

  Attributes:
    op: Maps the inputs to a tree of arrays: the op's result and its gradients.
    formula: Computes the same in `jax.numpy`, from the inputs in float32.
    make_inputs: Samples random inputs, in their real dtypes.
    precision: The op's lowest precision, which sets the tolerance: 'float32', 'bfloat16', '8 bits'.
  """

  op: Callable[..., Any]
  formula: Callable[..., Any]
  make_inputs: Callable[[np.random.Generator], Sequence[Any]]
  precision: str


class OpSpec:
  """The dtypes, sizes and options that decide an op's implementation, as a frozen dataclass."""

  def implementation(self, target: Backend) -> Implementation:
    """The fastest one that supports this spec on the current mesh, and has not failed its check."""
    raise NotImplementedError

  def scratch_bytes(self, target: Backend) -> float:
    """The backward pass's temporary memory per token, beyond copies of the inputs and result."""
    return 0

  def case(self, target: Backend) -> Case:
    """A test of the chosen implementation. Only an op that has a tuned kernel needs one."""
    raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class XlaOnlySpec(OpSpec):
  """The spec of an op that has no tuned kernel. It only adds a line to the log."""

  kernel: str
  name: str
  reason: str | None = None  # Why a faster implementation cannot be used.
  context_note: str | None = None  # A remark that is logged only under context parallelism.

  def implementation(self, target: Backend) -> Implementation:
    notes = (self.context_note,) if self.context_note and sharding.mesh_axes('length') else ()
    return Implementation(self.kernel, self.name, unsupported_reason=self.reason, notes=notes)


def select(spec: OpSpec) -> Implementation:
  """Records the spec of a call that is being traced, and returns its implementation."""
  if (seen := _recorded.get()) is not None and spec not in seen:
    seen.append(spec)
  return spec.implementation(backend.current())


def record_specs() -> contextlib.AbstractContextManager[list[OpSpec]]:
  """Yields a list that receives each distinct spec that is selected inside the block."""
  return _recorded.set_to([])
