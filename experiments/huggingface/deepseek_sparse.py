"""Where release 0.1.0 had these names."""

from paxml_moe.experiments.families.deepseek_sparse import INDEXER_FIELDS, DeepSeekV32Format

__all__ = ['DeepSeekV32Format', 'INDEXER_FIELDS']
