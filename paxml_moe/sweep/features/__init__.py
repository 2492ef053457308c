"""The features that the full tier tests in pairs, and `feature`, which declares another."""

from paxml_moe.sweep.features import execution, training  # noqa: F401
from paxml_moe.sweep.features.declaration import feature

__all__ = ['feature']
