"""Lays our adapters out as the files that PEFT, or vLLM and SGLang, load."""

import json
import logging
from typing import Any

import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.hf import formats, transfer
from paxml_moe.hf.mapping import EMBEDDING, HEAD, Rule, TensorLayout
from paxml_moe.hf.peft import engines, factors, names
from paxml_moe.hf.peft.factors import Factors
from paxml_moe.hf.peft.folder import TOKEN_ROWS
from paxml_moe.hf.peft.names import DOWN, GATE_UP, PREFIX, module_of
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.model import Weights

_log = logging.getLogger('paxml_moe.hf')
_PEFT_VERSION = '0.22.0'  # The release whose layout of fused experts is written.


class AdapterFiles:
  """A model's adapters as `reader` loads them. The constructor makes all checks.

  Args:
    kind: The model's format.
    blueprint: The model's structure.
    reader: 'peft', 'vllm', 'sglang', or 'serving' for both engines.
    is_nested: Whether the base is the text model inside a multimodal one.
  """

  def __init__(
    self, kind: formats.Format, blueprint: Blueprint, reader: str, is_nested: bool
  ) -> None:
    self._kind, self._blueprint, self._reader, layout = kind, blueprint, reader, kind.adapters
    prefix = layout.held_prefix if reader == 'peft' else layout.stored_prefix
    self._prefix = prefix if is_nested else 'model.'
    self._vllm_fuses = layout.fused_in_vllm or (is_nested and layout.fused_in_multimodal_vllm)
    self._tensors = {one.name: one for one in names.placed(self._rules(), blueprint)}
    found = {part.path for tensor in self._tensors.values() for part in tensor.parts}
    if lost := sorted(blueprint.adapters.keys() - found):
      raise UserError(f'{kind.architecture} has no tensor for the adapter of {lost[0]}.')
    self._adapted, self._replaced = list[str](), list[str]()
    for name, tensor in self._tensors.items():
      own = [blueprint.adapters[p.path] for p in tensor.parts if p.path in blueprint.adapters]
      if own and own[0].a and tensor.rule.reshape:
        raise UserError(f'PEFT has no adapter for a tensor such as {name}.')
      if own:
        (self._adapted if own[0].a else self._replaced).append(name)
    if not self._adapted:
      raise UserError('An adapter needs LoRA factors, and this run has none. Leave out --adapter.')
    if reader != 'peft':
      self._complete_for_engines()
    for name in self._replaced:
      for key, one in self._module_with(name).items():
        if one.parts[0].spec.matrix or key in self._adapted:
          raise UserError(f'PEFT cannot save {name} apart from {key}. Leave out --adapter.')

  def build(self, weights: Weights, base: str | None) -> tuple[dict[str, np.ndarray], bytes]:
    """Returns the tensors by name, and adapter_config.json. Every host must call this."""
    blueprint = self._blueprint
    ours = {path: transfer.to_host(weights[path]) for path in blueprint.adapter_paths}
    pairs = {name: factors.joined(self._tensors[name], blueprint, ours) for name in self._adapted}
    pairs |= {name: self._filler(name, pairs) for name, pair in pairs.items() if not pair.rank}
    # SGLang reads no `rank_pattern`, so all factors are padded with zeros to one rank.
    rank = max(pair.rank for pair in pairs.values())
    tensors: dict[str, np.ndarray] = {}
    for name in self._adapted:
      pair, module = pairs.pop(name).padded(rank), self._outer(module_of(name))
      if pair.a.ndim == 3:
        pair = (pair.turned() if self._kind.peft_turns_experts else pair).flattened()
        is_inner = name.endswith(GATE_UP) and name.replace(GATE_UP, DOWN) in self._adapted
        module = module.rpartition('.')[0] + '.base_layer' * is_inner
      tensors |= {f'{module}.lora_A.weight': pair.a, f'{module}.lora_B.weight': pair.b}
    scale = next(adapter.scale for adapter in blueprint.adapters.values() if adapter.a)
    config = {
      'peft_type': 'LORA',
      'peft_version': _PEFT_VERSION,
      'task_type': 'CAUSAL_LM',
      'base_model_name_or_path': base,
      'r': rank,
      'lora_alpha': scale * rank,
      **self._targets(),
    }
    for name in self._replaced:
      tensors |= self._replacement(name, weights, ours, config)
    self._advise()
    content = json.dumps(config, indent=2).encode() + b'\n'
    return {PREFIX + name: array for name, array in tensors.items()}, content

  def _rules(self) -> list[Rule]:
    kind = self._kind
    if self._reader == 'peft' or (self._reader == 'vllm' and self._vllm_fuses):
      return names.held(kind)
    others = [rule for rule in kind.tensors() if not names.is_expert(rule)]
    return others + names.for_each_expert(kind, kind.adapters.expert_names)

  def _complete_for_engines(self) -> None:
    """Adds zero factors for the modules that an engine packs with adapted ones."""
    adapted = dict.fromkeys(self._adapted)
    for name in self._adapted:
      packed = [f'{module}.weight' for module in engines.packed_with(module_of(name))]
      if self._tensors[name].sizes[0]:
        packed = [f'{name.rpartition(".")[0]}.{leaf}' for leaf in (GATE_UP, DOWN)]
      adapted |= dict.fromkeys(other for other in packed if other in self._tensors)
    self._adapted = list(adapted)
    modules = dict.fromkeys(map(module_of, adapted))
    engines.check(self._reader, self._kind.adapters, modules, [*map(module_of, self._replaced)])

  def _filler(self, name: str, pairs: dict[str, Factors]) -> Factors:
    """Factors that change nothing, for a tensor that has no adapter.

    An expert's gate and up get the same A: for GPT-OSS, SGLang uses either for rows of both.
    """
    empty = pairs[name]
    inputs = [f'{module}.weight' for module in engines.packed_with(module_of(name))[:2]]
    if not names.is_expert(self._tensors[name].rule) or name not in inputs:
      return empty
    shared = max((pairs[other] for other in inputs), key=lambda pair: pair.rank)
    return Factors(shared.a, empty.padded(shared.rank).b)

  def _targets(self) -> dict[str, Any]:
    if self._reader != 'peft':
      return {'target_modules': engines.target_modules(map(module_of, self._adapted))}
    modules, parameters = [], []
    for name in self._adapted:
      rule = self._tensors[name].rule
      if names.is_expert(rule) or names.is_router(rule):  # Neither is a `torch.nn.Linear`.
        parameters.append(self._outer(name))
      else:
        modules.append(self._outer(module_of(name)))
    return {'target_modules': sorted(modules), 'target_parameters': sorted(parameters) or None}

  def _replacement(
    self, name: str, weights: Weights, ours: dict[str, np.ndarray], config: dict[str, Any]
  ) -> dict[str, np.ndarray]:
    """The values of a tensor that trained in full or by rows. Adds its module to the config."""
    tensor = self._tensors[name]
    adapter = self._blueprint.adapters[tensor.parts[0].path]
    module = self._outer(name).rpartition('.')[0]
    if adapter.rows:
      config.setdefault('trainable_token_indices', {})[module] = list(adapter.rows)
      base = transfer.to_host(weights[adapter.base], (np.array(adapter.rows),))
      return {f'{module}.{TOKEN_ROWS}': base + ours[adapter.b]}
    # PEFT saves a module whole, and a tied head as a module of its own.
    whole = self._module_with(name)
    if name == EMBEDDING and HEAD not in self._tensors:
      whole[HEAD] = tensor
    saved = {module, *(self._outer(module_of(key)) for key in whole.keys() & {HEAD})}
    config['modules_to_save'] = sorted(saved.union(config.get('modules_to_save', ())))
    return {self._outer(key): self._value(one, weights, ours) for key, one in whole.items()}

  def _module_with(self, name: str) -> dict[str, TensorLayout]:
    """The tensors of the module that holds this one."""
    parent = f'{name.rpartition(".")[0]}.'
    return {key: one for key, one in self._tensors.items() if key.startswith(parent)}

  def _value(
    self, tensor: TensorLayout, weights: Weights, ours: dict[str, np.ndarray]
  ) -> np.ndarray:
    value, deltas = np.empty(tensor.shape, np.float32), self._blueprint.deltas
    for part, view in zip(tensor.parts, tensor.views(value), strict=True):
      change = ours[deltas[part.path]][part.indices] if part.path in deltas else 0
      view[...] = (transfer.to_host(weights[part.path], part.indices) + change).reshape(view.shape)
    return value

  def _outer(self, name: str) -> str:
    """A name in the text model, as the base model knows it."""
    if name.startswith('model.'):
      return self._prefix + name.removeprefix('model.')
    return self._prefix.removesuffix('model.') + name if self._prefix.endswith('.model.') else name

  def _advise(self) -> None:
    has_experts = any(names.is_expert(self._tensors[name].rule) for name in self._adapted)
    if has_experts and self._reader == 'peft':
      _log.warning(
        "The experts' adapters are in PEFT's fused form, which SGLang ignores and vLLM takes for "
        'few models. For those engines, export with --adapter_for=serving.'
      )
    if has_experts and self._reader == 'serving' and self._vllm_fuses:
      _log.warning(
        'vLLM loads these with --enable-mixed-moe-lora-format. To do without that flag, export '
        'with --adapter_for=vllm.'
      )
