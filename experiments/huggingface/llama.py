"""Where release 0.1.0 had these names."""

from paxml_moe.experiments.families.llama import LlamaFormat, MistralFormat, MixtralFormat

__all__ = ['LlamaFormat', 'MistralFormat', 'MixtralFormat']
