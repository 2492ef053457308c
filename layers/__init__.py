"""Layers. None knows a model, a mesh axis, a global config or the sharding mode."""
