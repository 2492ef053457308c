"""Starting a new run from another run's weights."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class CheckpointWeights:
  path: str
