"""The names by which adapters know a model's tensors.

There are three namings: a checkpoint's, which the serving engines use; a loaded transformers
model's, in which experts are fused, and which PEFT uses; and one name for each expert's matrices.
"""

import collections
import dataclasses
import re
from collections.abc import Container, Iterable, Sequence

from paxml_moe.hf import mapping
from paxml_moe.hf.adapter_layout import MLP_NAMES, NUMBERED_MLP_NAMES
from paxml_moe.hf.formats import Format
from paxml_moe.hf.mapping import Rule, TensorLayout
from paxml_moe.model.blueprint import Blueprint

PREFIX = 'base_model.model.'
GATE_UP, DOWN = 'gate_up_proj', 'down_proj'  # Fused experts, in the order that PEFT wraps them.
UP = 'up_proj'  # In place of GATE_UP, for experts without a gate.


def module_of(tensor: str) -> str:
  return tensor.removesuffix('.weight')


def is_expert(rule: Rule) -> bool:
  return rule.weights[0].endswith(('.experts.gate', '.experts.up', '.experts.down'))


def is_router(rule: Rule) -> bool:
  return rule.weights[0].endswith('.router.kernel')


def is_low_rank(tensor: TensorLayout) -> bool:
  """Whether the tensor is a matrix that LoRA can adapt, unlike a table, a norm or a bias."""
  return is_router(tensor.rule) or bool(tensor.parts[0].spec.matrix)


def held(kind: Format) -> list[Rule]:
  """The rules for a loaded transformers model. Of a router's names, it has the last."""
  rules = [rule for rule in kind.module_tensors() if rule.name.startswith(('model.', 'lm_head.'))]
  routers = {rule.weights: rule for rule in rules if is_router(rule)}
  return [rule for rule in rules if routers.get(rule.weights, rule) is rule]


def for_each_expert(kind: Format, names: Sequence[str]) -> list[Rule]:
  """Rules that give each expert's gate, up and down these names, in any module of experts."""
  modules = {
    re.split(r'\.experts\.|\.\w+_linear\.', rule.name)[0]: rule.weights[0].rpartition('.')[0]
    for rule in kind.tensors()
    if is_expert(rule)
  }
  return [
    Rule(f'{module}.experts.{{expert}}.{theirs}.weight', (f'{bank}.{ours}',), 'out_in')
    for module, bank in modules.items()
    for theirs, ours in zip(names, ('gate', 'up', 'down'), strict=True)
  ]


def placed(
  rules: Sequence[Rule], blueprint: Blueprint, present: Container[str] = ()
) -> list[TensorLayout]:
  """The base model's tensors by these rules. A matrix is laid out as [..., outputs, inputs]."""
  base = blueprint.without([*blueprint.adapter_paths, *blueprint.mtp_prefixes])
  return [
    dataclasses.replace(tensor, rule=dataclasses.replace(tensor.rule, layout='out_in'))
    if is_expert(tensor.rule)
    else tensor
    for tensor in mapping.place(rules, base, present, partial=True)
  ]


def find(kind: Format, blueprint: Blueprint, wanted: Iterable[str]) -> dict[str, TensorLayout]:
  """Those of the wanted tensors that the model has, in any of the namings."""
  names = set(wanted)
  rules = [*held(kind), *kind.tensors()]
  # An adapter may lack expert 0, by which `place` would choose, so each naming is placed alone.
  namings = [for_each_expert(kind, MLP_NAMES), for_each_expert(kind, NUMBERED_MLP_NAMES)]
  has_experts = any(re.search(r'\.experts\.\d+\.', name) for name in names)
  tensors = placed([rule for rule in rules if '{expert}' not in rule.name], blueprint, names)
  for rule in (rule for naming in namings for rule in naming) if has_experts else ():
    tensors += placed([rule], blueprint)
  return {tensor.name: tensor for tensor in tensors if tensor.name in names}


def projections(kind: Format, blueprint: Blueprint) -> dict[str, list[TensorLayout]]:
  """The model's tensors under each name that selects them, such as q_proj or self_attn.q_proj."""
  experts = [[rule] for rule in kind.tensors() if is_expert(rule)]
  experts += [[rule] for rule in for_each_expert(kind, MLP_NAMES)]
  found = collections.defaultdict(list)
  for rules in [kind.tensors(), held(kind), *experts]:
    # Leaving `{expert}` out makes one tensor stand for all of a layer's experts.
    fused = [dataclasses.replace(rule, name=rule.name.replace('.{expert}', '')) for rule in rules]
    for tensor in placed(fused, blueprint):
      steps = re.sub(r'^(model\.)?(layers\.\d+\.)?', '', module_of(tensor.name)).split('.')
      for start in range(len(steps)):
        found['.'.join(steps[start:])].append(tensor)
  return dict(found)
