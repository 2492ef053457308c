"""Ranks a job's steps by their evaluations, for KEEP_BEST and EARLY_STOPPING."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

_SIGNS = {'eval_reward': -1, 'eval_loss': 1}  # A run with a REWARD has no held-out loss.


class Ranking:
  """The evaluated steps after step `since`, from the `rows` of metrics.jsonl.

  Attributes:
    scores: (step, score) pairs in order of step. A lower score is better.
  """

  def __init__(self, rows: Iterable[Mapping[str, Any]] = (), since: int = 0) -> None:
    self.scores: list[tuple[int, float]] = []
    for row in rows:
      if row['step'] > since:
        self.add(row['step'], row)

  def add(self, step: int, metrics: Mapping[str, Any]) -> None:
    """Records the evaluation among a step's metrics, if there is one."""
    if name := next((name for name in _SIGNS if name in metrics), None):
      is_finite = isinstance(value := metrics[name], int | float) and math.isfinite(value)
      self.scores.append((step, _SIGNS[name] * value if is_finite else math.inf))

  def best(self, count: int, among: Iterable[int] | None = None) -> list[int]:
    """The best steps, best first. Of two equal ones, the earlier is better."""
    steps = None if among is None else set(among)
    ranked = sorted((score, step) for step, score in self.scores[:] if score < math.inf)
    return [step for _, step in ranked if steps is None or step in steps][:count]

  def has_stalled(self, patience: int | None) -> bool:
    """Whether `patience` evaluations have come since the best one. Never, if that is None."""
    best = max(self.best(1), default=0)
    return patience is not None and sum(step > best for step, _ in self.scores) >= patience
