"""Where release 0.1.0 had these names."""

from paxml_moe.experiments.families.qwen3_next import Qwen3NextFormat, Qwen35Format, Qwen35MoeFormat

__all__ = ['Qwen35Format', 'Qwen35MoeFormat', 'Qwen3NextFormat']
