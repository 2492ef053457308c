"""A tree of layers as the trainer sees it: facts, flat weights and a pure forward pass."""
