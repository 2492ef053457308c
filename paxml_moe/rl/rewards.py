"""Scores episodes with reward functions that are written for TRL, and derives advantages."""

import collections
import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paxml_moe.base_task import Rollouts
from paxml_moe.data.prompts import Prompt
from paxml_moe.errors import RunError, UserError
from paxml_moe.rl import functions
from paxml_moe.rl.episodes import Episode

_LISTS = ('prompts', 'completions', 'completion_ids')
_SAVED_COLUMNS = ('reward', 'advantage', 'completion', 'tool_error')
_LOGGERS = ('log_metric', 'log_extra')
_HELPERS = ('trainer_state', *_LOGGERS)


class TrainerState(NamedTuple):
  global_step: int  # The steps that have been taken.
  max_steps: int


class Scores(NamedTuple):
  """Each list has an item for each episode.

  Attributes:
    columns: The total `reward`, and as `rewards/<name>` its parts and what `log_metric` was given.
      NaN stands for None.
    extras: What `log_extra` was given.
  """

  columns: dict[str, list[float]]
  extras: dict[str, list[Any]]


class Rewards:
  """The weighted sum of the reward functions. Async ones run concurrently."""

  def __init__(self, settings: Rollouts, conventions: int) -> None:
    self._rewards: dict[str, _Reward] = {}
    for name, function in functions.imported('REWARD', settings.reward):
      name = f'{name}_{len(self._rewards) + 1}' if name in self._rewards else name
      # In jobs begun by releases 0.1.0 and 0.2.0, a reward function gets `trainer_state` only if it
      # names that parameter, and not through `**kwargs`.
      self._rewards[name] = _Reward(name, function, _LOGGERS if conventions > 2 else _HELPERS)
    given = settings.reward_weights
    self._weights = np.ones(len(self._rewards)) if given is None else np.array(given, np.float64)
    if self._weights.shape != (len(self._rewards),):
      raise UserError(f'REWARD_WEIGHTS needs a number for each of: {", ".join(self._rewards)}.')
    self._columns: set[str] = set()

  def check(self, prompts: Sequence[Prompt]) -> None:
    """Notes the prompts' columns. Raises if a function needs one that they lack."""
    columns = {name for prompt in prompts for name in prompt.fields}
    known = [*_LISTS, *_HELPERS, *sorted(columns)]
    for name, reward in self._rewards.items():
      if lacking := reward.needs - {*known}:
        raise UserError(
          f'The reward {name} needs {min(lacking)}, and can be given only: {", ".join(known)}.'
        )
    self._columns |= columns

  def __call__(self, episodes: Sequence[Episode], state: TrainerState) -> Scores:
    logged, extras = collections.defaultdict(list), dict[str, list[Any]]()
    prompts = [episode.prompt for episode in episodes]
    arguments = {name: [prompt.fields.get(name) for prompt in prompts] for name in self._columns}
    own = {
      'prompts': [prompt.given for prompt in prompts],
      'completions': [episode.completion for episode in episodes],
      'completion_ids': [episode.completion_ids for episode in episodes],
      'trainer_state': state,
      'log_metric': lambda name, value: logged[name].append(float(value)),
      'log_extra': lambda column, values: extras.update({str(column): list(values)}),
    }
    waits = {name: reward.start(arguments | own) for name, reward in self._rewards.items()}
    parts = {name: _checked(name, wait(), len(episodes)) for name, wait in waits.items()}
    taken = [name for name in extras if name in _SAVED_COLUMNS or name.startswith('rewards/')]
    if taken := taken + [name for name in logged if name in parts and len(parts) > 1]:
      raise UserError(f'A reward logs something as {taken[0]!r}, and that name is taken.')
    weighted = np.array(list(parts.values())) * self._weights[:, None]
    total = np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))
    named = {name: [float(np.mean(values))] * len(episodes) for name, values in logged.items()}
    named |= parts if len(parts) > 1 else {}
    columns = {f'rewards/{name}': values for name, values in named.items()}
    return Scores({'reward': total.tolist(), **columns}, extras)


def advantages_of(rewards: np.ndarray, scales: bool) -> np.ndarray:
  """For rewards [prompts, samples]. A NaN gets 0, and is not in its group's mean or deviation."""
  is_scored = ~np.isnan(rewards)
  counts = is_scored.sum(1, keepdims=True)
  means = np.nansum(rewards, 1, keepdims=True) / np.maximum(counts, 1)
  centered = np.where(is_scored, rewards - means, 0)
  deviations = np.sqrt((centered**2).sum(1, keepdims=True) / np.maximum(counts - 1, 1))
  return centered / (deviations + 1e-4) if scales else centered


class _Reward:
  """A function that gets the arguments it names, and with `**kwargs` all but the `withheld`."""

  def __init__(self, name: str, function: Callable[..., Any], withheld: Sequence[str]) -> None:
    self._name, self._function, self._withheld = name, function, withheld
    parameters = inspect.signature(function).parameters.values()
    named = [arg for arg in parameters if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)]
    self._takes = {arg.name for arg in named}
    self.needs = {arg.name for arg in named if arg.default is arg.empty}
    self._takes_all = any(arg.kind == arg.VAR_KEYWORD for arg in parameters)

  def start(self, arguments: dict[str, Any]) -> Callable[[], Any]:
    """Calls the function. Returns a function that waits for the result."""
    names = self._takes.union(arguments.keys() - self._withheld if self._takes_all else ())
    with self._explaining_errors():
      result = self._function(**{name: arguments[name] for name in names & arguments.keys()})
    if inspect.isawaitable(result):
      return self._explaining_errors()(functions.start(result).result)
    return lambda: result

  @contextlib.contextmanager
  def _explaining_errors(self) -> Iterator[None]:
    try:
      yield
    except KeyboardInterrupt:
      raise
    except BaseException as error:  # Generated code that a reward runs may call sys.exit().
      trace = ''.join(traceback.format_exception(error)[3:])
      raise RunError(f'The reward {self._name} failed:\n{trace}') from None


def _checked(name: str, rewards: Any, count: int) -> list[float]:
  with contextlib.suppress(TypeError, ValueError):
    values = np.array(rewards, np.float64)
    if values.shape == (count,) and all(np.isfinite(values) | [x is None for x in rewards]):
      return values.tolist()
  raise UserError(
    f'The reward {name} must give {count} finite numbers or None, not {rewards!r:.200}.'
  )
