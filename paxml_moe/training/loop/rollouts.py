"""Samples each step's batch from the weights in training, and scores it with the user's reward."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.data.inputs import PackedInput
from paxml_moe.data.prompts import Prompt, PromptInput
from paxml_moe.data.records import Example
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.model import loading
from paxml_moe.model.model import Weights
from paxml_moe.model.weight_names import FROZEN_MODELS
from paxml_moe.program import Program
from paxml_moe.rl.episodes import Episode, Player
from paxml_moe.rl.rewards import Rewards, Scores, TrainerState, advantages_of
from paxml_moe.training.loop import feed
from paxml_moe.training.loop.evaluation import Evaluator
from paxml_moe.utils import activity

_log = logging.getLogger(__name__)
_PATIENCE = 3  # How many steps with no learning signal cause a warning.
# Each sampled completion has an index that picks its random numbers. Evaluation's indices start
# here, far from training's, which start at 0.
_HELD_OUT_STREAMS = 2**31
_SHOWN = 4  # The most completions of a step that are saved in the job folder.


def maker_for(program: Program, data: PackedInput) -> 'RolloutMaker | None':
  if (program.task.rollouts is None) == isinstance(data, PromptInput):
    raise UserError("A task's `rollouts` and an input of prompts need each other.")
  return RolloutMaker(program, data) if isinstance(data, PromptInput) else None


def evaluator_for(
  program: Program, held_out: PackedInput, maker: 'RolloutMaker | None' = None
) -> Callable[..., dict[str, float]]:
  """A function that evaluates the reward if the held-out data is prompts, and else the loss."""
  if isinstance(held_out, PromptInput):
    return (maker or RolloutMaker(program, held_out)).evaluator(held_out)
  return Evaluator(program, held_out)


class RolloutMaker:
  """Turns a batch of prompts into a batch of sampled completions with their advantages.

  The samples depend only on the weights, the prompts, the seed and the step, so a resumed run
  repeats them. With ROLLOUT_STEPS above 1, each cycle of that many steps samples from a snapshot of
  the weights at its start.
  """

  def __init__(self, program: Program, data: PromptInput) -> None:
    assert program.task.rollouts is not None
    self._program, self._data, self._settings = program, data, program.task.rollouts
    self._fields, self._play = data.batch_fields(program.limits), Player(program, data)
    self._rewards = Rewards(self._settings, program.task.train.conventions)
    self._rewards.check(data.prompts(program.limits))
    self._changing = program.model.stored.without([*program.blueprint.base_paths, FROZEN_MODELS])
    self._cycle_weights: Weights = {}
    self._idle_steps = self._steps_taken = 0

  def weights_after(self, step: int) -> Weights:
    """The weight snapshot that a checkpoint of this step must hold. Empty if its cycle is over."""
    return self._cycle_weights if step % self._settings.steps else {}

  def resume(self, checkpoint: Checkpoint) -> None:
    """Restores the weight snapshot, if the checkpoint was saved in the middle of a cycle."""
    self._cycle_weights, self._steps_taken = {}, checkpoint.record.step
    if checkpoint.record.shapes('sampler') and checkpoint.record.step % self._settings.steps:
      saved = SavedArrays(checkpoint, 'sampler', self._changing)
      shardings = self._program.shardings.weights
      self._cycle_weights = loading.load_weights(saved, self._changing, shardings)

  def __call__(self, weights: Weights, step: int, inputs: feed.InputBatch) -> feed.InputBatch:
    """Samples and scores the prompts in `inputs`, and returns `inputs` with the resulting batch."""
    data = self._data
    if self._settings.steps > 1 and not self.weights_after(step - 1):
      self._cycle_weights = {}  # Frees the old copy of the weights before the new one is made.
      self._cycle_weights = {path: jax.numpy.copy(weights[path]) for path in self._changing.weights}
    first_index, self._steps_taken = (step - 1) * data.shape[0], step - 1
    episodes, scores = self._scored(weights | self._cycle_weights, inputs.batch, first_index)
    self._steps_taken = step  # Reward functions see this as `global_step` in the next evaluation.
    rewards = np.reshape(scores.columns['reward'], (-1, data.group_size))
    advantages = advantages_of(rewards, self._settings.scales_advantages).ravel()
    is_varied = np.fmax.reduce(rewards, 1) > np.fmin.reduce(rewards, 1)
    metrics = _means(scores.columns) | {'uniform_groups': float((~is_varied).mean())}
    self._idle_steps = (self._idle_steps + 1) * (metrics['uniform_groups'] == 1)
    if self._idle_steps == _PATIENCE:
      _log.warning(
        'For %d steps, all samples of each prompt have had the same reward, so nothing is learnt.',
        _PATIENCE,
      )
    outcomes = zip(episodes, advantages, scores.columns['truncated_share'], strict=True)
    rows = [[self._example(*outcome)] for outcome in outcomes]
    return inputs._replace(
      batch=feed.put_examples(self._program, rows, self._fields),
      metrics=metrics,
      completions=self._shown(episodes[: min(data.group_size, _SHOWN)], scores, advantages),
      ready=time.perf_counter(),
    )

  def evaluator(self, held_out: PromptInput) -> Callable[..., dict[str, float]]:
    """A function that gives the mean rewards on held-out prompts, with fixed random streams."""
    prompts, count = held_out.prompts(self._program.limits), self._data.shape[0]
    self._rewards.check(prompts)

    def evaluate(weights: Weights, watching: Any = contextlib.nullcontext) -> dict[str, float]:
      columns = collections.defaultdict[str, list[float]](list)
      for start in range(0, len(prompts), count):
        with watching():
          first = _HELD_OUT_STREAMS // self._data.group_size + start
          scores = self._scored(weights, prompts[start : start + count], first)[1]
        for name, values in scores.columns.items():
          columns[f'eval_{name}'] += values
      return _means(columns)

    return evaluate

  @activity.doing('sampling and scoring rollouts')
  def _scored(
    self, weights: Weights, prompts: Sequence[Prompt], first_index: int
  ) -> tuple[list[Episode], Scores]:
    """The episodes, grouped by prompt, and their rewards and statistics."""
    episodes, extras = self._play(weights, prompts, first_index), {}
    state = TrainerState(self._steps_taken, self._program.task.train.num_train_steps)

    def score() -> dict[str, list[float]]:
      scores = self._rewards(episodes, state)
      extras.update(scores.extras)
      unscored = np.isnan(scores.columns['reward']).tolist()
      return scores.columns | self._statistics(episodes) | {'unscored_share': unscored}

    return episodes, Scores(processes.from_leader(score), extras)

  def _statistics(self, episodes: Sequence[Episode]) -> dict[str, list[float]]:
    measures: dict[str, Callable[[Episode], Any]] = {
      'completion_tokens': lambda episode: episode.sampled_tokens,
      'truncated_share': lambda episode: episode.is_truncated,
    }
    if self._data.toolbox:
      measures['tool_calls'] = lambda episode: episode.calls
      measures['tool_failure_share'] = lambda episode: episode.has_failed
    return {name: list(map(float, map(measure, episodes))) for name, measure in measures.items()}

  def _example(self, episode: Episode, advantage: float, is_truncated: float) -> Example:
    example, length = episode.example, len(episode.example.input_ids)
    if self._settings.masks_truncated and is_truncated:
      example = example._replace(loss_mask=np.zeros(length, np.float32))
    return example._replace(
      advantages=np.full(length, advantage, np.float32),
      routed_experts=example.routed_experts if self._data.replays else None,
    )

  def _shown(
    self, episodes: Sequence[Episode], scores: Scores, advantages: np.ndarray
  ) -> dict[str, Any]:
    """The first episodes of a batch, which share a prompt, for sampled_completions.jsonl."""
    tokenizer = self._data.load_tokenizer()
    spell = tokenizer.spell if tokenizer else str
    samples = [
      {name: values[at] for name, values in scores.columns.items() if name.startswith('reward')}
      | {name: str(values[at]) for name, values in scores.extras.items() if at < len(values)}
      | {'advantage': float(advantages[at]), 'completion': spell(episode.completion_ids)}
      | ({'tool_error': episode.messages[-1]['content']} if episode.has_failed else {})
      for at, episode in enumerate(episodes)
    ]
    return {'prompt': spell(episodes[0].prompt.example.input_ids.tolist()), 'samples': samples}


def _means(columns: Mapping[str, Sequence[float]]) -> dict[str, float]:
  """The mean of each column without its NaNs. It is NaN if nothing else is there."""
  return {
    name: np.nan if np.isnan(values).all() else float(np.nanmean(values))
    for name, values in columns.items()
  }
