"""Imports and exports LoRA adapters in PEFT's format, which vLLM and SGLang read too."""

from paxml_moe.hf.peft.folder import CONFIG, TENSORS, AdapterFolder, is_adapter
from paxml_moe.hf.peft.names import projections
from paxml_moe.hf.peft.reading import PeftAdapters, needs_of
from paxml_moe.hf.peft.writing import AdapterFiles

__all__ = [
  'CONFIG',
  'TENSORS',
  'AdapterFiles',
  'AdapterFolder',
  'PeftAdapters',
  'is_adapter',
  'needs_of',
  'projections',
]
