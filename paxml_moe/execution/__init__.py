"""A task bound to a mesh: its state, its objective and its step, as functions to compile."""
