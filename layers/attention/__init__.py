"""Softmax attention: projections, positions, and the masked product that they share."""
