"""The base of every experiment."""

from collections.abc import Callable
from typing import Any

import fiddle as fdl

# The version of the defaults and training behaviour that a new job gets. A job keeps the version
# that it began with, so that it resumes with the same losses. Releases 0.1.0 and 0.2.0 used 2.
CONVENTIONS = 3


class BaseExperiment:
  """A recipe for a run: upper-case knobs, and methods that turn them into Fiddle configs.

  A knob is a class attribute, or a property if it derives from others. Its annotation is its type,
  and the comment beside it or its docstring is its meaning.

  Attributes:
    conventions: Which version of the defaults the job began with. A knob whose default changed in
      a later release reads this, so that an old job keeps its old default.
    model_only: Whether the job only runs or exports its model, and so needs no teacher or
      reference model.
  """

  conventions: int = CONVENTIONS
  model_only: bool = False

  def __init__(self, count_devices: Callable[[], int] | None = None) -> None:
    self._count_devices = count_devices
    self._knobs_read: set[str] = set()

  def __getattribute__(self, name: str) -> Any:
    if name.isupper():
      object.__getattribute__(self, '__dict__').setdefault('_knobs_read', set()).add(name)
    return object.__getattribute__(self, name)

  def task(self) -> fdl.Config[Any]:
    """A config of a `BaseTask`."""
    raise NotImplementedError

  def datasets(self) -> list[fdl.Config[Any]]:
    """Configs of `PackedInput`s: one with `is_training`, and at most one without."""
    raise NotImplementedError

  def validate(self) -> None:
    """Raises `UserError` or `ValueError` for knobs that do not go together."""

  def mini(self) -> dict[str, Any]:
    """The knobs that `--mini` changes. Extend it for each size knob that you add."""
    return {}

  def implied(self) -> dict[str, Any]:
    """The knobs that follow from others, whatever a class sets them to. Values are properties."""
    return {}

  def stand_ins(self) -> dict[str, Any]:
    """Placeholder values that the sweep gives to required knobs which the user has not set."""
    return {}

  def specialized(self) -> type['BaseExperiment']:
    """The class to run instead of this one. With it, a knob such as HF_MODEL can pick a family."""
    return type(self)

  def mixins(self) -> list[str]:
    """The dotted names of the mixins that the knobs turn on, such as LoRA's for LORA_RANK.

    In the MRO they come after this class, and before the base classes that they share with it.
    """
    return []

  @property
  def available_devices(self) -> int:
    """How many JAX devices this run has, over all its hosts."""
    if self._count_devices is not None:
      return self._count_devices()
    import jax

    return jax.device_count()

  @property
  def available_platform(self) -> str:
    """The platform of this run's devices, as JAX names it: 'cpu', 'gpu' or 'tpu'."""
    import jax

    _ = self.available_devices  # Counting the devices makes the launcher set up JAX's back end.
    return jax.default_backend()
