"""Compiling a step for TPUs or GPUs that need not be here, and reading the result."""
