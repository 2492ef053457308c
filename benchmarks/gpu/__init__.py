"""One benchmark of one GPU. docs/gpu-benchmark.md has its stages and its method."""
