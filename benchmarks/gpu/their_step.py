"""Times transformers' training step. It imports neither JAX nor paxml_moe.

python -m benchmarks.gpu.their_step SETTINGS.json --device=cuda --json=FILE
"""

import argparse
import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from benchmarks.gpu.files import save
from benchmarks.gpu.measure import time_steps
from benchmarks.peers.transformers_side import TrainingStep

_KERNELS = {'grouped_mm', 'scaled_dot_product_attention'}


class KernelWatch(torch.overrides.TorchFunctionMode):
  """Notes the types in which `_KERNELS` are called."""

  def __init__(self) -> None:
    super().__init__()
    self.seen: set[tuple[str, torch.dtype]] = set()

  def __torch_function__(
    self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
  ) -> Any:
    if (name := getattr(function, '__name__', '').lstrip('_')) in _KERNELS:
      self.seen |= {(name, operand.dtype) for operand in args[:2]}
    return function(*args, **(kwargs or {}))


def check_kernels(model: torch.nn.Module, dtype: torch.dtype) -> list[str]:
  """transformers falls back to a loop over experts in silence, which would flatter us."""
  with KernelWatch() as watch, torch.no_grad():
    model(torch.arange(32, device=model.device)[None], use_cache=False)
  lines = sorted(f'{name} in {seen}' for name, seen in watch.seen)
  if watch.seen != {(name, dtype) for name in _KERNELS}:
    raise SystemExit(f'transformers must call {sorted(_KERNELS)} in {dtype}, but called {lines}.')
  return lines


def build(settings: Mapping[str, Any], device: str) -> TrainingStep:
  return TrainingStep(
    settings['HF_MODEL'],
    settings['TRAIN_DATA'],
    settings['GLOBAL_BATCH_SIZE'],
    device,
    getattr(torch, settings['FPROP_DTYPE']),
    remat={'save_nothing': True, 'save_everything': False}[settings['CHECKPOINT_POLICY']],
  )


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('settings', type=pathlib.Path)
  parser.add_argument('--device', choices=('cuda', 'cpu'), required=True)
  parser.add_argument('--json', type=pathlib.Path, required=True)
  flags = parser.parse_args()
  if flags.device == 'cuda' and not torch.cuda.is_available():
    raise SystemExit(f'torch {torch.__version__} finds no GPU. Try --transformers_python.')
  settings = json.loads(flags.settings.read_text())
  step = build(settings, flags.device)
  kernels = check_kernels(step.model, getattr(torch, settings['FPROP_DTYPE']))
  print(*kernels, sep='\n', flush=True)
  result = time_steps(step, settings['GLOBAL_BATCH_SIZE'] * settings['MAX_SEQ_LEN']) | {
    'parameters': sum(weight.numel() for weight in step.masters),
    'peak_bytes': torch.cuda.max_memory_allocated() if flags.device == 'cuda' else None,
    'kernels': kernels,
    'versions': {'torch': torch.__version__, 'transformers': transformers.__version__},
  }
  save(flags.json, result)


if __name__ == '__main__':
  main()
