"""Where release 0.1.0 had these names."""

from paxml_moe.experiments.families.gemma4 import Gemma4Format

__all__ = ['Gemma4Format']
