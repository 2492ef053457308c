"""Where release 0.1.0 had these names."""

from paxml_moe.experiments.families.deepseek import DeepSeekV2Format, DeepSeekV3Format

__all__ = ['DeepSeekV2Format', 'DeepSeekV3Format']
