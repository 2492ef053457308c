"""The features that the full tier crosses with each other and with every family."""

from paxml_moe.sweep.evidence import Evidence
from paxml_moe.sweep.features import dispatch, memory, meshes, precision, training  # noqa: F401
from paxml_moe.sweep.features.declaration import feature

__all__ = ['Evidence', 'feature']
