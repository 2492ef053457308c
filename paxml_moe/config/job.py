"""One fully configured run: the experiment, with `--mini` and every override applied."""

import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import fiddle as fdl

from paxml_moe import experiment_registry
from paxml_moe.base_experiment import CONVENTIONS, BaseExperiment
from paxml_moe.config import knobs, tree, values
from paxml_moe.errors import UserError, prefixed, suggest
from paxml_moe.templates import instantiate

if TYPE_CHECKING:
  from paxml_moe.base_task import BaseTask
  from paxml_moe.data.inputs import PackedInput
  from paxml_moe.program import Program

_log = logging.getLogger(__name__)
CONVENTIONS_PATH = 'task.train.conventions'
_LENGTHS = ('NUM_TRAIN_STEPS', 'NUM_EPOCHS', 'NUM_TOKENS')


@dataclasses.dataclass
class Root:
  """The root of the config tree. Override paths start here, and fiddlers receive its config."""

  task: Any
  datasets: list[Any]


@dataclasses.dataclass(frozen=True)
class Overrides:
  """Changes to an experiment.

  Attributes:
    knobs: Values by upper-case name.
    edits: Applied to the tree in order: a (path, value) pair, or a fiddler's name or call.
    inherited: The knobs that came from the job folder's earlier launch. Unlike those given now,
      it is no error if they have no effect.
  """

  knobs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  edits: Sequence[tuple[str, Any] | str] = ()
  inherited: frozenset[str] = frozenset()

  @classmethod
  def of(cls, settings: Mapping[str, Any]) -> 'Overrides':
    """Sorts one mapping of knobs and config paths into overrides."""
    return cls(
      {name: value for name, value in settings.items() if not is_path(name)},
      [(name, value) for name, value in settings.items() if is_path(name)],
    )

  def over(self, earlier: 'Overrides') -> 'Overrides':
    """These overrides, applied on top of those that a job folder has saved.

    A length that is given now replaces the saved one, whatever their units.
    """
    replaced = earlier._lengths if self._lengths else ()
    kept = {name: value for name, value in earlier.knobs.items() if name not in replaced}
    inherited = frozenset(kept.keys() - self.knobs.keys())
    return Overrides({**kept, **self.knobs}, [*earlier.edits, *self.edits], inherited)

  @property
  def given(self) -> set[str]:
    """The knobs that this launch sets, rather than inherits from the job folder."""
    return self.knobs.keys() - self.inherited

  @property
  def _lengths(self) -> list[str]:
    given = (name for name in _LENGTHS if name in self.knobs)
    return [name for name in given if values.convert(name, self.knobs[name], Any) is not None]

  def __bool__(self) -> bool:
    return bool(self.knobs or self.edits)


def is_path(name: str) -> bool:
  return name in ('task', 'datasets') or '.' in name or '[' in name


def configure(
  experiment: type[BaseExperiment],
  settings: Mapping[str, Any],
  mini: bool = False,
  count_devices: Callable[[], int] | None = None,
) -> BaseExperiment:
  """The experiment with its knobs set. This starts no JAX back end."""
  known = {name: value for name, value in settings.items() if name in knobs.names(experiment)}
  provisional = knobs.with_values(experiment, known, knobs.COMMAND_LINE)()
  if (specialized := provisional.specialized()) is not type(provisional):
    experiment = specialized
  for name in provisional.mixins():
    if not issubclass(experiment, mixin := experiment_registry.import_object(name)):
      members = {'__module__': experiment.__module__, '_origin': mixin.__name__}
      experiment = type(experiment.__name__, (experiment, mixin), members)
  if mini:
    small = knobs.with_values(experiment, settings, knobs.COMMAND_LINE)().mini()
    experiment = knobs.with_values(experiment, small, knobs.MINI)
  if implied := knobs.with_values(experiment, settings, knobs.COMMAND_LINE)(
    count_devices
  ).implied():
    experiment = knobs.with_values(experiment, implied, 'other knobs')
  configured = knobs.with_values(experiment, settings, knobs.COMMAND_LINE)(count_devices)
  knobs.check_types(configured)
  return configured


def _task_of(experiment: BaseExperiment) -> tuple[Any, list[str]]:
  """The task's config, and a warning for each template that several layers use.

  Users of Fiddle and Flax may expect such layers to share weights, and here they do not.
  """
  from paxml_moe.base_layer import template_tree

  reused: list[Any] = []
  with template_tree.reused.set_to(reused):
    task = experiment.task()
    # Also look for a block template that is reused across a pipeline's explicit `stage_tpls`.
    for tpl in template_tree.walk(task):
      stages = getattr(tpl, 'stage_tpls', ())
      blocks = [block for stage in stages for block in getattr(stage, 'block_tpls', ())]
      template_tree.note_reuse(blocks)
  return task, [
    f'Several layers use the same {name} template, and do not share weights: each gets its own. '
    'If that is what you want, make a new template for each layer.'
    for name in dict.fromkeys(tree.label(template_tree.builder_of(tpl)) for tpl in reused)
  ]


class Job:
  """The config tree of a run, and the objects that it builds.

  `conventions` is the version of the defaults: a resumed run keeps that of its checkpoint. A job
  that is `model_only` never computes the objective, so it has no teacher or reference model.
  """

  def __init__(
    self,
    experiment: BaseExperiment,
    overrides: Overrides,
    conventions: int = CONVENTIONS,
    model_only: bool = False,
  ) -> None:
    self.experiment, self.overrides = experiment, overrides
    paths = dict(edit for edit in overrides.edits if not isinstance(edit, str))
    conventions = values.convert(CONVENTIONS_PATH, paths.get(CONVENTIONS_PATH, conventions), int)
    self.conventions = experiment.conventions = conventions
    experiment.model_only = model_only
    self.name = type(experiment).__name__
    experiment._knobs_read.clear()
    task, reuse_warnings = _task_of(experiment)
    self.config = fdl.Config(Root, task=task, datasets=list(experiment.datasets()))
    self.knobs_in_use = frozenset(experiment._knobs_read)
    self.warnings = knobs.without_effect(experiment, overrides.given) + reuse_warnings
    with prefixed(f'{self.name} is not valid:', ValueError, AssertionError):
      experiment.validate()
    self.config = tree.unshared(self.config)
    tree.fill_defaults(self.config)
    self._set_conventions()
    for edit in overrides.edits:
      if isinstance(edit, str):
        self._fiddle(edit)
      elif not (model_only and edit[0].startswith('task.frozen_models')):
        tree.assign(self.config, *edit)
    if model_only and getattr(self.config.task, 'frozen_models', None):
      self.config.task.frozen_models = {}
    tree.fill_defaults(self.config)

  @classmethod
  def create(
    cls,
    experiment: type[BaseExperiment],
    overrides: Overrides | None = None,
    mini: bool = False,
    num_devices: int | None = None,
    conventions: int = CONVENTIONS,
    model_only: bool = False,
  ) -> 'Job':
    overrides = overrides or Overrides()
    count_devices = None if num_devices is None else lambda: num_devices
    configured = configure(experiment, overrides.knobs, mini, count_devices)
    return cls(configured, overrides, conventions, model_only)

  def with_knobs(self, settings: Mapping[str, Any]) -> 'Job':
    """A copy of this job with more knobs set. Overrides of config paths still apply last."""
    overrides = dataclasses.replace(self.overrides, knobs={**self.overrides.knobs, **settings})
    return self._rebuilt(settings, knobs.COMMAND_LINE, overrides)

  def with_derived(self, settings: Mapping[str, Any], origin: str = 'the data') -> 'Job':
    """A copy with knobs that were computed from `origin`. They are not saved as overrides."""
    known = knobs.names(type(self.experiment))
    settings = {name: value for name, value in settings.items() if name in known}
    return self._rebuilt(settings, origin, self.overrides)

  def with_steps(self, steps: int) -> 'Job':
    """A copy with a computed number of steps, to which the warmup and the schedule adapt."""
    job = self.with_derived({'NUM_TRAIN_STEPS': steps})
    tree.assign(job.config, 'task.train.num_train_steps', steps)
    return job

  def has_default(self, knob: str, field: str) -> bool:
    """Whether a knob is in use, and the user has set neither it nor a path that ends in `field`."""
    paths = (edit[0] for edit in self.overrides.edits if not isinstance(edit, str))
    return (
      knob in self.knobs_in_use
      and knobs.is_default(type(self.experiment), knob)
      and not any(path.endswith(field) for path in paths)
    )

  def log_warnings(self) -> None:
    for warning in self.warnings:
      _log.warning('%s', warning)

  @functools.cached_property
  def task(self) -> 'BaseTask':
    return instantiate(self.config.task)

  @functools.cached_property
  def train_input(self) -> 'PackedInput':
    found = [dataset for dataset in self._datasets if dataset.is_training]
    if len(found) != 1:
      raise UserError(f'datasets() must give one training input, not {len(found)}.')
    return found[0]

  @functools.cached_property
  def eval_input(self) -> 'PackedInput | None':
    found = [dataset for dataset in self._datasets if not dataset.is_training]
    if len(found) > 1:
      raise UserError(f'datasets() may give one evaluation input, not {len(found)}.')
    return found[0] if found else None

  def program(self, devices: Sequence[Any] | int) -> 'Program':
    from paxml_moe.cost_model.auto_policy import AutoPolicy
    from paxml_moe.program import Program

    program = Program(self.task, self.train_input.batch_size, self.train_input.seq_len, devices)
    if program.blueprint.auto:
      program.auto_policy = AutoPolicy(program, self.experiment)
    return program

  def settings(self) -> dict[str, str]:
    """Every knob and every field of the tree, as text."""
    by_name = {
      name: tree.stable_repr(value) for name, value in knobs.values_of(self.experiment).items()
    }
    return by_name | tree.flatten(self.config) | {CONVENTIONS_PATH: str(self.conventions)}

  @functools.cached_property
  def _datasets(self) -> list['PackedInput']:
    return [instantiate(dataset) for dataset in self.config.datasets]

  def _rebuilt(self, settings: Mapping[str, Any], origin: str, overrides: Overrides) -> 'Job':
    cls = knobs.with_values(type(self.experiment), settings, origin)
    knobs.check_types(experiment := cls(self.experiment._count_devices))
    return Job(experiment, overrides, self.conventions, self.experiment.model_only)

  def _set_conventions(self) -> None:
    task = self.config.task
    if isinstance(train := getattr(task, 'train', None), fdl.Buildable):
      train.conventions = self.conventions
    elif train is not None and train.conventions != self.conventions:
      task.train = dataclasses.replace(train, conventions=self.conventions)

  def _fiddle(self, call: str) -> None:
    name, positional, named = tree.parse_call(call)
    home = getattr(sys.modules.get(type(self.experiment).__module__), '__dict__', {})
    fiddler = home.get(name) or experiment_registry.import_object(name)
    if not callable(fiddler):
      functions = [key for key, value in home.items() if callable(value) and key.islower()]
      hint = f' {suggest(name, functions)}' if functions else ''
      raise UserError(f'No fiddler is called {name}.{hint}')
    with prefixed(f'The fiddler {call} failed:', AttributeError, TypeError):
      self.config = fiddler(self.config, *positional, **named) or self.config
