"""Remaps the data cursors when the batch size changes, so that no example is lost or repeated.

Each row of a batch has its own cursor, and a row with long examples gets through fewer of them.
The examples that the slower rows have not reached, up to the fastest row's cursor, are the backlog.
The new rows read the backlog first, and then the examples after the fastest row's.
"""

from collections.abc import Sequence

import numpy as np


class Backlog:
  """The unread examples of n old rows, each of which took every nth example of the epochs.

  `packers` has each row's cursor, as pairs of numbers: an index in the shuffled epochs, and the
  tokens of that example already packed. The last pair is for the newest example that the row read,
  and any others are for those that it passed over.
  """

  def __init__(self, packers: Sequence[Sequence[int]]) -> None:
    self.packers = sorted(map(list, packers))
    newest = sorted(packer[-2:] for packer in self.packers)
    passed = sorted(p[at : at + 2] for p in self.packers for at in range(0, len(p) - 2, 2))
    # Runs of unread examples, n apart. One that was passed over is a run of its own.
    self._firsts, self._offsets = np.array(passed + newest).T
    sizes = (self._firsts[-1] - self._firsts) // len(packers) + 1
    sizes[: len(passed)] = 1
    self._starts, self.size = np.cumsum(sizes) - sizes, int(sizes.sum())
    # How many examples were fully packed before the batch size changed.
    self.done = newest[-1][0] + 1 - self.size

  def earlier(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [N] indexes in the new order: those in the old order, and the tokens already packed."""
    run = np.searchsorted(self._starts, counts, 'right') - 1
    steps = counts - self._starts[run]
    unread, packed = self._firsts[run] + steps * len(self.packers), self._offsets[run]
    return np.where(counts < self.size, unread, counts + self.done), np.where(steps, 0, packed)
