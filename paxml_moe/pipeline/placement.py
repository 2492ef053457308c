"""Assigns a stack's layers to pipeline stages.

With S stages and R circular repeats, the pipelined layers are cut into S * R chunks of consecutive
layers. Stage s runs chunks s, s + S and so on, one in each repeat.

All stages run the same program. If the chunks have different kinds of layers, that program has a
block for every layer of any chunk, and each stage discards the results of the blocks that it lacks.
"""

import dataclasses
import difflib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from paxml_moe.sharding.mesh import Pipeline
from paxml_moe.utils.scopes import Scoped

Kinds = tuple[int, ...]
"""An id for each layer. Layers with the same template have the same id."""

IDLE = -1  # The layer index of a block that a pipeline stage runs only to discard its result.

current = Scoped(Pipeline())
"""The pipeline that stacks run in while a model is traced. The default has a single stage."""


class Fold(NamedTuple):
  """The layers of one scan: `period` blocks, repeated `times` times, from the layer `first`."""

  first: int
  period: int
  times: int

  def layers(self, block: int) -> tuple[int, ...]:
    """The indices of the layers whose weights are stacked in one block of the period."""
    return tuple(range(self.first + block, self.first + self.period * self.times, self.period))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Placement:
  """The assignment of one stack's layers to pipeline stages.

  Attributes:
    kinds: The kind of each layer of the stack.
    pipeline: The pipeline's sizes. With a single stage, no layer is pipelined.
    pipelined: The layers that run in the pipeline. The others run data-parallel on all stages.
    block_kinds: The kinds of the blocks in the body of the loop that each stage runs.
    layer_table: The layer that each of those blocks runs, or `IDLE`, as [blocks, R, S * I]. I is
      the number of iterations of that loop in one chunk.
  """

  kinds: Kinds
  pipeline: Pipeline = Pipeline()
  pipelined: range = range(0)
  block_kinds: Kinds = ()
  layer_table: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0), compare=False)

  @classmethod
  @functools.cache
  def of(cls, kinds: Kinds, pipeline: Pipeline) -> 'Placement':
    if pipeline.stages == 1 or not kinds:
      return cls(kinds)
    chunks = _cut(kinds, pipeline.stages * pipeline.repeats)
    program = _common_program(kinds, chunks)
    period = _period(program)
    table = np.array([_fit(kinds, chunk, program) for chunk in chunks], np.int32)
    table = np.moveaxis(table.reshape(pipeline.repeats, -1, period), -1, 0)
    return cls(kinds, pipeline, range(chunks[0].start, chunks[-1].stop), program[:period], table)

  @property
  def fill(self) -> float:
    """The fraction of the stages' blocks that run a layer. It is 1 if all chunks are alike."""
    return len(self.pipelined) / self.layer_table.size if self.pipelined else 1

  @property
  def staged(self) -> range:
    """The layers that are stored only on their own stage. The rest are sharded over all stages."""
    return self.pipelined if self.fill == 1 else range(0)

  @property
  def bubble(self) -> float:
    """The pipeline bubble: the share of a stage's block runs that do no useful work."""
    pipeline = self.pipeline
    return 1 - self.fill * pipeline.microbatches * pipeline.repeats / pipeline.ticks

  @property
  def folds(self) -> list[Fold]:
    """How the layers are stacked into arrays. Staged layers have one `Fold` for each repeat."""
    first, stop = self.pipelined.start, self.pipelined.stop
    inside = fold(self.kinds[first:stop], first)
    if self.staged:
      period, _, times = self.layer_table.shape
      inside = [Fold(start, period, times) for start in self.pipelined[:: period * times]]
    return [*fold(self.kinds[:first]), *inside, *fold(self.kinds[stop:], stop)]

  def __str__(self) -> str:
    stages, repeats, microbatches = dataclasses.astuple(self.pipeline)
    parts = [
      f'layers {self.pipelined[0]} to {self.pipelined[-1]} on {stages} stages'
      + f', {repeats} repeats' * (repeats > 1),
      f'{microbatches} microbatch{"es" * (microbatches > 1)}',
      f'a bubble of {self.bubble:.1%}',
    ]
    if others := len(self.kinds) - len(self.pipelined):
      parts.append(f'the other {others} of {len(self.kinds)} layers run with FSDP over all stages')
    if not self.staged:
      parts.append(
        f"the stages' layers differ, so each runs {self.layer_table.size // stages} blocks, "
        'of which some are idle, and gathers their weights once a step'
      )
    return '; '.join(parts)


def fold(kinds: Sequence[int], first: int = 0) -> list[Fold]:
  """Groups layers, numbered from `first`, into scans with the fewest blocks to compile."""

  def cost(plan: list[Fold]) -> tuple[int, int, int]:
    # Checkpoints stack the weights of the layers that share a scan, so changing this ranking, even
    # its tie-breaks, would change the checkpoint format.
    return sum(part.period for part in plan), len(plan), -plan[0].period * plan[0].times

  # best[start] is the cheapest list of folds that covers the layers from `start` to the last.
  best: dict[int, list[Fold]] = {len(kinds): []}
  for start in reversed(range(len(kinds))):
    candidates = []
    for period in range(1, len(kinds) - start + 1):
      pattern, end = kinds[start : start + period], start
      while kinds[end : end + period] == pattern:
        end += period
        candidates.append([Fold(first + start, period, (end - start) // period), *best[end]])
    best[start] = min(candidates, key=cost)
  return best[0]


def _cut(kinds: Kinds, count: int) -> list[range]:
  """Chooses `count` consecutive chunks of layers, of equal size if there are enough layers.

  It prefers identical chunks, as long as they cover at least half of the layers.
  """
  layers, most = range(len(kinds)), max(len(kinds) // count, 1)

  def cuts(size: int) -> Iterator[list[range]]:
    # Prefer leaving the first layers out of the pipeline: they are the likeliest to be irregular.
    for first in range(max(len(kinds) - count * size, 0), -1, -1):
      yield [layers[start : start + size] for start in range(first, first + count * size, size)]

  for size in (size for size in range(most, 0, -1) if 2 * count * size >= len(kinds)):
    for chunks in cuts(size):
      if len({kinds[chunk.start : chunk.stop] for chunk in chunks}) == 1:
        return chunks
  return min(cuts(most), key=lambda chunks: len(_common_program(kinds, chunks)))


def _common_program(kinds: Kinds, chunks: Sequence[range]) -> Kinds:
  """A short sequence of layer kinds that has every chunk's kinds as a subsequence."""
  program: Kinds = ()
  for own in dict.fromkeys(kinds[chunk.start : chunk.stop] for chunk in chunks):
    edits = difflib.SequenceMatcher(None, program, own, autojunk=False).get_opcodes()
    parts = [program[a:b] + (() if edit == 'equal' else own[c:d]) for edit, a, b, c, d in edits]
    program = sum(parts, ())
  return program


def _fit(kinds: Kinds, chunk: range, program: Kinds) -> list[int]:
  """The layer of `chunk` that each block of `program` runs, or `IDLE`."""
  waiting = list(chunk)
  return [waiting.pop(0) if waiting and kinds[waiting[0]] == kind else IDLE for kind in program]


def _period(kinds: Kinds) -> int:
  sizes = range(1, len(kinds) + 1)
  return next(size for size in sizes if kinds == kinds[:size] * (len(kinds) // size))
