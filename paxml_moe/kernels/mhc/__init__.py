"""The ops of hyper-connections (mHC): kernels for Hopper GPUs, and an XLA fallback.

There are k residual streams, each an array [B, T, D]. The numbers that mix them are float32 arrays
[..., B, T], here called coefficients.
"""
