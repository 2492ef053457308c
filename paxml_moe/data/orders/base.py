"""The interface of an order, which decides the examples that go into each row of each batch."""

import abc
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from paxml_moe.data.long_examples import RowLimit
from paxml_moe.data.packing import Segment
from paxml_moe.data.sources.base import Position

# The key in the saved state for a packer that fills every row of a batch. A packer that fills only
# one row is saved under that row's index.
SHARED = 'all'
# The checkpointed read position: each packer's cursor under 'lanes', and values common to hosts.
State = dict[str, Any]
End = tuple[Position, int]  # An example, and the offset in it at which training ends.


class OrderSpec(NamedTuple):
  """How the corpora of an input are to be read.

  Attributes:
    own_rows: The rows of a batch that this host reads.
    seed: Seeds the shuffles. With None there is one pass, in order.
    num_epochs: Where training ends. With None it has no end.
    avoids_duplicates: Keeps a small corpus from filling two rows of a batch with the same text.
    looks_ahead: Lets later examples go first in training, where they leave less padding.
  """

  batch_size: int
  own_rows: Sequence[int]
  row_limit: RowLimit
  seed: int | None
  num_epochs: float | None = None
  avoids_duplicates: bool = True
  looks_ahead: bool = True


class Order(abc.ABC):
  @abc.abstractmethod
  def fill(self, rows: Sequence[int]) -> dict[int, list[Segment]]:
    """The segments for these rows of the next batch. Past the end there are none.

    Another host's rows may be left out, or hold no examples.
    """

  @abc.abstractmethod
  def count_rows(self) -> int:
    """How many rows are left before `num_epochs` ends. The order cannot be read afterwards."""

  @abc.abstractmethod
  def state(self) -> State: ...

  @property
  @abc.abstractmethod
  def epochs_done(self) -> float: ...


def end_of(num_epochs: float, last_epoch: Iterable[tuple[int, bool]], tokens: int) -> End:
  """Where training ends, from each example's targets and whether it is running text.

  A fractional epoch ends after that fraction of an epoch's `tokens`: inside a running text, or
  else at the end of an example.
  """
  full_epochs, left = int(num_epochs), max(round(num_epochs % 1 * tokens), 1)
  for place, (targets, is_running_text) in enumerate(last_epoch if num_epochs % 1 else ()):
    if targets >= left:
      return (full_epochs, place), left if is_running_text else targets
    left -= targets
  return (math.ceil(num_epochs), 0), 0
