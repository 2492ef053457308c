"""Where release 0.1.0 had these names."""

from paxml_moe.experiments.families.llama4 import Llama4Format

__all__ = ['Llama4Format']
