"""The search for a good mesh, and advice for a step that does not fit."""
