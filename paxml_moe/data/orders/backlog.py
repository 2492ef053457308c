"""Lets other lanes go on where some lanes stood, so that no example is lost or seen twice.

Lanes advance by tokens, so some are behind. What they have not read, up to the foremost lane, is
the backlog. New lanes count through the backlog first, and then on from that lane.
"""

import bisect
import itertools
from collections.abc import Sequence


class Backlog:
  """Is made from each old lane's (count, offset). Of n lanes, each takes every nth count."""

  def __init__(self, lanes: Sequence[Sequence[int]]) -> None:
    self.lanes = sorted([count, offset] for count, offset in lanes)
    self._frontier = self.lanes[-1][0] + 1
    sizes = (len(range(count, self._frontier, len(lanes))) for count, _ in self.lanes)
    self._starts = [0, *itertools.accumulate(sizes)]

  def __len__(self) -> int:
    return self._starts[-1]

  @property
  def done(self) -> int:
    """How many examples the old lanes had left behind them."""
    return self._frontier - len(self)

  def earlier(self, count: int) -> tuple[int, int]:
    """The old lanes' count for a new one, and how much of that example they had packed."""
    if count >= len(self):
      return count + self.done, 0
    lane = bisect.bisect(self._starts, count) - 1
    (first, offset), steps = self.lanes[lane], count - self._starts[lane]
    return first + steps * len(self.lanes), 0 if steps else offset
