"""Compiling for TPUs without one, and reading the result."""
