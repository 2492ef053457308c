"""The ops of hyper-connections (mHC) that have kernels for Hopper GPUs.

There are k residual streams, each an array [B, T, D]. The numbers that mix them are float32 arrays
[..., B, T], here called coefficients. `layers/hyper_connections.py` has the XLA fallback.
"""
