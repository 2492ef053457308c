"""A tree of layers as the trainer sees it: a blueprint, flat weights and a pure forward pass."""
