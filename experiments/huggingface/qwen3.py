"""Where release 0.1.0 had these names."""

from paxml_moe.experiments.families.qwen3 import Qwen3Format, Qwen3MoeFormat
from paxml_moe.experiments.huggingface.qwen import QWEN_DEFAULTS, SparseStepFormat

__all__ = ['QWEN_DEFAULTS', 'Qwen3Format', 'Qwen3MoeFormat', 'SparseStepFormat']
