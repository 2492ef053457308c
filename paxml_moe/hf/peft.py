"""Imports and exports LoRA adapters in PEFT's format: an A and a B for each adapted tensor.

One Hugging Face tensor may concatenate several of our weights. Their adapters are then combined
into one of a higher rank, with the As concatenated and a block-diagonal B.
"""

import collections
import dataclasses
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError, prefixed
from paxml_moe.hf import formats, mapping, transfer
from paxml_moe.hf.folder import ModelFolder
from paxml_moe.hf.quantized import Quantization
from paxml_moe.hf.settings import Settings
from paxml_moe.hf.tensor_files import read_tensors
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import random_weights
from paxml_moe.model.model import Weights
from paxml_moe.model.weight_names import Location
from paxml_moe.storage import Path, hub
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger('paxml_moe.hf')

CONFIG, TENSORS = 'adapter_config.json', 'adapter_model.safetensors'
_PREFIX = 'base_model.model.'
_FIRST, _SECOND = 'gate_up_proj', 'down_proj'  # The order in which PEFT wraps fused experts.
# Config fields that can be ignored: they select modules, or describe how the adapter was trained.
_INERT = re.compile(
  r'.*_(path|version|mapping|config)|(target|exclude)_.*|layers_.*|revision|task_type|fan_in_fan_out'
  r'|inference_mode|lora_dropout|megatron_core|qalora_group_size|modules_to_save'
)


class _Factors(NamedTuple):
  """A LoRA update B @ A. For fused experts, both factors have a leading expert axis."""

  a: np.ndarray  # [..., rank, inputs]
  b: np.ndarray  # [..., outputs, rank]


class _Group(NamedTuple):
  """Our adapters in one tensor that share an A, as writable views in the layout of `_Factors`."""

  a: np.ndarray
  scale: float
  bs: list[tuple[np.ndarray, np.ndarray]]  # Per adapter: (output rows it adapts, its LoRA B).


def is_adapter(name: str) -> bool:
  """Whether `name` is a PEFT folder or a hub name, as opposed to a job folder."""
  path = Path.of(name)
  return (path / CONFIG).is_file() or (not path.exists() and bool(hub.NAME.fullmatch(name)))


class AdapterFolder:
  """Reads a PEFT folder. Raises if its config uses a LoRA variant that is not implemented."""

  def __init__(self, name: str) -> None:
    self.folder = ModelFolder(name, 'LORA_FROM')
    if (content := self.folder.read_json(CONFIG)) is None:
      raise UserError(f'LORA_FROM {name} has no {CONFIG}.')
    self._settings = config = Settings(content, {'r': 8, 'lora_alpha': 8})
    with prefixed(f'In the {CONFIG} of {name}:'):
      config.require('peft_type', 'LORA')
      config.require('bias', 'none')
      # Other initializations, such as PiSSA, also modify the base weights.
      config.require('init_lora_weights', True, False, 'gaussian', 'eva', 'orthogonal')
      self.rank, self._alpha = config.size('r'), config.get('lora_alpha', float)
      self._alphas = config.get('alpha_pattern', dict[str, float] | None) or {}
      self._is_stabilized = config.get('use_rslora', bool | None)
      config.get('rank_pattern')  # Accepted but unused: ranks come from the tensors' shapes.
      for field, value in config.unread.items():
        if value and not _INERT.fullmatch(field):
          raise UserError(f'{field}={value!r} is not implemented.')

  def scale(self, module: str, rank: int) -> float:
    own = (alpha for key, alpha in self._alphas.items() if re.fullmatch(rf'(.*\.)?({key})', module))
    return next(own, self._alpha) / (math.sqrt(rank) if self._is_stabilized else rank)

  def read(self) -> dict[str, _Factors]:
    """The stored LoRA factors, by the name of the tensor that each pair adapts."""
    tensors = Quantization().dequantized(read_tensors(self.folder, [TENSORS]))
    parts: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
      match = re.fullmatch(rf'{re.escape(_PREFIX)}(.*)\.lora_([AB])\.weight', name)
      if not match or len(tensor.shape) != 2:
        raise UserError(f'{self.folder.name} has the tensor {name}, which is not a LoRA factor.')
      parts[match[1]][match[2].lower()] = tensor.fetch().astype(np.float32)
    for module, pair in parts.items():
      if len(pair) < 2 or pair['a'].shape[0] != pair['b'].shape[1]:
        raise UserError(f'{self.folder.name} lacks a matching lora_A and lora_B for {module}.')
    return {self._tensor_of(module, parts): _Factors(**pair) for module, pair in parts.items()}

  def _tensor_of(self, module: str, modules: Mapping[str, Any]) -> str:
    if module.endswith('.experts.base_layer'):
      return f'{module.removesuffix("base_layer")}{_FIRST}'
    if not module.endswith('.experts'):
      return f'{module}.weight'
    targets = self._settings.given.get('target_parameters') or ()
    is_first = f'{module}.base_layer' not in modules and any(_FIRST in name for name in targets)
    return f'{module}.{_FIRST if is_first else _SECOND}'


@dataclasses.dataclass(frozen=True)
class PeftAdapters:
  """Loads LoRA adapters from a PEFT folder. Those that it lacks start as usual, with B at zero."""

  path: str
  model_type: str
  seed: int = 0

  def __str__(self) -> str:
    return f'the PEFT folder {self.path}'

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    kind, folder = formats.for_model_type(self.model_type), AdapterFolder(self.path)
    theirs, initial = folder.read(), random_weights(blueprint, shardings, self.seed)
    ours = {path: transfer.to_host(weight).copy() for path, weight in initial.items()}
    # For each of our LoRA A matrices, how many of its `rank` rows have been loaded so far.
    used: collections.Counter[Location] = collections.Counter()
    placements = [item for item in _placements(kind, blueprint, theirs) if item.name in theirs]
    if left := sorted(theirs.keys() - {placement.name for placement in placements}):
      raise UserError(
        f'{self.path} adapts {first_few(left)}, for which the model has no adapter. Those are on '
        'the LORA_TARGETS, and never on routers, gates or tables.'
      )
    for placement in placements:
      with prefixed(f'{placement.name} of {self.path}'):
        a, b = _from_stored(theirs[placement.name], placement, kind)
        b = b * folder.scale(placement.name.removesuffix('.weight'), a.shape[-2])
        for key, group in _groups(placement, blueprint, ours).items():
          used[key] = _fill(group, _Factors(a, b), used[key])
    _log.info('Took the adapters of %d tensors from %s.', len(theirs), self.path)
    return {
      path: jax.make_array_from_callback(array.shape, shardings[path], array.__getitem__)
      for path, array in ours.items()
    }


def to_files(
  kind: formats.Format, blueprint: Blueprint, weights: Weights, base: str | None
) -> tuple[dict[str, np.ndarray], bytes]:
  """Returns PEFT's tensors by name, and its adapter_config.json. Every host must call this."""
  tensors, ranks, modules, parameters = {}, {}, set(), set()
  ours = {path: transfer.to_host(weights[path]) for path in blueprint.adapter_paths}
  for placement in _placements(kind, blueprint):
    factors = _joined(placement, list(_groups(placement, blueprint, ours).values()))
    module, _, last = placement.name.rpartition('.')
    ranks[placement.name.removesuffix('.weight')] = factors.a.shape[-2]
    if last == 'weight':
      modules.add(module)
    else:
      parameters.add('.'.join(placement.name.split('.')[-3:]))
      module += '.base_layer' * (last == _FIRST)
    for letter, factor in zip('AB', _as_stored(factors, kind), strict=True):
      tensors[f'{_PREFIX}{module}.lora_{letter}.weight'] = factor
  scale, rank = next(iter(blueprint.adapters.values())).scale, min(ranks.values())
  higher = {re.escape(name): own for name, own in ranks.items() if own != rank}
  config = {
    'peft_type': 'LORA',
    'task_type': 'CAUSAL_LM',
    'base_model_name_or_path': base,
    'r': rank,
    'lora_alpha': scale * rank,
    'rank_pattern': higher,
    'alpha_pattern': {name: scale * own for name, own in higher.items()},
    'target_modules': sorted(modules),
    'target_parameters': sorted(parameters) or None,
  }
  return tensors, json.dumps(config, indent=2).encode() + b'\n'


def _placements(
  kind: formats.Format, blueprint: Blueprint, present: Mapping[str, Any] = {}
) -> Iterator[mapping.TensorLayout]:
  """Yields the tensors that have adapters, each laid out as [..., outputs, inputs].

  They have the names of a loaded transformers model, unless `present` has their checkpoint names.
  """
  rules = [*kind.module_tensors(), *(kind.tensors() if present else ())]
  base = blueprint.without([*blueprint.adapter_paths, *blueprint.mtp_prefixes])
  for placement in mapping.place(rules, base, present, partial=bool(present)):
    if not all(part.path in blueprint.adapters for part in placement.parts):
      continue
    if placement.rule.reshape is not None:
      raise UserError(f'PEFT has no adapter for a tensor such as {placement.name}.')
    yield dataclasses.replace(placement, rule=dataclasses.replace(placement.rule, layout='out_in'))


def _groups(
  placement: mapping.TensorLayout, blueprint: Blueprint, ours: Mapping[str, np.ndarray]
) -> dict[Location, _Group]:
  """The adapters of the weights in one tensor, by the location of their A in `ours`."""
  stacked, _, outputs = placement.sizes
  rows = placement.split(np.arange(sum(outputs)).reshape(placement.heads, -1))
  groups: dict[Location, _Group] = {}
  for part, own_rows in zip(placement.parts, rows, strict=True):
    adapter = blueprint.adapters[part.path]
    rank = ours[adapter.a].shape[-1]
    a = ours[adapter.a][part.indices].reshape(*stacked, -1, rank).mT
    b = ours[adapter.b][part.indices].reshape(*stacked, rank, -1).mT
    group = groups.setdefault((adapter.a, part.indices), _Group(a, adapter.scale, []))
    group.bs.append((own_rows.ravel(), b))
  return groups


def _joined(placement: mapping.TensorLayout, groups: list[_Group]) -> _Factors:
  """Combines the adapters of all the weights in one tensor into a single pair of factors."""
  b = np.zeros((*placement.shape[:-1], len(groups), groups[0].a.shape[-2]), np.float32)
  for number, group in enumerate(groups):
    for rows, own in group.bs:
      b[..., rows, number, :] = own
  return _Factors(np.concatenate([group.a for group in groups], -2), b.reshape(*b.shape[:-2], -1))


def _fill(group: _Group, theirs: _Factors, start: int) -> int:
  """Copies a tensor's factors into a group's ranks from `start` on. Returns the next free rank."""
  ranks, room = np.arange(theirs.a.shape[-2]), group.a.shape[-2]
  # An export concatenates the adapters of a fused tensor along the rank axis, and pads B with
  # zeros. Keep only the ranks whose B is nonzero in the output rows that this group adapts.
  if len(ranks) > room:
    b = np.concatenate([theirs.b[..., rows, :] for rows, _ in group.bs], -2)
    ranks = np.flatnonzero(b.reshape(-1, len(ranks)).any(0))
  if (end := start + len(ranks)) > room:
    raise UserError(f'needs LORA_RANK={end}.')
  group.a[..., start:end, :] = theirs.a[..., ranks, :]
  for rows, own in group.bs:
    own[..., start:end] = theirs.b[..., rows, :][..., ranks] / group.scale
  return end


def _as_stored(factors: _Factors, kind: formats.Format) -> _Factors:
  """Flattens the factors of E experts as PEFT does: A [E * rank, in] and B [out, rank * E]."""
  if factors.a.ndim == 2:
    return factors
  a, b = _Factors(factors.b.mT, factors.a.mT) if kind.peft_turns_experts else factors
  return _Factors(a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1))


def _from_stored(
  stored: _Factors, placement: mapping.TensorLayout, kind: formats.Format
) -> _Factors:
  """Undoes `_as_stored`, and checks that the factors fit the tensor."""
  (a, b), (stacked, inputs, outputs) = stored, placement.sizes
  if stacked and len(a) % stacked[0] == 0:
    a, b = a.reshape(*stacked, -1, a.shape[-1]), b.reshape(len(b), -1, *stacked).transpose(2, 0, 1)
    a, b = (b.mT, a.mT) if kind.peft_turns_experts else (a, b)
  got, wanted = (*a.shape[:-2], a.shape[-1], b.shape[-2]), (*stacked, inputs, sum(outputs))
  if got != wanted:
    raise UserError(f'has the sizes {got}, not {wanted}.')
  return _Factors(a, b)
