"""Estimates of memory and time that need no compiler, and the search for a good mesh."""
