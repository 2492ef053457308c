"""Remaps the data cursors when the batch size changes, so that no example is lost or repeated.

Each row of a batch has its own cursor, and a row with long examples gets through fewer of them.
The examples that the slower rows have not reached, up to the fastest row's cursor, are the backlog.
The new rows read the backlog first, and then the examples after the fastest row's.
"""

from collections.abc import Sequence

import numpy as np


class Backlog:
  """The unread examples of n old rows, each of which took every nth example of the epochs.

  `packers` has each row's cursor: (index in the shuffled epochs, tokens of it already packed).
  """

  def __init__(self, packers: Sequence[Sequence[int]]) -> None:
    self.packers = sorted([count, offset] for count, offset in packers)
    self._firsts, self._offsets = np.array(self.packers).T
    sizes = (self._firsts[-1] - self._firsts) // len(packers) + 1
    self._starts, self.size = np.cumsum(sizes) - sizes, int(sizes.sum())
    # How many examples were fully packed before the batch size changed.
    self.done = self.packers[-1][0] + 1 - self.size

  def earlier(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [N] indexes in the new order: those in the old order, and the tokens already packed."""
    packer = np.searchsorted(self._starts, counts, 'right') - 1
    steps = counts - self._starts[packer]
    unread, packed = self._firsts[packer] + steps * len(self.packers), self._offsets[packer]
    return np.where(counts < self.size, unread, counts + self.done), np.where(steps, 0, packed)
