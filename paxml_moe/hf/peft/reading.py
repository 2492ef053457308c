"""Loads a PEFT folder into our adapters, and works out which adapters a model needs for that."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf import formats, transfer
from paxml_moe.hf.mapping import EMBEDDING, HEAD, TensorLayout
from paxml_moe.hf.peft import factors, names
from paxml_moe.hf.peft.factors import Factors
from paxml_moe.hf.peft.folder import AdapterFolder
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import random_weights
from paxml_moe.model.model import Weights
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger('paxml_moe.hf')
_MERGE = 'Merge the adapter with PEFT, and load the result as HF_MODEL.'


class Needs(NamedTuple):
  """What a model must have to hold an adapter: a rank, and the paths of the weights to adapt."""

  rank: int
  low_rank: set[str]
  full_rank: set[str]


class _Piece(NamedTuple):
  """What a stored pair of factors does to one of our weights: the part `number` of `tensor`."""

  tensor: TensorLayout
  number: int
  factors: Factors  # Only the ranks that this weight uses.
  scale: float
  start: int  # The first rank of our adapter that it takes.

  @property
  def path(self) -> str:
    return self.tensor.parts[self.number].path


def needs_of(folder: AdapterFolder, kind: formats.Format, blueprint: Blueprint) -> Needs:
  """What the model of this blueprint, which has no adapters yet, needs for those of the folder."""
  stored = _Stored(folder, kind, blueprint)
  ends, paths = [], set()
  for piece in stored.pieces():
    ends.append(piece.start + piece.factors.rank)
    paths.add(piece.path)
  # The config's rank is the least, unless it only says how far the factors are padded with zeros.
  is_padded = not all(pair.factors.a.any(-1).all() for pair in folder.content.pairs.values())
  rewritten = (tensor for name, tensor in stored.tensors.items() if name in stored.rewritten)
  whole = {part.path for tensor in rewritten for part in tensor.parts}
  return Needs(max([*ends, 1 if is_padded else folder.rank]), paths, whole)


@dataclasses.dataclass(frozen=True)
class PeftAdapters:
  """Loads adapters from a PEFT folder. Those that it lacks start as usual, with B at zero."""

  path: str
  model_type: str
  seed: int = 0

  def __str__(self) -> str:
    return f'the PEFT folder {self.path}'

  def check_tokenizer(self, ours: tokenizers.Tokenizer | None) -> None:
    """Warns if the folder has a tokenizer, whose tokens or chat template the run lacks."""
    if ours is None or ours.name == self.path or not AdapterFolder(self.path).has_tokenizer:
      return
    try:
      theirs = tokenizers.load(self.path)
    except UserError as error:  # The run does not use it.
      _log.warning("Cannot compare the adapters' tokenizer with TOKENIZER: %s", error)
      return
    has_tokens = theirs.added_tokens.items() <= ours.added_tokens.items()
    if not has_tokens or (theirs.templates and theirs.templates != ours.templates):
      _log.warning(
        "The adapters of %s were trained with other %s than this run's. To use theirs, set "
        'TOKENIZER=%s.',
        *(self.path, 'chat templates' if has_tokens else 'special tokens', self.path),
      )

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    return self.load_onto({}, blueprint, shardings)

  def load_onto(
    self, base: Weights, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]
  ) -> Weights:
    """As `load`. A tensor that the folder replaces becomes its difference from the `base`."""
    folder = AdapterFolder(self.path)
    stored = _Stored(folder, formats.for_model_type(self.model_type), blueprint)
    shardings = {path: shardings[path] for path in blueprint.adapter_paths}
    initial = random_weights(blueprint, shardings, self.seed)
    ours = {path: transfer.to_host(initial.pop(path)).copy() for path in shardings}
    for piece in stored.pieces():
      with prefixed(f'{piece.tensor.name} of {self.path}'):
        _fill(piece, blueprint, ours)
    for name in sorted(stored.replaced & stored.tensors.keys()):
      with prefixed(f'{name} of {self.path}'):
        _fill_difference(stored, name, base, blueprint, ours)
    for what in sorted(folder.content.skipped):
      _log.warning('Not loading the adapters that %s has for %s.', self.path, what)
    _log.info('Took the adapters of %d tensors from %s.', len(stored.tensors), self.path)
    return {
      path: jax.make_array_from_callback(array.shape, shardings[path], array.__getitem__)
      for path, array in ours.items()
    }


class _Stored:
  """A folder's content, matched with the tensors of a model.

  Attributes:
    tensors: The model's tensors that the folder changes, by name. A tied head is not among them.
    rewritten: The names of those that it changes throughout, other than by a matrix's LoRA.
    replaced: Those, and the tables of which it replaces only some rows.
  """

  def __init__(self, folder: AdapterFolder, kind: formats.Format, blueprint: Blueprint) -> None:
    self._folder, self._kind, content = folder, kind, folder.content
    whole = {name for name, array in content.whole.items() if array.dtype.kind not in 'iu'}
    self.rewritten = whole | (content.pairs.keys() & {EMBEDDING, HEAD})
    self.replaced = self.rewritten | content.rows.keys()
    wanted = self.replaced | content.pairs.keys()
    self.tensors = names.find(kind, blueprint, wanted | {EMBEDDING, HEAD})
    self._is_tied = HEAD not in self.tensors
    if self._is_tied and HEAD in wanted:
      wanted, self.replaced = wanted - {HEAD} | {EMBEDDING}, self.replaced | {EMBEDDING}
      self.rewritten |= {EMBEDDING} if HEAD in self.rewritten else set()
    if left := sorted(wanted - self.tensors.keys()):
      raise UserError(f'{folder.name} adapts {first_few(left)}, which the model does not have.')
    self.tensors = {name: tensor for name, tensor in self.tensors.items() if name in wanted}
    for name, tensor in self.tensors.items():
      if name in self.replaced and tensor.parts[0].spec.matrix:
        raise UserError(f'{folder.name} replaces the whole matrix {name}. {_MERGE}')
      if name not in self.replaced and (tensor.rule.reshape or not names.is_low_rank(tensor)):
        raise UserError(f'{folder.name} has LoRA factors for {name}, which takes none. {_MERGE}')

  def pieces(self) -> Iterator[_Piece]:
    """Splits each pair of factors by our weights, and allots the ranks of each A of ours."""
    taken = collections.defaultdict[tuple[str, tuple[int, ...]], list[np.ndarray]](list)
    is_turned = self._turns_experts()
    for name, tensor in self.tensors.items():
      if name in self.replaced:
        continue
      stored, module = self._folder.content.pairs[name]
      if (theirs := _fitted(stored, tensor, is_turned)) is None:
        *experts, inputs, outputs = *tensor.sizes[0], tensor.sizes[1], sum(tensor.sizes[2])
        raise UserError(
          f'{name} of {self._folder.name} has factors of the shapes {stored.a.shape} and '
          f'{stored.b.shape}, which do not fit its shape {(*experts, outputs, inputs)}.'
        )
      scale = self._folder.scale(module, theirs.rank)
      for number, own in enumerate(_by_part(theirs, tensor)):
        part = tensor.parts[number]
        # An expert's gate and up share our A. Where theirs differ, each takes ranks of its own.
        earlier = taken[part.path.replace('.experts.up', '.experts.gate'), part.indices]
        at = next((at for at, a in enumerate(earlier) if np.array_equal(a, own.a)), len(earlier))
        earlier[at : at + 1] = [own.a]
        yield _Piece(tensor, number, own, scale, sum(a.shape[-2] for a in earlier[:at]))

  def value(self, name: str, base: np.ndarray) -> np.ndarray:
    """The tensor `name` as the adapter makes it, given the base model's."""
    value, content = self._changed(name, base), self._folder.content
    if name == EMBEDDING and self._is_tied:
      has_head = any(HEAD in part for part in (content.pairs, content.whole, content.rows))
      # PEFT gives a tied head the embedding's trained rows, but otherwise unties what it changes.
      follows = self._folder.ties_tables or name not in self.rewritten
      head = value if follows and not has_head else self._changed(HEAD, base)
      if not (np.array_equal(value, head) or (follows and name in content.rows)):
        raise UserError('differs from the head, and the model ties them. Set TIE_EMBEDDINGS=False.')
    return value

  def _changed(self, name: str, base: np.ndarray) -> np.ndarray:
    content = self._folder.content
    value = content.whole.get(name, base).astype(np.float32)
    if value.shape != base.shape:
      hint = ' For new tokens, set VOCAB_SIZE and ADDED_TOKENS.' * (name in (EMBEDDING, HEAD))
      raise UserError(f'has the shape {value.shape}, not {base.shape}.{hint}')
    if name in content.rows:
      ids, rows = content.rows[name]
      if rows.shape[1:] != value.shape[1:] or not all(0 <= token < len(value) for token in ids):
        raise UserError(f'has rows that do not fit a table of the shape {value.shape}.')
      value[ids] = rows
    if name in content.pairs:
      (a, b), module = content.pairs[name]
      change = self._folder.scale(module, len(a)) * b.astype(np.float32) @ a.astype(np.float32)
      if (change := change.T if name == EMBEDDING else change).shape != value.shape:
        raise UserError(f'has factors that do not fit a table of the shape {value.shape}.')
      value += change
    return value

  def _turns_experts(self) -> bool:
    """Whether A of the fused experts has their outputs, and B their inputs.

    PEFT before 0.19 took every fused tensor for [experts, inputs, outputs]. 0.19.0 swapped those
    that say `is_transposed`, and later releases swap the others. The shapes overrule the version,
    which older releases do not record.
    """
    kind, version = self._kind, self._folder.version
    is_in_out = any(rule.layout == 'in_out' and names.is_expert(rule) for rule in kind.tensors())
    expected = kind.peft_turns_experts
    if version and version <= (0, 19, 0):
      expected = not (expected if version == (0, 19, 0) else is_in_out)
    pairs = self._folder.content.pairs
    fused = [(pairs[name].factors, one) for name, one in self.tensors.items() if one.sizes[0]]
    return expected == all(_fitted(stored, tensor, expected) for stored, tensor in fused)


def _fitted(stored: Factors, tensor: TensorLayout, is_turned: bool) -> Factors | None:
  """The stored factors with an axis for any experts, or None if they do not fit the tensor."""
  stacked, inputs, outputs = tensor.sizes
  if stacked and stored.rank % stacked[0] == 0:
    stored = stored.unflattened(stacked[0])
    stored = stored.turned() if is_turned else stored
  sizes = (*stored.a.shape[:-2], stored.a.shape[-1], stored.b.shape[-2])
  return stored if sizes == (*stacked, inputs, sum(outputs)) else None


def _by_part(theirs: Factors, tensor: TensorLayout) -> Iterator[Factors]:
  """The factors for each of our weights in the tensor, without the ranks that are only filling.

  Those have a zero A, or belong to another weight's block of a block-diagonal B.
  """

  def is_used(b: np.ndarray) -> np.ndarray:
    return (b != 0).reshape(-1, theirs.rank).any(0)

  is_live, shares_a = is_used(theirs.a.mT), names.is_expert(tensor.rule)
  for rows in factors.output_rows(tensor):
    b = theirs.b[..., rows, :]
    ranks = np.flatnonzero(is_live & (shares_a | is_used(b) | ~is_used(theirs.b)))
    yield Factors(theirs.a[..., ranks, :], b[..., ranks])


def _fill(piece: _Piece, blueprint: Blueprint, ours: Mapping[str, np.ndarray]) -> None:
  a, b = (factor.astype(np.float32) for factor in piece.factors)
  if (own := factors.views(piece.tensor, piece.number, blueprint, ours)) is None:
    if b.any():
      raise UserError('has no adapter in this model. Add it to LORA_TARGETS, or leave that unset.')
    return
  ranks = slice(piece.start, piece.start + piece.factors.rank)
  if ranks.stop > own.rank:
    raise UserError(f'needs LORA_RANK={ranks.stop}.')
  own.a[..., ranks, :] = a
  own.b[..., ranks] = b * piece.scale / blueprint.adapters[piece.path].scale


def _fill_difference(
  stored: _Stored, name: str, base: Weights, blueprint: Blueprint, ours: Mapping[str, np.ndarray]
) -> None:
  tensor = stored.tensors[name]
  before = np.empty(tensor.shape, np.float32)
  for part, view in zip(tensor.parts, tensor.views(before), strict=True):
    adapter = blueprint.adapters.get(part.path)
    if adapter is None or adapter.a:
      raise UserError('is not trained in full here. Leave LORA_TARGETS and LORA_TOKENS unset.')
    view[...] = transfer.to_host(base[part.path], part.indices).reshape(view.shape)
  for part, view in zip(
    tensor.parts, tensor.views(stored.value(name, before) - before), strict=True
  ):
    adapter, change = blueprint.adapters[part.path], view.reshape(part.shape)
    if adapter.rows and np.delete(change, adapter.rows, 0).any():
      raise UserError('has trained rows beyond LORA_TOKENS. Leave that unset.')
    ours[adapter.b][part.indices] = change[list(adapter.rows)] if adapter.rows else change
