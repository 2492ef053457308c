"""Scores examples of any number and length, in batches of a few shapes."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paxml_moe.data.records import Example
from paxml_moe.inference import scoring
from paxml_moe.inference.batching import rows_that_fit
from paxml_moe.model.model import Weights
from paxml_moe.program import Program

_SHORTEST = 32


class Score(NamedTuple):
  """How likely a model finds one text, chat or record of T tokens.

  Attributes:
    logprob: The log-probability of its targets: a chat's replies, a prompt's completion, or else
      all tokens but the first.
    loss: The mean negative log-probability of a target. NaN if there is none.
    input_ids: The tokens [T].
    loss_mask: Whether each token [T] is a target.
    logprobs: The log-probability of each token [T], and 0 for the first.
    routed_experts: Each token's experts [T, MoE layers, top-k]. None for a dense model.
  """

  logprob: float
  loss: float
  input_ids: np.ndarray
  loss_mask: np.ndarray
  logprobs: np.ndarray
  routed_experts: np.ndarray | None

  def __repr__(self) -> str:
    return f'Score(logprob={self.logprob:.4f}, loss={self.loss:.4f}, {len(self.input_ids)} tokens)'


def of_examples(
  program: Program, scorer: scoring.Scorer, weights: Weights, examples: Sequence[Example]
) -> list[Score]:
  """Each shape of batch costs a compilation, so lengths and counts are rounded to powers of two."""
  groups, scores = collections.defaultdict(list), {}
  for number, example in enumerate(examples):
    groups[_power_of_two(max(len(example.input_ids), _SHORTEST))].append(number)
  for length, numbers in groups.items():
    rows = min(_power_of_two(len(numbers)), rows_that_fit(program, length))
    padded = [*numbers, *numbers[-1:] * (rows - len(numbers))]
    arrays = scoring.stack_examples([examples[number] for number in padded], length)
    logprobs, routes = scorer(weights, **arrays)
    for row, number in enumerate(numbers):
      scores[number] = _score(
        examples[number], logprobs[row], None if routes is None else routes[row]
      )
  return [scores[number] for number in range(len(examples))]


def _score(example: Example, logprobs: np.ndarray, routes: np.ndarray | None) -> Score:
  length = len(example.input_ids)
  logprobs, mask = np.pad(logprobs[: length - 1], (1, 0)), np.array(example.is_target(), bool)
  total = float(logprobs[mask].sum(dtype=np.float64))
  loss = -total / mask.sum() if mask.any() else np.nan
  routes = None if routes is None else routes[:length]
  return Score(total, float(loss), example.input_ids, mask, logprobs, routes)


def _power_of_two(least: int) -> int:
  return 1 << (least - 1).bit_length()
