"""Compiling a step ahead of time, for TPUs or GPUs that need not be here, and reading the result."""
