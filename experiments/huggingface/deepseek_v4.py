"""Where release 0.1.0 had these names."""

from paxml_moe.experiments.families.deepseek_v4_format import DeepSeekV4Format

__all__ = ['DeepSeekV4Format']
