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
from paxml_moe.hf.tensor_files import TensorReader
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.initialization import random_weights
from paxml_moe.model.loading import listed
from paxml_moe.model.model import Weights
from paxml_moe.storage import Path, hub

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
    reader = TensorReader(self.folder, Quantization(), files=[TENSORS])
    parts: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name in reader.names:
      match = re.fullmatch(rf'{re.escape(_PREFIX)}(.*)\.lora_([AB])\.weight', name)
      if not match or len(reader.shape(name)) != 2:
        raise UserError(f'{self.folder.name} has the tensor {name}, which is not a LoRA factor.')
      parts[match[1]][match[2].lower()] = reader.read(name).astype(np.float32)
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
    ours = {path: np.array(transfer.to_host(weight)) for path, weight in initial.items()}
    used: collections.Counter[Any] = collections.Counter()  # Ranks filled so far in each A.
    left = dict(theirs)
    for placement in _placements(kind, blueprint, theirs):
      if (stored := left.pop(placement.name, None)) is None:
        continue
      a, b = self._fitted(_from_stored(stored, placement, kind), placement)
      b = b * folder.scale(placement.name.removesuffix('.weight'), a.shape[-2])
      slices = zip(placement.parts, _low_rank(placement, a.shape[-2]).views(b), strict=True)
      by_a = collections.defaultdict(list)
      for part, b_slice in slices:
        by_a[blueprint.adapters[part.path].a, part.indices].append((part, b_slice))
      for (path, at), sharing in by_a.items():
        ranks = _ranks_in_use([b_slice for _, b_slice in sharing], a.ndim - 2, ours[path].shape[-1])
        places = used[path, at] + np.arange(len(ranks))
        used[path, at] += len(ranks)
        if used[path, at] > ours[path].shape[-1]:
          raise UserError(f'{placement.name} of {self.path} needs LORA_RANK={used[path, at]}.')
        own = ours[path][at]
        own[..., places] = a.take(ranks, -2).mT.reshape(*own.shape[:-1], -1)
        for part, b_slice in sharing:
          adapter = blueprint.adapters[part.path]
          own = np.moveaxis(ours[adapter.b][at], a.ndim - 2, 0)
          b_slice = np.moveaxis(b_slice, a.ndim - 2, 0)[ranks] / adapter.scale
          own[places] = b_slice.reshape(-1, *own.shape[1:])
    if left:
      raise UserError(
        f'{self.path} adapts {listed(list(left))}, for which the model has no adapter. Those are '
        'on the LORA_TARGETS, and never on routers, gates or tables.'
      )
    _log.info('Took the adapters of %d tensors from %s.', len(theirs), self.path)
    return {
      path: jax.make_array_from_callback(array.shape, shardings[path], array.__getitem__)
      for path, array in ours.items()
    }

  def _fitted(self, factors: _Factors, placement: mapping.TensorLayout) -> _Factors:
    stacked, inputs, outputs = placement.sizes
    got = (*factors.a.shape[:-2], factors.a.shape[-1], factors.b.shape[-2])
    if got != (wanted := (*stacked, inputs, sum(outputs))):
      raise UserError(f'{placement.name} of {self.path} has the sizes {got}, not {wanted}.')
    return factors


def to_files(
  kind: formats.Format, blueprint: Blueprint, weights: Weights, base: str | None
) -> tuple[dict[str, np.ndarray], bytes]:
  """Returns PEFT's tensors by name, and its adapter_config.json. Every host must call this."""
  tensors, ranks, modules, parameters = {}, {}, set(), set()
  ours = {path: transfer.to_host(weights[path]) for path in blueprint.adapter_paths}
  for placement in _placements(kind, blueprint):
    factors = _joined(placement, blueprint, ours)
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


def _low_rank(placement: mapping.TensorLayout, rank: int) -> mapping.TensorLayout:
  """The layout of a LoRA B [..., outputs, rank], with outputs ordered as in the base tensor."""

  def with_rank(part: mapping.Part) -> mapping.Part:
    assert part.spec.matrix is not None
    (first, *_), outputs = part.spec.matrix
    shape = (*part.spec.shape[:first], rank, *part.spec.shape[outputs[0] :])
    matrix = (first,), tuple(range(first + 1, len(shape)))
    return part._replace(spec=dataclasses.replace(part.spec, shape=shape, matrix=matrix))

  return dataclasses.replace(placement, parts=tuple(map(with_rank, placement.parts)))


def _joined(
  placement: mapping.TensorLayout, blueprint: Blueprint, ours: Mapping[str, np.ndarray]
) -> _Factors:
  """Combines the adapters of all the weights in one tensor into a single pair of factors."""
  (stacked, inputs, _), at = placement.sizes, placement.parts[0].indices
  adapters = [blueprint.adapters[part.path] for part in placement.parts]
  paths = list(dict.fromkeys(adapter.a for adapter in adapters))
  rank = ours[paths[0]].shape[-1]
  a = np.concatenate([ours[path][at].reshape(*stacked, inputs, rank).mT for path in paths], -2)
  low = _low_rank(placement, len(paths) * rank)
  b = np.zeros(low.shape, np.float32)
  for adapter, view in zip(adapters, low.views(b), strict=True):
    first = paths.index(adapter.a) * rank
    own = view[..., first : first + rank, :, :]
    own[...] = ours[adapter.b][at].reshape(own.shape)
  return _Factors(a, b)


def _ranks_in_use(slices: list[np.ndarray], axis: int, at_most: int) -> np.ndarray:
  """The indices along the rank axis to load: all if `at_most` allows, or else those with B != 0.

  Dropping the zero blocks of a combined adapter lets our own exports load at their original rank.
  """
  is_used = np.any([np.moveaxis(b, axis, 0).any((*range(1, b.ndim),)) for b in slices], 0)
  return np.arange(len(is_used)) if len(is_used) <= at_most else np.flatnonzero(is_used)


def _as_stored(factors: _Factors, kind: formats.Format) -> _Factors:
  """Flattens the factors of E experts as PEFT does: A [E * rank, in] and B [out, rank * E]."""
  if factors.a.ndim == 2:
    return factors
  a, b = _Factors(factors.b.mT, factors.a.mT) if kind.peft_turns_experts else factors
  return _Factors(a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1))


def _from_stored(
  stored: _Factors, placement: mapping.TensorLayout, kind: formats.Format
) -> _Factors:
  if not (stacked := placement.sizes[0]) or len(stored.a) % stacked[0]:
    return stored
  a = stored.a.reshape(*stacked, -1, stored.a.shape[-1])
  b = stored.b.reshape(len(stored.b), -1, *stacked).transpose(2, 0, 1)
  return _Factors(b.mT, a.mT) if kind.peft_turns_experts else _Factors(a, b)
