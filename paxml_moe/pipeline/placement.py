"""Assigns a stack's layers to pipeline stages.

With S stages and R circular repeats, the pipelined layers are cut into S * R chunks of consecutive
layers. Stage s runs chunks s, s + S and so on, one in each repeat.

All stages run the same program. If the chunks have different kinds of layers, that program has a
block for every layer of any chunk, and each stage discards the results of the blocks that it lacks.
"""

import dataclasses
import difflib
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from paxml_moe.sharding.mesh import Pipeline
from paxml_moe.utils.scopes import Scoped

Kinds = tuple[int, ...]
"""An id for each layer. Layers with the same template have the same id."""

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
    iterations: The number of iterations of that loop in one chunk.
    layer_table: `layer_table[block][repeat][stage * iterations + iteration]` is the layer that runs
      there, or None if that block is idle.
  """

  kinds: Kinds
  pipeline: Pipeline = Pipeline()
  pipelined: range = range(0)
  block_kinds: Kinds = ()
  iterations: int = 0
  layer_table: tuple[tuple[tuple[int | None, ...], ...], ...] = ()

  @classmethod
  @functools.cache
  def of(cls, kinds: Kinds, pipeline: Pipeline) -> 'Placement':
    if pipeline.stages == 1 or not kinds:
      return cls(kinds)
    count = pipeline.stages * pipeline.repeats
    first, size = _cut(kinds, count)
    chunks = [kinds[start : start + size] for start in range(first, first + count * size, size)]
    program = _common_program(chunks)
    # For each chunk of layers, which of them each block of the stages' common program runs.
    table = [_fit(chunk, program, first + index * size) for index, chunk in enumerate(chunks)]
    period, stages = _period(program), pipeline.stages
    repeats = [table[start : start + stages] for start in range(0, count, stages)]
    layer_table = tuple(
      tuple(tuple(layer for row in rows for layer in row[block::period]) for rows in repeats)
      for block in range(period)
    )
    pipelined = range(first, min(first + count * size, len(kinds)))
    return cls(kinds, pipeline, pipelined, program[:period], len(program) // period, layer_table)

  @property
  def fill(self) -> float:
    """The fraction of the stages' blocks that run a layer. It is 1 if all chunks are alike."""
    blocks = sum(len(layers) for by_repeat in self.layer_table for layers in by_repeat)
    return len(self.pipelined) / blocks if blocks else 1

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
      times = self.iterations * self.pipeline.stages
      inside = [
        Fold(start, len(self.block_kinds), times)
        for start in self.pipelined[:: len(self.block_kinds) * times]
      ]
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
      blocks = len(self.block_kinds) * self.iterations * repeats
      parts.append(
        f"the stages' layers differ, so each runs {blocks} blocks, "
        'of which some are idle, and gathers their weights once a step'
      )
    return '; '.join(parts)


def fold(kinds: Sequence[int], first: int = 0) -> list[Fold]:
  """Groups layers, numbered from `first`, into scans with the fewest blocks to compile."""

  def cost(plan: list[Fold]) -> tuple[int, int, int]:
    # Checkpoints store one array for each block of a fold, so changing how ties between plans are
    # broken would change the checkpoint format.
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


def _cut(kinds: Kinds, count: int) -> tuple[int, int]:
  """Chooses `count` chunks of equal size, and returns their first layer and that size.

  It prefers identical chunks, as long as they cover at least half of the layers.
  """

  def program_size(first: int, size: int) -> int:
    starts = range(first, first + count * size, size)
    return len(_common_program([kinds[start : start + size] for start in starts]))

  def firsts(size: int) -> range:
    # Late starts are tried first, since a model's irregular layers are usually its first ones.
    return range(max(len(kinds) - count * size, 0), -1, -1)

  most = max(len(kinds) // count, 1)
  for size in (size for size in range(most, 0, -1) if 2 * count * size >= len(kinds)):
    for first in firsts(size):
      if kinds[first : first + count * size] == kinds[first : first + size] * count:
        return first, size
  return min(firsts(most), key=lambda first: program_size(first, most)), most


def _common_program(chunks: Sequence[Kinds]) -> Kinds:
  """A short sequence of layer kinds that has every chunk as a subsequence."""

  def merge(program: Kinds, chunk: Kinds) -> Kinds:
    edits = difflib.SequenceMatcher(None, program, chunk, autojunk=False).get_opcodes()
    parts = (program[a:b] + (() if edit == 'equal' else chunk[c:d]) for edit, a, b, c, d in edits)
    return sum(parts, ())

  return functools.reduce(merge, dict.fromkeys(chunks))


def _fit(chunk: Kinds, program: Kinds, first: int) -> list[int | None]:
  """The layer that each block of `program` runs, or None, for a chunk that starts at `first`."""
  layers: list[int | None] = []
  for kind in program:
    taken = len(layers) - layers.count(None)
    layers.append(first + taken if chunk[taken : taken + 1] == (kind,) else None)
  return layers


def _period(kinds: Kinds) -> int:
  sizes = range(1, len(kinds) + 1)
  return next(size for size in sizes if kinds == kinds[:size] * (len(kinds) // size))
