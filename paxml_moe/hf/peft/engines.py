"""Which adapters vLLM 0.36 and SGLang 1.0 can serve, by the rules of their loaders."""

import re
from collections.abc import Collection, Iterable

from paxml_moe.errors import UserError
from paxml_moe.hf.adapter_layout import MLP_NAMES, NUMBERED_MLP_NAMES, AdapterLayout
from paxml_moe.utils.formatting import first_few

ENGINES = {'serving': ('vLLM', 'SGLang'), 'vllm': ('vLLM',), 'sglang': ('SGLang',), 'peft': ()}
# The modules that an engine runs as one. It needs factors for all of a set, or for none.
_PACKED = (
  ('q_proj', 'k_proj', 'v_proj'),
  ('q_a_proj', 'kv_a_proj_with_mqa'),
  ('in_proj_qkv', 'in_proj_z'),
  ('in_proj_b', 'in_proj_a'),
  MLP_NAMES[:2],
)
_SERVED = re.compile(r'(?!.*\.indexer\.).*\.(\w+_proj\w*|in_proj_\w+|w[123])')


def packed_with(module: str) -> list[str]:
  """The names that a module and those packed with it would have. An expert's are all packed."""
  parent, _, leaf = module.rpartition('.')
  sets = (MLP_NAMES, NUMBERED_MLP_NAMES) if re.search(r'\.experts\.\d+$', parent) else _PACKED
  return [f'{parent}.{name}' for name in next((one for one in sets if leaf in one), (leaf,))]


def target_modules(modules: Iterable[str]) -> list[str]:
  """SGLang makes its buffers from these names, and knows w1, w3 and w2 only in tensors' names."""
  usual = dict(zip(NUMBERED_MLP_NAMES, MLP_NAMES, strict=True))
  return sorted({usual.get(leaf := module.rpartition('.')[2], leaf) for module in modules})


def check(
  reader: str, layout: AdapterLayout, modules: Collection[str], replaced: Collection[str]
) -> None:
  """Raises unless the reader's engines serve LoRA on these `modules`, with nothing `replaced`."""
  lacking = {}
  for engine, pattern in (('vLLM', layout.not_in_vllm), ('SGLang', layout.not_in_sglang)):
    lacking[engine] = [*replaced] + [
      module
      for module in modules
      if not _SERVED.fullmatch(module) or (pattern and re.search(pattern, module))
    ]
  if not lacking['SGLang']:
    # SGLang stacks q_proj with a v_proj, which latent attention with no query latent lacks.
    latent = [module for module in modules if module.endswith('.kv_a_proj_with_mqa')]
    queries = [module for module in modules if module.endswith('.q_proj')]
    lacking['SGLang'] = [m for m in latent if packed_with(m)[0] not in modules]
    lacking['SGLang'] += [m for m in queries if packed_with(m)[2] not in modules]
  if failing := [engine for engine in ENGINES[reader] if lacking[engine]]:
    kinds = dict.fromkeys(re.sub(r'\.\d+\.', '.*.', name) for name in lacking[failing[0]])
    able = [f' --adapter_for={one.lower()} works.' for one in lacking if not lacking[one]]
    raise UserError(
      f'{" and ".join(failing)} cannot serve an adapter that changes {first_few([*kinds])}. Merge '
      f'it into the model instead, by leaving out --adapter and --adapter_for.{"".join(able)}'
    )
